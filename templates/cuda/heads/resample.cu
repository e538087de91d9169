{% import "cuda/macros.cu" as m %}
constexpr int SOURCE_HEIGHT = {{ values.op.rows.size }}, SOURCE_WIDTH = {{ values.op.columns.size }}, RESULT_WIDTH = {{ domain.width }};
{% for name, (bands, weights) in values.tables.items() %}
static const Band {{ name }}_BANDS[] = {
    {{ bands }}};
static const real {{ name }}_WEIGHTS[] = {
    {{ weights }}};
{% endfor %}
{{ m.position("RESULT_WIDTH") }}
{{ m.on_load(values.source, width) -}}
const Band down = ROW_BANDS[row], along = COLUMN_BANDS[column];
Pack<{{ width }}> value = {};
for (int y = 0; y < down.cells; y++) {
  const Index cell = (sample * SOURCE_HEIGHT + down.start + y) * SOURCE_WIDTH + along.start;
  Pack<{{ width }}> line = {};
  for (int x = 0; x < along.cells; x++)
    add_scaled(line, COLUMN_WEIGHTS[along.first_weight + x], {{ m.read(values.source, "cell + x", width) }});
  add_scaled(value, ROW_WEIGHTS[down.first_weight + y], line);
}

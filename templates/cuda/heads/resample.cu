{% import "cuda/macros.cu" as m %}
constexpr int SOURCE_HEIGHT = {{ values.op.rows.size }}, SOURCE_WIDTH = {{ values.op.columns.size }}, WIDTH = {{ domain.width }};
{% for name, (bands, weights) in values.tables.items() %}
static const Band {{ name }}_BANDS[] = {
    {{ bands }}};
static const real {{ name }}_WEIGHTS[] = {
    {{ weights }}};
{% endfor %}
{{ m.position("WIDTH") }}
const Band down = ROW_BANDS[row], along = COLUMN_BANDS[column];
real value = 0;
for (int y = 0; y < down.cells; y++) {
  const Index cell = (sample * SOURCE_HEIGHT + down.start + y) * SOURCE_WIDTH + along.start;
  real line = 0;
  for (int x = 0; x < along.cells; x++)
    line += COLUMN_WEIGHTS[along.first_weight + x] * source[(cell + x) * CHANNELS + channel];
  value += ROW_WEIGHTS[down.first_weight + y] * line;
}

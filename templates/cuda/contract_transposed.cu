{% import "cuda/macros.cu" as m %}
{% import "cuda/contract_macros.cu" as c %}
{% if "PIXELS" in m.finish(epilogue) %}
  constexpr Index PIXELS = {{ domain.pixels }};
{% endif %}
  constexpr int CHANNELS = {{ domain.channels }};
  {{ m.axes(op.window) | indent(2) }}
  {{ m.groups(op, op.source.shape, domain) }}
  {{ c.tile_sizes(tile) | indent(2) }}

  // A block takes cells of one stride phase, so that no tap multiplies the zeros between strides.
{% for name, axis in phases.items() %}
  constexpr int {{ name }}_PHASES = {{ axis.table | length }}, PHASE_{{ name }}S = {{ axis.results }}, {{
    name }}_TAP_STEP = {{ axis.tap_step }}, {{ name }}_KERNEL_STEP = {{ axis.kernel_step }};
  static const Phase {{ name }}_PHASE[] = {
{%- for phase in axis.table %}{{ "{%d, %d, %d}" % phase }}{{ "" if loop.last else ", " }}{% endfor -%}
  };
{% endfor %}
  constexpr Count CELLS = Count(PHASE_ROWS) * PHASE_COLUMNS;
  const Count part = blockIdx.x / (OUTPUT_TILES * GROUPS), cells = {{ "samples * " if domain.batched else "" }}CELLS;
  const Count first_cell = part / (ROW_PHASES * COLUMN_PHASES) * Product::ROWS;
  const int first_row = part / COLUMN_PHASES % ROW_PHASES, first_column = part % COLUMN_PHASES;
  const Phase down = ROW_PHASE[first_row], along = COLUMN_PHASE[first_column];

  const auto tap_of = [=](int start, int k) {
    return tap_at<{{ phases.ROW.most_taps }}, {{ phases.COLUMN.most_taps }}, /*slice*/ {{
      slice }}, Product::DEPTH>(start, k, down.taps, along.taps);
  };
  const auto windows = operand<{{ c.reading(left) }}>(
      source + group * INPUTS, first_cell, cells,
      [=](Count cell) {
        const int y = down.origin + cell % CELLS / PHASE_COLUMNS, x = along.origin + cell % PHASE_COLUMNS;
        return Spot{((Index(cell / CELLS) * Rows::WINDOWS + y) * Columns::WINDOWS + x) * (GROUPS * INPUTS), y, x};
      },
      [=](int start, int k) {
        const Tap tap = tap_of(start, k);
        const int y = tap.row * ROW_TAP_STEP, x = tap.column * COLUMN_TAP_STEP;
        return Spot{(Index(y) * Columns::WINDOWS + x) * (GROUPS * INPUTS) + tap.input, y, x};
      });
  const auto filters = operand<{{ c.reading(right) }}>(
      weights + group * INPUTS, first_output, OUTPUTS,
      [](Index output) { return Spot{output * (GROUPS * INPUTS)}; },
      [=](int start, int k) {
        const Tap tap = tap_of(start, k);
        const int y = down.first_tap - tap.row * ROW_KERNEL_STEP, x = along.first_tap - tap.column * COLUMN_KERNEL_STEP;
        return Spot{Index(y * Columns::KERNEL + x) * OUTPUTS * (GROUPS * INPUTS) + tap.input};
      });
  {{ c.multiply(tile, "down.taps * along.taps * INPUTS") | indent(2) }}

{% filter indent(2, first=true) %}
{% call c.tile_epilogue(epilogue, early) %}
{% if op.window.rows.stride == op.window.columns.stride == 1 %}
return first_cell + i < cells ? Index(first_cell + i) : -1;
{% else %}
const Count cell = first_cell + i;
const int y = first_row + cell % CELLS / PHASE_COLUMNS * Rows::STRIDE;
const int x = first_column + cell % PHASE_COLUMNS * Columns::STRIDE;
if (cell >= cells || y >= Rows::SIZE || x >= Columns::SIZE) return -1;
return (cell / CELLS * Rows::SIZE + y) * Columns::SIZE + x;
{% endif %}
{% endcall %}
{% endfilter %}

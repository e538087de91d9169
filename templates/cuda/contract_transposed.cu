{% import "cuda/macros.cu" as m %}
{% if "PIXELS" in m.finish(epilogue) %}
  constexpr Index PIXELS = {{ domain.pixels }};
{% endif %}
  constexpr int CHANNELS = {{ domain.channels }};
  {{ m.axes(op.window) | indent(2) }}
  {{ m.groups(op, op.source.shape, domain) }}
  {{ m.tile_sizes(tile) | indent(2) }}

  // A block takes cells of one stride phase, so that no tap multiplies the zeros between strides.
{% for name, axis in phases.items() %}
  constexpr int {{ name }}_PHASES = {{ axis.table | length }}, PHASE_{{ name }}S = {{ axis.results }}, {{
    name }}_TAP_STEP = {{ axis.tap_step }}, {{ name }}_KERNEL_STEP = {{ axis.kernel_step }};
  static const Phase {{ name }}_PHASE[] = {
{%- for phase in axis.table %}{{ "{%d, %d, %d}" % phase }}{{ "" if loop.last else ", " }}{% endfor -%}
  };
{% endfor %}
  constexpr Index CELLS = Index(PHASE_ROWS) * PHASE_COLUMNS;
  const Index part = blockIdx.x / (OUTPUT_TILES * GROUPS), cells = {{ "samples * " if domain.batched else "" }}CELLS;
  const Index first_cell = part / (ROW_PHASES * COLUMN_PHASES) * TILE_ROWS;
  const int first_row = part / COLUMN_PHASES % ROW_PHASES, first_column = part % COLUMN_PHASES;
  const Phase down = ROW_PHASE[first_row], along = COLUMN_PHASE[first_column];

  const auto source_value = [=](int i, int k) -> real {
    const Index cell = first_cell + i;
    const int tap = k / INPUTS;
    const int y = down.origin + cell % CELLS / PHASE_COLUMNS + tap / along.taps * ROW_TAP_STEP;
    const int x = along.origin + cell % PHASE_COLUMNS + tap % along.taps * COLUMN_TAP_STEP;
    if (cell >= cells || y < 0 || y >= Rows::WINDOWS || x < 0 || x >= Columns::WINDOWS) return 0;
    return source[(((cell / CELLS * Rows::WINDOWS + y) * Columns::WINDOWS + x) * GROUPS + group) * INPUTS + k % INPUTS];
  };
  const auto filter_value = [=](int j, int k) -> real {
    if (first_output + j >= OUTPUTS) return 0;
    const int tap_row = down.first_tap - k / INPUTS / along.taps * ROW_KERNEL_STEP;
    const int tap_column = along.first_tap - k / INPUTS % along.taps * COLUMN_KERNEL_STEP;
    const Index weight = Index(tap_row * Columns::KERNEL + tap_column) * OUTPUTS + first_output + j;
    return weights[(weight * GROUPS + group) * INPUTS + k % INPUTS];
  };
  tile.multiply<IN_DEPTH, IN_DEPTH>(down.taps * along.taps * INPUTS, source_value, filter_value);

{% filter indent(2, first=true) %}
{% call m.tile_epilogue(epilogue) %}
const Index cell = first_cell + i;
const int row = first_row + cell % CELLS / PHASE_COLUMNS * Rows::STRIDE;
const int column = first_column + cell % PHASE_COLUMNS * Columns::STRIDE;
if (cell >= cells || row >= Rows::SIZE || column >= Columns::SIZE) continue;
const Index pixel = (cell / CELLS * Rows::SIZE + row) * Columns::SIZE + column;
{% endcall %}
{% endfilter %}

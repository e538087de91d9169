{# Pieces that the tiled matrix products share. Each prints whole lines with no indent; callers add theirs. #}
{% import "cuda/macros.cu" as m %}

{% macro tile_sizes(tile) %}
using Product = Tile<{{ tile.unit.struct }}, {{ tile.rows }}, {{ tile.columns }}, /*depth*/ {{
  tile.depth }}, /*each warp*/ {{ tile.warp_rows }}, {{ tile.warp_columns }}, /*slices*/ {{ tile.slices }}, /*stages*/ {{
  tile.stages }}>;
constexpr int OUTPUT_TILES = (OUTPUTS + Product::COLUMNS - 1) / Product::COLUMNS;
const int first_output = blockIdx.x % OUTPUT_TILES * Product::COLUMNS, group = blockIdx.x / OUTPUT_TILES % GROUPS;
{%- endmacro %}

{# The template arguments of an operand. #}
{% macro reading(side) %}
{{ "ACROSS" if side.across else "IN_DEPTH" }}, /*run*/ {{ side.run }}
{%- if side.reused or side.bounds %}, /*reused*/ {{ side.reused | lower }}{% endif %}
{%- if side.bounds %}, Image<{{ side.bounds.height }}, {{ side.bounds.width }}, /*reach*/ {{
  side.bounds.reach }}>{% endif %}
{%- endmacro %}

{% macro multiply(tile, depth) %}
{% if tile.strip %}
const auto strips = in_strips</*width*/ Columns::SIZE, GROUPS * INPUTS, /*taps*/ {{ tile.strip.taps }}, /*length*/ {{
  tile.strip.length }}>(windows);
{% endif %}
const auto products = Product::multiply({{ "strips" if tile.strip else "windows" }}, filters, {{ depth }});
{%- endmacro %}

{# The Spot of a window's first tap. #}
{% macro window_spot() %}
const unsigned sample = pixel / PIXELS, cell = pixel % PIXELS;
const int y = cell / Columns::WINDOWS * Rows::STRIDE - Rows::BEFORE;
const int x = cell % Columns::WINDOWS * Columns::STRIDE - Columns::BEFORE;
return Spot{((Index(sample) * Rows::SIZE + y) * Columns::SIZE + x) * (GROUPS * INPUTS), y, x};
{%- endmacro %}

{# How far `tap` lies from there. #}
{% macro tap_spot() %}
const int y = tap.row * Rows::DILATION, x = tap.column * Columns::DILATION;
return Spot{(Index(y) * Columns::SIZE + x) * (GROUPS * INPUTS) + tap.input, y, x};
{%- endmacro %}

{# Each thread keeps to one pack of a finished tile's columns. #}
{% macro lanes(width) %}
constexpr int WIDTH = {{ width }}, LANES = Product::COLUMNS / WIDTH, ROWS_AT_ONCE = THREADS / LANES;
const int column = threadIdx.x % LANES * WIDTH, first_channel = group * OUTPUTS + first_output;
const int channel = first_channel + column;
{%- endmacro %}

{# The caller gives the pixel of the tile's row `i`, or -1. A thread starts the loads for several rows at once. #}
{% macro tile_epilogue(epilogue, early) %}
const auto pixel_of = [=](int i) -> Index {
  {{ caller() | trim | indent(2) }}
};
{{ lanes(epilogue.width) }}
{{ m.accumulators(epilogue.reductions, epilogue.width) -}}
if (first_output + column < OUTPUTS) {
{% filter indent(2, first=true) %}
{{ m.loads(early.by_channel, "WIDTH") -}}
{% if early.by_element %}
constexpr int AHEAD = {{ early.ahead }};
#pragma unroll 1
for (int top = threadIdx.x / LANES; top < Product::ROWS; top += AHEAD * ROWS_AT_ONCE) {
  Pack<WIDTH> {{ early.by_element | map("first") | join("_ahead[AHEAD], ") }}_ahead[AHEAD];
#pragma unroll
  for (int turn = 0; turn < AHEAD; turn++) {
    const Index pixel = pixel_of(top + turn * ROWS_AT_ONCE), at = pixel * CHANNELS + channel;
{% for name, address in early.by_element %}
    if (pixel >= 0) {{ name }}_ahead[turn] = load<WIDTH>({{ address }});
{% endfor %}
  }
#pragma unroll
  for (int turn = 0; turn < AHEAD; turn++) {
    const int i = top + turn * ROWS_AT_ONCE;
{% for name, _ in early.by_element %}
    const auto& {{ name }} = {{ name }}_ahead[turn];
{% endfor %}
    {{ finish_row(epilogue) | indent(4) }}
  }
}
{% else %}
#pragma unroll 2
for (int i = threadIdx.x / LANES; i < Product::ROWS; i += ROWS_AT_ONCE) {
  {{ finish_row(epilogue) | indent(2) }}
}
{% endif %}
{% endfilter %}
}
{{ m.lane_results(epilogue.reductions, "LANES", "part * CHANNELS + first_channel", "OUTPUTS - first_output") }}
{% endmacro %}

{% macro finish_row(epilogue) %}
const Index pixel = pixel_of(i), at = pixel * CHANNELS + channel;
if (pixel < 0) continue;
const auto value = products.read<WIDTH>(i, column);
{{ m.finish(epilogue) | trim }}
{%- endmacro %}

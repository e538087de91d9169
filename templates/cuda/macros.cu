{# Pieces that several loop shapes share. Each prints whole lines with no indent; callers add theirs. #}

{% macro sizes(domain) %}
constexpr Index PIXELS = {{ domain.pixels }};
constexpr int CHANNELS = {{ domain.channels }};
const Index pixels = {{ "samples * " if domain.batched else "" }}PIXELS;
{%- endmacro %}

{% macro axes(window) %}
{% for name, axis in (("Rows", window.rows), ("Columns", window.columns)) %}
using {{ name }} = Axis</*size*/ {{ axis.size }}, /*windows*/ {{ axis.windows }}, /*kernel*/ {{ axis.kernel }}, /*stride*/ {{
  axis.stride }}, /*dilation*/ {{ axis.dilation }}, /*before*/ {{ axis.before }}>;{{ "\n" if loop.first else "" }}
{%- endfor %}
{%- endmacro %}

{% macro groups(op, source, result) %}
constexpr int GROUPS = {{ op.groups }}, INPUTS = {{ source.channels // op.groups }}, OUTPUTS = {{
  result.channels // op.groups }};  // channels in each group
{%- endmacro %}

{% macro times(text, factor) %}{{ "(%s) * %d" % (text, factor) if factor > 1 else text }}{% endmacro %}

{# How many tiles a grid has for this batch, times a factor. #}
{% macro tiles(grid, factor) %}
{% if not grid.per_sample %}
{{ grid.tiles(0) * factor }}
{%- else %}
{% set items = "samples" ~ (" * Index(%d)" % grid.per_sample if grid.per_sample > 1 else "") %}
{{ "divide_up(%s, %d)" % (items, grid.per_tile) if grid.per_tile > 1 else items }}{{ " * %d" % factor if factor > 1 else "" }}
{%- endif %}
{% endmacro %}

{# Gives each `seat` of a block one pack of channels to keep to. #}
{% macro seating(work, width, seat) %}
constexpr int WIDTH = {{ width }}, LANES = {{ work.lanes }}, CHANNEL_TILES = {{ work.column_tiles }}, ROWS = {{ work.rows }}, TURNS = {{ work.turns }};
const int first_channel = blockIdx.x % CHANNEL_TILES * (LANES * WIDTH), channel = first_channel + {{ seat }} % LANES * WIDTH;
const Index part = blockIdx.x / CHANNEL_TILES;
const bool is_seated = {{ seat }} < ROWS * LANES && channel < CHANNELS;
{%- endmacro %}

{# Defines the function that stands for a source which is never stored. #}
{% macro on_load(source, width) %}
{% if source.maps %}
{% for name, address in source.maps.loads if address.endswith("channel") %}
const auto {{ name }} = load<{{ width }}>({{ address }});
{% endfor %}
const auto {{ source.name }}_at = [&](Index pixel) {
  const Index at = pixel * CHANNELS + channel;
{% for name, address in source.maps.loads if not address.endswith("channel") %}
  const auto {{ name }} = load<{{ width }}>({{ address }});
{% endfor %}
  Pack<{{ width }}> made;
#pragma unroll
  for (int n = 0; n < {{ width }}; n++) {
    {{ formulas(source.maps) | trim | indent(4) }}
    made[n] = {{ source.result }};
  }
  return made;
};
{% endif %}
{% endmacro %}

{# A source's pack of this thread's channels, at a pixel. #}
{% macro read(source, pixel, width) %}
{% if source.maps %}
{{ source.name }}_at({{ pixel }})
{%- else %}
load<{{ width }}>({{ source.name }} + {{ "(%s)" % pixel if " " in pixel else pixel }} * CHANNELS + channel)
{%- endif %}
{% endmacro %}

{% macro position(width) %}
const Index sample = pixel / PIXELS;
const int row = pixel % PIXELS / {{ width }}, column = pixel % {{ width }};
{%- endmacro %}

{# Runs its caller's lines for each cell (y, x) of the image under the window at (row, column). #}
{% macro each_cell() %}
for (int tap_row = 0; tap_row < Rows::KERNEL; tap_row++)
  for (int tap_column = 0; tap_column < Columns::KERNEL; tap_column++) {
    const int y = Rows::cell_of(row, tap_row), x = Columns::cell_of(column, tap_column);
    if (y < 0 || x < 0) continue;
    const int tap = tap_row * Columns::KERNEL + tap_column;
    const Index cell = (sample * Rows::SIZE + y) * Columns::SIZE + x;
    {{ caller() | trim | indent(4) }}
  }
{%- endmacro %}

{# Runs its caller's lines for each window that reads the cell at (row, column). #}
{% macro each_window() %}
for (int tap_row = Rows::first_tap(row); tap_row < Rows::KERNEL; tap_row += Rows::TAP_STEP)
  for (int tap_column = Columns::first_tap(column); tap_column < Columns::KERNEL; tap_column += Columns::TAP_STEP) {
    const int y = Rows::window_of(row, tap_row), x = Columns::window_of(column, tap_column);
    if (y < 0 || x < 0) continue;
    const int tap = tap_row * Columns::KERNEL + tap_column;
    const Index window = (sample * Rows::WINDOWS + y) * Columns::WINDOWS + x;
    {{ caller() | trim | indent(4) }}
  }
{%- endmacro %}

{# The image's value for the window `pixel`, at `weight`: a tap and an input channel. Zero in the padding. #}
{% macro windowed(image) %}
{{ position("Columns::WINDOWS") }}
const int tap = weight / INPUTS;
const int y = Rows::cell_of(row, tap / Columns::KERNEL), x = Columns::cell_of(column, tap % Columns::KERNEL);
if (y < 0 || x < 0) return 0;
return {{ image }}[(((sample * Rows::SIZE + y) * Columns::SIZE + x) * GROUPS + group) * INPUTS + weight % INPUTS];
{%- endmacro %}

{% macro tile_sizes(tile) %}
constexpr int TILE_ROWS = {{ tile.rows }}, TILE_COLUMNS = {{ tile.columns }};
constexpr int OUTPUT_TILES = (OUTPUTS + TILE_COLUMNS - 1) / TILE_COLUMNS;
__shared__ Tile<TILE_ROWS, TILE_COLUMNS, /*depth*/ {{ tile.depth }}, /*each thread*/ {{ tile.thread_rows }}, {{
  tile.thread_columns }}> tile;
const int first_output = blockIdx.x % OUTPUT_TILES * TILE_COLUMNS, group = blockIdx.x / OUTPUT_TILES % GROUPS;
{%- endmacro %}

{# Each thread takes one column of a finished tile. Its caller finds the `pixel` of row `i`, or skips the row. #}
{% macro tile_epilogue(epilogue) %}
const int output = first_output + threadIdx.x % TILE_COLUMNS, channel = group * OUTPUTS + output;
{{ accumulators(epilogue.reductions) -}}
#pragma unroll 4
for (int i = threadIdx.x / TILE_COLUMNS; i < TILE_ROWS && output < OUTPUTS; i += THREADS / TILE_COLUMNS) {
  {{ caller() | trim | indent(2) }}
  const Index at = pixel * CHANNELS + channel;
  const real value = tile.products[i][threadIdx.x % TILE_COLUMNS];
  {{ finish(epilogue) | trim | indent(2) }}
}
{{ results(epilogue.reductions, "TILE_COLUMNS, THREADS", "threadIdx.x < TILE_COLUMNS && output < OUTPUTS",
           "part * CHANNELS + channel") }}
{% endmacro %}

{% macro element(head, epilogue, domain) %}
{% if head %}
{% set values, width = head.values, epilogue.width %}
{% include "cuda/heads/" ~ head.template ~ ".cu" %}
{% endif %}
{{ finish(epilogue) }}
{% endmacro %}

{% macro formulas(epilogue) %}
{% if epilogue.draws_noise %}
const unsigned element = at % (PIXELS * CHANNELS){{ " + n" if epilogue.width > 1 else "" }};
{% endif %}
{% for name, formula in epilogue.assignments %}
const real {{ name }} = {{ formula }};
{% endfor %}
{% endmacro %}

{% macro loads(packs, width) %}
{% for name, address in packs %}
const auto {{ name }} = load<{{ width }}>({{ address }});
{% endfor %}
{% endmacro %}

{# A wide epilogue gathers each channel of a pack in an accumulator of its own, unless `together`. #}
{% macro finish(epilogue, together=false) %}
{% if epilogue.width == 1 %}
{{ formulas(epilogue) -}}
{% for store in epilogue.stores %}
{{ store.pointer }}[at] = {{ store.value }};
{% endfor %}
{% for reduction in epilogue.reductions %}
{{ reduction.name }}.add({{ reduction.term }});
{% endfor %}
{% elif not epilogue.assignments and not epilogue.reductions %}
{% for store in epilogue.stores %}
store({{ store.pointer }} + at, value);
{% endfor %}
{% else %}
{{ loads(epilogue.loads, epilogue.width) -}}
{% if epilogue.stores %}
Pack<{{ epilogue.width }}> {{ epilogue.stores | map(attribute="pack") | join(", ") }};
{% endif %}
#pragma unroll
for (int n = 0; n < {{ epilogue.width }}; n++) {
{% filter indent(2, first=true) %}
{{ formulas(epilogue) -}}
{% for store in epilogue.stores %}
{{ store.pack }}[n] = {{ store.value }};
{% endfor %}
{% for reduction in epilogue.reductions %}
{{ reduction.name }}{{ "" if together else ".each[n]" }}.add({{ reduction.term }});
{% endfor %}
{% endfilter %}
}
{% for store in epilogue.stores %}
store({{ store.pointer }} + at, {{ store.pack }});
{% endfor %}
{% endif %}
{% endmacro %}

{% macro accumulators(reductions, width=1) %}
{% for reduction in reductions %}
auto {{ reduction.name }} = {{ "Several<%s, %d>" % (reduction.type, width) if width > 1 else reduction.type }}::empty();
{% endfor %}
{% endmacro %}

{# For threads that keep to one pack of channels, `lanes` packs to a block. `offset` is that of the block's first
   channel in the results, and `columns` how many channels are left from there. #}
{% macro lane_results(reductions, lanes, offset, columns, seats="") %}
{% for reduction in reductions %}
merge_lanes<{{ lanes }}, THREADS{{ seats }}>({{ reduction.name }}, {{ columns }}, [&](int column, {{ reduction.type }} merged) {
{% for pointer, member in reduction.stores %}
  {{ pointer }}[{{ offset }} + column] = merged{{ member }};
{% endfor %}
});
{% endfor %}
{% endmacro %}

{% macro results(reductions, threads, condition, offset) %}
{% if reductions %}
{% for reduction in reductions %}
{{ reduction.name }} = merge_threads<{{ threads }}>({{ reduction.name }});
{% endfor %}
if ({{ condition }}) {
{% for reduction in reductions %}
{% for pointer, member in reduction.stores %}
  {{ pointer }}[{{ offset }}] = {{ reduction.name }}{{ member }};
{% endfor %}
{% endfor %}
}
{% endif %}
{% endmacro %}

{# Pieces that several loop shapes share. Each prints whole lines with no indent; callers add theirs. #}

{% macro sizes(domain, with_total=true) %}
constexpr Index PIXELS = {{ domain.pixels }};
constexpr int CHANNELS = {{ domain.channels }};
{%- if with_total %}

const Index pixels = {{ "samples * " if domain.batched else "" }}PIXELS;
{%- endif %}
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
{% if source.head %}
{% set lines = head_value(source.head, width, source.domain) %}
{% if "PIXELS" in lines %}
  constexpr Index PIXELS = {{ source.domain.pixels }};
{% endif %}
  {{ lines | trim | indent(2) }}
{% endif %}
{% for name, address in source.maps.loads if not address.endswith("channel") %}
{% if loop.first %}
  const Index at = pixel * CHANNELS + channel;
{% endif %}
  const auto {{ name }} = load<{{ width }}>({{ address }});
{% else %}
{% if "[at]" in formulas(source.maps) %}
  const Index at = pixel * CHANNELS + channel;
{% endif %}
{% endfor %}
{% if not source.maps.assignments %}
  return value;
{% else %}
  Pack<{{ width }}> made;
#pragma unroll
  for (int n = 0; n < {{ width }}; n++) {
    {{ formulas(source.maps) | trim | indent(4) }}
    made[n] = {{ source.result }};
  }
  return made;
{% endif %}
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

{# Sets a zeroed pack to a source's, if the pixel `is_inside`. Only a plain load can do that without a branch. #}
{% macro read_inside(pack, source, pixel) %}
{% if source.maps %}
{{ pack }} = zero_unless(is_inside, {{ source.name }}_at(is_inside ? {{ pixel }} : 0));
{%- else %}
if (is_inside) {{ pack }} = {{ read(source, pixel, "WIDTH") }};
{%- endif %}
{% endmacro %}

{% macro position(width) %}
const Index sample = pixel / PIXELS;
const int row = pixel % PIXELS / {{ width }}, column = pixel % {{ width }};
{%- endmacro %}

{# Runs its caller's lines for each tap of the window at (row, column). In the padding, `cell` is any other. #}
{% macro each_cell(window) %}
for (int tap_row = 0; tap_row < Rows::KERNEL; tap_row++)
  for (int tap_column = 0; tap_column < Columns::KERNEL; tap_column++) {
    const int y = Rows::cell_of(row, tap_row), x = Columns::cell_of(column, tap_column);
    const bool is_cell = {{ "y >= 0 && x >= 0" if window.rows.sweep().halo | sum or window.columns.sweep().halo | sum else "true" }};
    const int tap = tap_row * Columns::KERNEL + tap_column;
    const Index cell = is_cell ? (sample * Rows::SIZE + y) * Columns::SIZE + x : 0;
    {{ caller() | trim | indent(4) }}
  }
{%- endmacro %}

{# Runs its caller's lines for each window that may read the cell at (row, column). If it does not, `tap` is -1. #}
{% macro each_window() %}
for (int down = 0; down < Rows::REACHING; down++)
  for (int along = 0; along < Columns::REACHING; along++) {
    const int tap_row = Rows::first_tap(row) + down * Rows::TAP_STEP;
    const int tap_column = Columns::first_tap(column) + along * Columns::TAP_STEP;
    const int y = Rows::window_of(row, tap_row), x = Columns::window_of(column, tap_column);
    const bool is_window = tap_row < Rows::KERNEL && tap_column < Columns::KERNEL && y >= 0 && x >= 0;
    const int tap = is_window ? tap_row * Columns::KERNEL + tap_column : -1;
    const Index window = is_window ? (sample * Rows::WINDOWS + y) * Columns::WINDOWS + x : 0;
    {{ caller() | trim | indent(4) }}
  }
{%- endmacro %}

{% macro head_value(head, width, domain) %}
{% set values = head.values %}
{% include "cuda/heads/" ~ head.template ~ ".cu" %}
{% endmacro %}

{% macro element(head, epilogue, domain) %}
{% if head %}
{{ head_value(head, epilogue.width, domain) -}}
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

{% macro stores(store, pack) %}
{% if store.pointer %}
store({{ store.pointer }} + at, {{ pack }});
{% endif %}
{% if store.rounded %}
store_rounded({{ store.rounded }} + at, {{ pack }});
{% endif %}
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
{{ stores(store, "value") -}}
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
{{ stores(store, store.pack) -}}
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

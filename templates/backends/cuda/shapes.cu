{# The types that give a kernel its sizes. Each macro prints whole lines with no indent; callers add theirs. #}

{% macro sizes(domain) %}
constexpr Index PIXELS = {{ domain.pixels }};
constexpr int CHANNELS = {{ domain.channels }};
{%- endmacro %}

{% macro axis(axis) %}
{% if axis.size == axis.windows == axis.kernel == 1 and not axis.before %}
Point
{%- else %}
Axis</*size*/ {{ axis.size }}, /*windows*/ {{ axis.windows }}, /*kernel*/ {{ axis.kernel }}
{%- if axis.stride > 1 or axis.before or axis.dilation > 1 %}, /*stride*/ {{ axis.stride }}{% endif %}
{%- if axis.before or axis.dilation > 1 %}, /*before*/ {{ axis.before }}{% endif %}
{%- if axis.dilation > 1 %}, /*dilation*/ {{ axis.dilation }}{% endif %}>
{%- endif %}
{% endmacro %}

{% macro axes(window) %}
using Rows = {{ axis(window.rows) }};
using Columns = {{ "Rows" if window.columns == window.rows else axis(window.columns) }};
{%- endmacro %}

{% macro layer(layer) %}
{% set kind = "Transposed" if layer.transposed else "" %}
{% if layer.is_dense %}
using Layer = {{ kind }}Dense</*inputs*/ {{ layer.channels }}, /*outputs*/ {{ layer.filters }}>;
{%- else %}
{{ axes(layer.window) }}
using Layer = {{ kind }}Convolution<Rows, Columns, /*channels*/ {{ layer.channels }}, /*filters*/ {{ layer.filters }}
{%- if layer.groups > 1 %}, /*groups*/ {{ layer.groups }}{% endif %}>;
{%- endif %}
{% endmacro %}

{% macro partition(work, columns, width, sharers="") %}
using Work = Partition<THREADS, {{ columns }}, /*width*/ {{ width }}, /*lanes*/ {{ work.lanes }}, /*rows*/ {{
  work.rows }}, /*iterations*/ {{ work.iterations }}{{ ", " ~ sharers if sharers }}>;
{%- endmacro %}

{% macro product(tile) %}
using Gemm = Tile<{{ tile.multiplier.struct }}, {{ tile.rows }}, {{ tile.columns }}, /*depth*/ {{
  tile.depth }}, /*each warp*/ {{ tile.warp_rows }}, {{ tile.warp_columns }}, /*slices*/ {{ tile.slices }}, /*stages*/ {{
  tile.stages }}>;
{%- endmacro %}

{% macro operand(side, halo=none) %}
{% if halo %}
CopiedAsHalo</*length*/ {{ halo.length }}, /*run*/ {{ side.run }}
{%- else %}
CopiedInRuns<{{ side.run }}{% if side.reused or side.bounds %}, /*reused*/ {{ side.reused | lower }}{% endif %}
{%- endif %}
{%- if side.bounds %}, BoundsCheck<{{ side.bounds.height }}, {{ side.bounds.width }}, /*reach*/ {{
  side.bounds.reach }}>{% endif %}>
{%- endmacro %}

{% macro samples(domain) %}{{ "samples" if domain.batched else "/*samples*/ 1" }}{% endmacro %}

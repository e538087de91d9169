{# The types that give a kernel its sizes. Each macro prints whole lines with no indent; callers add theirs. #}

{% macro sizes(domain, uses) %}
{% if "PIXELS" in uses %}
constexpr Index PIXELS = {{ domain.pixels }};
{% endif %}
{% if "CHANNELS" in uses %}
constexpr int CHANNELS = {{ domain.channels }};
{% endif %}
{% endmacro %}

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

{% macro outer(axes) %}
{{ axis(axes[0]) if axes | length == 1 else "Axes<%s, %s>" % (outer(axes[:-1]), axis(axes[-1])) }}
{%- endmacro %}

{% macro axes(window) %}
{% set all = window.axes_in(2) %}
using Rows = {{ outer(all[:-1]) }};
using Columns = {{ "Rows" if all[:-1] == all[-1:] else axis(all[-1]) }};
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

{% macro partition(work, threads, columns, width, split="") %}
using Work = Partition</*threads*/ {{ threads }}, {{ columns }}, /*width*/ {{ width }}, /*lanes*/ {{ work.lanes }}, /*rows*/ {{
  work.rows }}, /*iterations*/ {{ work.iterations }}{{ ", " ~ split if split }}>;
{%- endmacro %}

{% macro gemm(tile) %}
using Gemm = Tile<{{ tile.multiplier.struct }}, {{ tile.rows }}, {{ tile.columns }}, /*depth*/ {{
  tile.depth }}, /*each warp*/ {{ tile.warp_rows }}, {{ tile.warp_columns }}, /*slices*/ {{ tile.slices }}, /*stages*/ {{
  tile.stages }}>;
{%- endmacro %}

{% macro operand(side, halo=none) %}
{% if halo %}
CopiedAsHalo</*length*/ {{ halo.length }}, /*run*/ {{ side.run }}
{%- else %}
CopiedInRuns<{{ side.run }}{% if side.reuse > 1 or side.bounds %}, /*reused*/ {{ (side.reuse > 1) | lower }}{% endif %}
{%- endif %}
{%- if side.bounds %}, BoundsCheck<{{ side.bounds.height }}, {{ side.bounds.width }}, /*reach*/ {{
  side.bounds.reach }}{{ ", /*planes*/ %d" % side.bounds.planes if side.bounds.planes }}>{% endif %}>
{%- endmacro %}

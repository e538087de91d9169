{% macro exports(copies) %}
{% for copy in copies %}
copy<THREADS, {{ copy.size }}, /*width*/ {{ copy.width }}>({{ copy.destination }}, {{ copy.source }});
{% endfor %}
{% endmacro %}
{% macro stages(interval) %}
{% for stage in interval.stages %}
{% if stage.blocks == 1 %}
{{ invocation(stage.job, "0", stage.arguments) }}
{% else %}
#pragma unroll {{ stage.unrolled }}
for (unsigned block = 0; block < {{ stage.blocks }}; block++)
  {{ invocation(stage.job, "block", stage.arguments) }}
{% endif %}
{% endfor %}
{% endmacro %}
{% macro barrier(interval) %}
{% if interval.awaits_weights %}
wait_for_copies<0>();
{% endif %}
__syncthreads();
{% endmacro %}
const Index sample = blockIdx.x;
{% if shared %}
real* const shared = dynamic_shared<real>();  // a tensor's place is used again once nothing needs it
{% for name, offset in shared %}
real* const {{ name }} = shared{{ " + %d" % offset if offset }};
{% endfor %}
{% endif %}
{% if fetches %}

{% for copy in fetches %}
fetch<THREADS, {{ copy.size }}>({{ copy.destination }}, {{ copy.source }});
{% endfor %}
commit_copies();
{% endif %}
{% if opening %}

// Each block works out for itself what all samples share, and one more block stores it.
{% for interval in opening %}
{{ stages(interval) }}{{ barrier(interval) -}}
{% endfor %}
if (sample == samples) {
{{ exports(prologue_exports) | indent(2, first=true) if prologue_exports -}}
{% if body | selectattr("awaits_weights") | list %}
  wait_for_copies<0>();
{% endif %}
  return;
}
{% endif %}

// Each kernel runs as if on a batch of 1, and this block takes the place of all its blocks, from 0 on.
{% for interval in body %}
{{ exports(interval.exports) }}{{ stages(interval) -}}
{% if not loop.last %}
{{ barrier(interval) -}}
{% endif %}
{% endfor %}

{% macro exports(copies) %}
{% for copy in copies %}
copy</*threads*/ {{ threads }}, {{ copy.size }}, /*width*/ {{ copy.width }}>({{ copy.destination }}, {{ copy.source }});
{% endfor %}
{% endmacro %}
{% macro stages(interval) %}
{% for stage in interval.stages %}
{% if stage.blocks == 1 %}
{{ invoke(stage.job, "0", stage.arguments) }}
{% else %}
#pragma unroll {{ stage.unrolled }}
for (unsigned block = 0; block < {{ stage.blocks }}; block++)
  {{ invoke(stage.job, "block", stage.arguments) }}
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
// Tensors whose lifetimes do not overlap share memory.
{% for type, name, offset in shared %}
{{ type }}* const {{ name }} = dynamic_shared<{{ type }}>(){{ " + %d" % offset if offset }};
{% endfor %}
{% endif %}
{% if prefetches %}

{% for copy in prefetches %}
prefetch</*threads*/ {{ threads }}, {{ copy.size }}>({{ copy.destination }}, {{ copy.source }});
{% endfor %}
commit_copies();
{% endif %}
{% if prologue %}

// Each block computes for itself what all samples share, and one extra block stores it.
{% for interval in prologue %}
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

// Each kernel runs on a batch of 1, and this block does the work of all its blocks.
{% for interval in body %}
{{ exports(interval.exports) }}{{ stages(interval) -}}
{% if not loop.last %}
{{ barrier(interval) -}}
{% endif %}
{% endfor %}

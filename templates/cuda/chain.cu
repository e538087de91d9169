{% macro exports(copies) %}
{% for copy in copies %}
  copy<{{ copy.size }}, {{ copy.width }}, THREADS>({{ copy.destination }}, {{ copy.source }});
{% endfor %}
{% endmacro %}
{% macro stages(interval) %}
{% for stage in interval.stages %}
{% if stage.blocks == 1 %}
{{ invocation(stage.job, ["0"] + stage.arguments, 2) }}
{% else %}
#pragma unroll {{ 4 if stage.job.call.template == "map" else 1 }}
  for (unsigned block = 0; block < {{ stage.blocks }}; block++)
{{ invocation(stage.job, ["block"] + stage.arguments, 4) }}
{% endif %}
{% endfor %}
{% endmacro %}
{% macro barrier(interval) %}
{% if interval.awaits_weights %}
  await_copies<0>();
{% endif %}
  __syncthreads();
{% endmacro %}
  const Index sample = blockIdx.x;
{% if held %}
  real* const held = dynamic_shared<real>();
{% for name, offset in held %}
  real* const {{ name }} = held{{ " + %d" % offset if offset else "" }};
{% endfor %}
{% endif %}
{% if fetches %}

{% for copy in fetches %}
  fetch<{{ copy.size }}, THREADS>({{ copy.destination }}, {{ copy.source }});
{% endfor %}
  commit_copies();
{% endif %}
{% if opening %}

  // Each block works out for itself what all samples share, and one more block stores it.
{% for interval in opening %}
{{ stages(interval) }}{{ barrier(interval) -}}
{% endfor %}
  if (sample == samples) {
{% if prelude_exports %}
  {{ exports(prelude_exports) | indent(2) -}}
{% endif %}
{% if body | selectattr("awaits_weights") | list %}
    await_copies<0>();
{% endif %}
    return;
  }
{% endif %}

{% for interval in body %}
{{ exports(interval.exports) }}{{ stages(interval) -}}
{% if not loop.last %}
{{ barrier(interval) -}}
{% endif %}
{% endfor %}

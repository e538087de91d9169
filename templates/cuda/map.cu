{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  const Index at = {{ m.times("Index(blockIdx.x) * THREADS + threadIdx.x", epilogue.width) }}, pixel = at / CHANNELS;
  if (pixel >= pixels) return;
{% set element = m.element(head, epilogue, domain) %}
{% if "channel" in element %}
  const int channel = at % CHANNELS;
{% endif %}
  {{ element | trim | indent(2) }}

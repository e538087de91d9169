{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  const Index at = Index(blockIdx.x) * THREADS + threadIdx.x, pixel = at / CHANNELS;
  if (pixel >= pixels) return;
  const int channel = at % CHANNELS;
  {{ m.element(head, epilogue, domain) | trim | indent(2) }}

{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  constexpr int LANES = {{ lanes }};  // threads that share a pixel
  const Index pixel = Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  {{ m.accumulators(epilogue.reductions) | trim | indent(2) }}
  for (int channel = threadIdx.x % LANES; channel < CHANNELS && pixel < pixels; channel += LANES) {
    const Index at = pixel * CHANNELS + channel;
    {{ m.element(head, epilogue, domain) | trim | indent(4) }}
  }
  {{ m.results(epilogue.reductions, "1, LANES", "threadIdx.x % LANES == 0 && pixel < pixels", "pixel") | indent(2) }}

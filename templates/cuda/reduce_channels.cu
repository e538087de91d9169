{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  constexpr int LANES = {{ lanes }}, WIDTH = {{ epilogue.width }};  // threads that share a pixel, and channels in a pack
  const Index pixel = Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  {{ m.accumulators(epilogue.reductions) | trim | indent(2) }}
  for (int first = 0; first < CHANNELS && pixel < pixels; first += LANES * WIDTH) {
    const int channel = first + threadIdx.x % LANES * WIDTH;
    if (channel >= CHANNELS) break;
    const Index at = pixel * CHANNELS + channel;
    {{ m.finish(epilogue, together=true) | trim | indent(4) }}
  }
  {{ m.results(epilogue.reductions, "1, LANES", "threadIdx.x % LANES == 0 && pixel < pixels", "pixel") | indent(2) }}

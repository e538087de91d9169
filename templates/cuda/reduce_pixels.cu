{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  constexpr int LANES = {{ work.lanes }}, CHANNEL_TILES = {{ work.column_tiles }}, SPAN = {{ work.span }};
  const int channel = blockIdx.x % CHANNEL_TILES * LANES + threadIdx.x % LANES;
  const Index part = blockIdx.x / CHANNEL_TILES;
{% if by_sample %}
  constexpr int PARTS = {{ work.parts }};  // of each sample
  const Index first = part / PARTS * PIXELS + part % PARTS * SPAN;
  const Index end = smaller(first + SPAN, (part / PARTS + 1) * PIXELS);
{% else %}
  const Index first = part * SPAN, end = smaller(first + SPAN, pixels);
{% endif %}
  {{ m.accumulators(epilogue.reductions) | trim | indent(2) }}
  for (Index pixel = first + threadIdx.x / LANES; pixel < end && channel < CHANNELS; pixel += THREADS / LANES) {
    const Index at = pixel * CHANNELS + channel;
    {{ m.element(head, epilogue, domain) | trim | indent(4) }}
  }
  {{ m.results(epilogue.reductions, "LANES, THREADS", "threadIdx.x < LANES && channel < CHANNELS",
               "part * CHANNELS + channel") | indent(2) }}

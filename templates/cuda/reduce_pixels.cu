{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  {{ m.seating(work, epilogue.width, "threadIdx.x") | indent(2) }}
{% if each_sample %}
  constexpr int PARTS = {{ work.parts }};  // of each sample
  const Index first = part / PARTS * PIXELS + part % PARTS * (ROWS * TURNS);
  const Index end = smaller(first + ROWS * TURNS, (part / PARTS + 1) * PIXELS);
{% else %}
  const Index first = part * (ROWS * TURNS), end = smaller(first + ROWS * TURNS, pixels);
{% endif %}
  {{ m.accumulators(epilogue.reductions, epilogue.width) | trim | indent(2) }}
{% if work.turns > 1 and not head %}
#pragma unroll 4
{% endif %}
  for (Index pixel = is_seated ? first + threadIdx.x / LANES : end; pixel < end; pixel += ROWS) {
    const Index at = pixel * CHANNELS + channel;
    {{ m.element(head, epilogue, domain) | trim | indent(4) }}
  }
  {{ m.lane_results(epilogue.reductions, "LANES", "part * CHANNELS + first_channel", "CHANNELS - first_channel",
                    ", ROWS") | indent(2) }}

{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain, not each_sample) | indent(2) }}
  {{ m.seating(work, epilogue.width, "threadIdx.x") | indent(2) }}
{% if each_sample %}
  constexpr int PARTS = {{ work.parts }};  // of each sample
  const Index first = part / PARTS * PIXELS + part % PARTS * (ROWS * TURNS);
  const Index end = smaller(first + ROWS * TURNS, (part / PARTS + 1) * PIXELS);
{% else %}
  const Index first = part * (ROWS * TURNS), end = smaller(first + ROWS * TURNS, pixels);
{% endif %}
  {{ m.accumulators(epilogue.reductions, epilogue.width) | trim | indent(2) }}
{% if work.turns > 1 %}
#pragma unroll {{ 1 if head else 4 }}
{% endif %}
  for (int turn = 0; turn < TURNS && is_seated; turn++) {
    const Index pixel = first + turn * ROWS + threadIdx.x / LANES, at = pixel * CHANNELS + channel;
    if (pixel >= end) continue;
    {{ m.element(head, epilogue, domain) | trim | indent(4) }}
  }
  {{ m.lane_results(epilogue.reductions, "LANES", "part * CHANNELS + first_channel", "CHANNELS - first_channel",
                    ", ROWS") | indent(2) }}

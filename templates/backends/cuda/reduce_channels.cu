{{ s.sizes(domain, uses) -}}
constexpr int THREADS = {{ threads }}, LANES = {{ lanes }}, WIDTH = {{ epilogue.width }};  // LANES threads share a pixel
const Index pixel = Index({{ block }}) * (THREADS / LANES) + threadIdx.x / LANES;
const bool is_pixel = pixel < {{ pixels }};
{{ m.accumulators(epilogue.reductions) -}}
for (int first = 0; first < CHANNELS && is_pixel; first += LANES * WIDTH) {
  const int channel = first + threadIdx.x % LANES * WIDTH;
  if (channel >= CHANNELS) break;
  {{ m.element(epilogue, together=true) | trim | indent(2) }}
}
{% for reduction in epilogue.reductions %}
{{ reduction.name }} = merge_threads<1, LANES>({{ reduction.name }});
{% endfor %}
if (threadIdx.x % LANES > 0 || !is_pixel) return;
{% for reduction in epilogue.reductions %}
{% for pointer, member in reduction.stores %}
{{ pointer }}[pixel] = {{ reduction.name }}{{ member }};
{% endfor %}
{% endfor %}

{% import "backends/cuda/epilogue.cu" as m %}
{% import "backends/cuda/shapes.cu" as s %}
{{ s.sizes(domain) }}
{{ s.partition(work, "CHANNELS", epilogue.width) }}
const Work work(blockIdx.x);
const int channel = work.column;
{{ m.accumulators(epilogue.reductions, epilogue.width) -}}
{% if each_sample %}
work.each_row_of_sample</*unrolled*/ {{ unrolled }}, PIXELS>([&](Index pixel) {
{% else %}
work.each_row</*unrolled*/ {{ unrolled }}>({{ pixels }}, [&](Index pixel) {
{% endif %}
  const Index at = pixel * CHANNELS + channel;
  {{ m.element(head, epilogue, domain) | trim | indent(2) }}
});
{{ m.merges("work", epilogue.reductions) }}

{% import "backends/cuda/epilogue.cu" as m %}
{% import "backends/cuda/shapes.cu" as s %}
{{ s.sizes(domain) }}
{{ s.layer(layer) }}
{{ s.product(tile) }}
using Windows = {{ s.operand(left, tile.halo) }};
using Filters = {{ s.operand(right) }};
{% for name, axis in phases.items() %}
static const Phases<{{ axis.table | length }}, /*results*/ {{ axis.results }}, /*most taps*/ {{ axis.most_taps }}
{%- if axis.kernel_step > 1 or axis.source_step > 1 %}, /*steps*/ {{ axis.kernel_step }}, {{ axis.source_step }}{% endif -%}
  > {{ name }} = { {{- axis.table | map("array") | array -}} };
{% endfor %}
const auto tile = convolve{{ "_transposed" if layer.transposed }}<Layer, Gemm, Windows, Filters, /*width*/ {{
  epilogue.width }}>(blockIdx.x, {{ s.samples(domain) }}, source, weights{% for name in phase_names %}, {{ name }}{% endfor %});

const int channel = tile.channel();
{{ m.loads(early.by_channel, epilogue.width) -}}
{{ m.accumulators(epilogue.reductions, epilogue.width) -}}
{% if early.by_element %}
const real* const operands[] = {{ early.by_element | map(attribute="pointer") | array }};
tile.each_pixel</*ahead*/ {{ early.ahead }}>(operands, [&](Index pixel, Vector<{{ epilogue.width }}> value, const Vector<{{
  epilogue.width }}>* loaded) {
{% for vector in early.by_element %}
  const auto {{ vector.name }} = loaded[{{ loop.index0 }}];
{% endfor %}
{% else %}
tile.each_pixel([&](Index pixel, Vector<{{ epilogue.width }}> value) {
{% endif %}
  const Index at = pixel * CHANNELS + channel;
  {{ m.finish(epilogue) | trim | indent(2) }}
});
{{ m.merges("tile", epilogue.reductions) }}

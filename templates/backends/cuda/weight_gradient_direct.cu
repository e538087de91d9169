{% import "backends/cuda/epilogue.cu" as m %}
{% import "backends/cuda/shapes.cu" as s %}
{{ s.sizes(domain) }}
{{ s.layer(layer) }}
{{ s.partition(work, "/*pairs*/ %d" % pairs, width) }}
const DirectWeightGradient<Layer, Work, /*taps*/ {{ tap_rows }}, {{ taps }}, /*run*/ {{ run }}> patches(blockIdx.x);
const int channel = patches.channel();
{{ m.on_load(image, width) -}}
{{ m.on_load(gradient, width) -}}
patches.sum({{ s.samples(domain) }}, {{ image.name }}, {{ gradient.name }}, {{ result }});

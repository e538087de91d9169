{{ s.sizes(domain, uses) -}}
{{ s.layer(layer) }}
{{ s.partition(work, threads, "/*pairs*/ %d" % pairs, width) }}
const DirectWeightGradient<Layer, Work, /*taps*/ {{ tap_rows }}, {{ taps }}, /*run*/ {{ run }}> kernel({{ block }});
{% if "channel" in uses %}
const int channel = kernel.channel();
{% endif %}
{{ m.on_load(image, width) -}}
{{ m.on_load(gradient, width) -}}
kernel.sum({{ samples }}, {{ image.name }}, {{ gradient.name }}, {{ result }});

{% import "backends/cuda/macros.cu" as m %}
{% for name, blend in values.blends.items() %}
static const Blend</*size*/ {{ blend.size }}, /*results*/ {{ blend.bands | length }}, /*weights*/ {{
  blend.weights | length }}> {{ name }} = { {{- blend.bands | map("array") | array }}, {{ blend.weights | array -}} };
{% endfor %}
{{ m.on_load(values.source, width) -}}
const auto value = resample<CHANNELS, /*width*/ {{ width }}>({{ values.names | join(", ") }}, {{
  values.source.name }}, pixel, channel);

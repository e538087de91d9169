{% import "backends/cuda/epilogue.cu" as m %}
{% for name, matrix in values.matrices.items() %}
static const BandMatrix</*size*/ {{ matrix.size }}, /*results*/ {{ matrix.bands | length }}, /*weights*/ {{
  matrix.weights | length }}> {{ name }} = { {{- matrix.bands | map("array") | array }}, {{ matrix.weights | array -}} };
{% endfor %}
{{ m.on_load(values.source, width) -}}
const auto value = resample<CHANNELS, /*width*/ {{ width }}>({{ values.names | join(", ") }}, {{
  values.source.name }}, pixel, channel);

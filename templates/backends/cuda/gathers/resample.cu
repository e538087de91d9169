{% for name, (size, bands, weights) in values.tables.items() %}
static const BandMatrix</*size*/ {{ size }}, /*results*/ {{ bands | length }}, /*weights*/ {{ weights | length }}> {{
  name }} = { {{- bands | map("array") | array }}, {{ weights | array -}} };
{% endfor %}
{{ on_load(values.source, width) -}}
const auto value = resample<CHANNELS, /*width*/ {{ width }}>({{ values.source.name }}, {{ values.sample }}, pixel, channel
{%- for matrix in values.op.matrices %}, {{ values.names[matrix] }}{% endfor %});

{% import "backends/cuda/macros.cu" as m %}
{% import "backends/cuda/shapes.cu" as s %}
{{ s.axes(values.op.window) }}
{{ m.on_load(values.source, width) -}}
{% set pooled = "max_pool<Rows, Columns, CHANNELS, /*width*/ %d>(%s, pixel, channel)" % (width, values.source.name) %}
{% if values.keeps_winners %}
const auto [value, winner] = {{ pooled }};
store(winners + at, winner);
{% else %}
const auto value = {{ pooled }}.value;
{% endif %}

{{ s.axes(values.op.window) }}
{{ on_load(values.source, width) -}}
{% set pooled = "max_pool<Rows, Columns, CHANNELS, /*width*/ %d>(%s, pixel, channel)" % (width, values.source.name) %}
{% if values.indices %}
const auto [value, index] = {{ pooled }};
store(indices + at, index);
{% else %}
const auto value = {{ pooled }}.value;
{% endif %}

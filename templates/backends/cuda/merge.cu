const Merge</*threads*/ {{ threads }}, /*columns*/ {{ merge.parts.columns }}, /*lanes*/ {{ lanes }}, /*at once*/ {{ at_once }}
{%- if width > 1 %}, /*width*/ {{ width }}{% endif %}> merge({{ block }}, /*parts*/ {{ parts }});
{% for reduction in reductions %}
const auto {{ reduction.name }} = merge.join({{ reduction.term }});
{% endfor %}
if (!merge.has_result()) return;
const Index at = merge.at();
{% if "channel" in uses %}
const int channel = merge.column;
{% endif %}
{% for reduction in reductions %}
{% for pointer, member in reduction.stores %}
{% if width > 1 %}
store({{ pointer }} + at, totals({{ reduction.name }}));
{% else %}
{{ pointer }}[at] = {{ reduction.name }}{{ member }};
{% endif %}
{% endfor %}
{% endfor %}
{% if epilogue %}
{{ m.finish(epilogue) }}
{% endif %}

{% for line in comments %}
// {{ line | wordwrap(114, false, "\n//    ") }}
{% endfor %}
{{ text }}

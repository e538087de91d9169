{% for line in function.comments %}
// {{ line | wordwrap(114, false, "\n//    ") }}
{% endfor %}
{% if function.users | length > 1 %}
// {{ "Also serves %s." | format((function.users | list)[1:] | join(", ")) | wordwrap(114, false, "\n//    ") }}
{% endif %}
{{ function.text }}

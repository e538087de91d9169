{% for line in function.comments %}
// {{ line }}
{% endfor %}
{% if function.users | length > 1 %}
// {{ "Also serves %s." | format((function.users | list)[1:] | join(", ")) | wordwrap(114, false, "\n//    ") }}
{% endif %}
{% if function.resident %}
{# Without a least number of resident blocks, the assembler spills to reach one of its own choosing. #}
extern "C" __global__ void __launch_bounds__({{ function.threads }}, {{ function.resident }}) {{ function.name }}(
{% else %}
SCALAR_FUNCTION void {{ function.name }}(
{% endif %}
{{ function.parameters }}) {
{% if "THREADS" in function.body %}
  constexpr int THREADS = {{ function.threads }};
{% endif %}
{{ function.body }}
}

unsigned block = blockIdx.x;
{% for job, blocks, arguments in members %}
{% if loop.last %}
else
{% else %}
{{ "" if loop.first else "else " }}if (is_among(block, {{ blocks }}))
{% endif %}
  {{ invocation(job, "block", arguments) }}
{% endfor %}

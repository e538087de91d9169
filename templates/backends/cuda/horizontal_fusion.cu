unsigned block = blockIdx.x;
{% for job, blocks, arguments in branches %}
{% if loop.last %}
else
{% else %}
{{ "" if loop.first else "else " }}if (is_among(block, {{ blocks }}))
{% endif %}
  {{ invoke(job, "block", arguments) }}
{% endfor %}

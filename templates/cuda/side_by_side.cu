{% import "cuda/macros.cu" as m %}
  unsigned block = blockIdx.x;
{% for job, arguments in members %}
{% if loop.last %}
  else
{% else %}
  {{ "" if loop.first else "else " }}if (is_among(block, {{ m.tiles(job.call.grid, job.call.grid.copies) }}))
{% endif %}
{{ invocation(job, ["block"] + arguments, 4) }}
{% endfor %}

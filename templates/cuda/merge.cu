{% import "cuda/macros.cu" as m %}
  constexpr Index COLUMNS = {{ parts.columns }};
  constexpr int LANES = {{ lanes }}, COLUMN_TILES = {{ column_tiles }};
{% if not parts.grid %}
  const Index parts = {{ parts.each }};
{% elif parts.grid.per_sample %}
  const Index parts = divide_up(Index(samples) * {{ parts.grid.per_sample }}, {{ parts.grid.per_tile }}){{
    " * %d" % parts.each if parts.each > 1 else "" }};
{% else %}
  const Index parts = {{ parts.grid.tiles(0) * parts.each }};
{% endif %}
  const Index row = blockIdx.x / COLUMN_TILES, column = Index(blockIdx.x % COLUMN_TILES) * LANES + threadIdx.x % LANES;
  {{ m.accumulators(reductions) | trim | indent(2) }}
  for (Index part = threadIdx.x / LANES; part < parts && column < COLUMNS; part += THREADS / LANES) {
{% for reduction in reductions %}
    {{ reduction.name }}.merge({{ reduction.term }}[(row * parts + part) * COLUMNS + column]);
{% endfor %}
  }
  {{ m.results(reductions, "LANES, THREADS", "threadIdx.x < LANES && column < COLUMNS", "row * COLUMNS + column")
     | indent(2) }}

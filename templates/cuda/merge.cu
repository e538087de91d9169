{% import "cuda/macros.cu" as m %}
{% set parts = merge.parts %}
  constexpr Index COLUMNS = {{ parts.columns }};
  constexpr int LANES = {{ lanes }}, COLUMN_TILES = {{ (parts.columns / (lanes * width)) | round(0, "ceil") | int }};
  const Index parts = {{ m.tiles(parts.grid, parts.each) if parts.grid else parts.each }};
  const Index row = blockIdx.x / COLUMN_TILES;
  const Index channel = {{ m.times("Index(blockIdx.x % COLUMN_TILES) * LANES + threadIdx.x % LANES", width) }};
  {{ m.accumulators(reductions, width) | trim | indent(2) }}
#pragma unroll 4
  for (Index part = channel < COLUMNS ? threadIdx.x / LANES : parts; part < parts; part += THREADS / LANES) {
    const Index at = (row * parts + part) * COLUMNS + channel;
{% for reduction in reductions %}
{% if width > 1 %}
    add_pack({{ reduction.name }}, load<{{ width }}>(&{{ reduction.term }}[at].total));
{% else %}
    {{ reduction.name }}.merge({{ reduction.term }}[at]);
{% endif %}
{% endfor %}
  }
{% for reduction in reductions %}
  {{ reduction.name }} = merge_threads<LANES, THREADS>({{ reduction.name }});
{% endfor %}
  if (threadIdx.x >= LANES || channel >= COLUMNS) return;
  const Index at = row * COLUMNS + channel;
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
{% set maps = m.finish(epilogue) %}
{% if "pixel" in maps %}
  constexpr Index pixel = 0;
{% endif %}
  {{ maps | trim | indent(2) }}
{% endif %}

{% import "cuda/macros.cu" as m %}
{% set parts = merge.parts %}
  constexpr Index COLUMNS = {{ parts.columns }};
  constexpr int LANES = {{ lanes }}, COLUMN_TILES = {{ (parts.columns / (lanes * width)) | round(0, "ceil") | int }};
  const Index parts = {{ m.tiles(parts.grid, parts.each) if parts.grid else parts.each }};
  const Index row = blockIdx.x / COLUMN_TILES;
  const Index channel = {{ m.times("Index(blockIdx.x % COLUMN_TILES) * LANES + threadIdx.x % LANES", width) }};
  const Index first = channel < COLUMNS ? threadIdx.x / LANES : parts;
{% for reduction in reductions %}
  auto {{ reduction.name }} = merge_parts<THREADS / LANES, {{ at_once }}>(first, parts, [&](Index part) {
{% if width > 1 %}
    return load_sums<{{ width }}>({{ reduction.term }} + (row * parts + part) * COLUMNS + channel);
{% else %}
    return {{ reduction.term }}[(row * parts + part) * COLUMNS + channel];
{% endif %}
  });
{% endfor %}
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

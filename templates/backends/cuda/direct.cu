{% set split = "Workers<%d, /*apart*/ %d>" % (tiling.split, apart) if tiling.split > 1 %}
{{ s.sizes(domain, uses) }}{{ s.layer(layer) }}
{{ s.partition(tiling.work, threads, "CHANNELS", tiling.width, split) }}
const Work work({{ block }});
{% if "channel" in uses or epilogue.uses_at %}
const int channel = work.column;
{% endif %}
{{ m.on_load(source, tiling.width) -}}
{{ m.accumulators(epilogue.reductions, tiling.width) -}}
const auto finish = [&](Index pixel, Vector<{{ tiling.width }}> value) {
  {{ m.element(epilogue) | trim | indent(2) }}
};
convolve_directly<Layer, /*run*/ {{ tiling.run }}, /*taps*/ {{ tiling.taps }}, /*depth*/ {{ tiling.depth }}, /*unrolled*/ {{
  tiling.unrolled }}>(work, {{ samples }}, {{ source.name }}, weights, finish);
{{ m.merges("work", epilogue.reductions) }}

{% import "backends/cuda/epilogue.cu" as m %}
{% import "backends/cuda/shapes.cu" as s %}
{{ s.sizes(domain) }}
{{ s.layer(layer) }}
{{ s.partition(tiling.work, "CHANNELS", tiling.width, "Workers<%d, /*apart*/ %d>" % (tiling.split, apart) if tiling.split > 1) }}
const Work work(blockIdx.x);
const int channel = work.column;
{{ m.on_load(source, tiling.width) -}}
{{ m.accumulators(epilogue.reductions, tiling.width) -}}
const auto finish = [&](Index pixel, Vector<{{ tiling.width }}> value) {
  const Index at = pixel * CHANNELS + channel;
  {{ m.finish(epilogue) | trim | indent(2) }}
};
convolve_directly<Layer, /*run*/ {{ tiling.run }}, /*taps*/ {{ tiling.taps }}, /*inputs*/ {{ tiling.deep }}, /*unrolled*/ {{
  tiling.unrolled }}>(work, {{ s.samples(domain) }}, {{ source.name }}, weights, finish);
{{ m.merges("work", epilogue.reductions) }}

{{ s.layer(layer) }}
{{ s.gemm(tile) }}
{% if tile.padded_halo %}
using Windows = CopiedAsPaddedHalo</*padded to*/ {{ tile.padded_halo.height }}, {{ tile.padded_halo.width }}, /*length*/ {{ tile.padded_halo.length }}>;
{% else %}
using Windows = {{ s.operand(left) }};
{% endif %}
using Gradients = {{ s.operand(right) }};
weight_gradient{{ "_from_halo" if tile.padded_halo }}<Layer, Gemm, Windows, Gradients, /*width*/ {{ width }}, /*span*/ {{ span }}>({{ block }}, {{
  samples }}, image, gradient, {{ result }});

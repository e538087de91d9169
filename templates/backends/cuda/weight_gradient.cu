{% import "backends/cuda/shapes.cu" as s %}
{{ s.layer(layer) }}
{{ s.product(tile) }}
{% if tile.ribbon %}
using Windows = InRibbons</*padded to*/ {{ tile.ribbon.height }}, {{ tile.ribbon.width }}, /*length*/ {{ tile.ribbon.length }}>;
{% else %}
using Windows = {{ s.operand(left) }};
{% endif %}
using Gradients = {{ s.operand(right) }};
correlate{{ "_ribbons" if tile.ribbon }}<Layer, Product, Windows, Gradients, /*width*/ {{ width }}, /*span*/ {{ span }}>(blockIdx.x, {{
  s.samples(domain) }}, image, gradient, {{ result }});

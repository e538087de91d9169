{% import "cuda/macros.cu" as m %}
{% import "cuda/contract_macros.cu" as c %}
  {{ m.sizes(domain) | indent(2) }}
  {{ m.axes(op.window) | indent(2) }}
  {{ m.groups(op, op.image.shape, domain) }}
  {{ c.tile_sizes(tile) | indent(2) }}
  constexpr int WEIGHTS = Rows::KERNEL * Columns::KERNEL * INPUTS;  // of one filter
  constexpr int WEIGHT_TILES = (WEIGHTS + Product::ROWS - 1) / Product::ROWS, SPAN = {{ span }};
  const int first_weight = blockIdx.x / (OUTPUT_TILES * GROUPS) % WEIGHT_TILES * Product::ROWS;
  const Index part = blockIdx.x / (OUTPUT_TILES * GROUPS * WEIGHT_TILES), first_pixel = part * SPAN;

  const auto seen = operand<{{ c.reading(left) }}>(
      image + group * INPUTS, first_weight, WEIGHTS,
      [](unsigned weight) {
        const Tap tap = tap_at<Rows::KERNEL, Columns::KERNEL, INPUTS, 0>(0, weight);
        {{ c.tap_spot() | indent(8) }}
      },
      [=](int start, int k) {
        const Count pixel = first_pixel + start + k;
        {{ c.window_spot() | indent(8) }}
      });
  const auto gradients = operand<{{ c.reading(right) }}>(
      windows + group * OUTPUTS, first_output, OUTPUTS,
      [](int output) { return Spot{output}; },
      [=](int start, int k) { return Spot{(first_pixel + start + k) * CHANNELS}; });
  const auto products = Product::multiply(seen, gradients, smaller(SPAN, pixels - first_pixel));

  {{ c.lanes(width) | indent(2) }}
  if (first_output + column >= OUTPUTS) return;
  real* const own_part = {{ pointer if member else "&%s->total" % pointer }} + part * WEIGHTS * CHANNELS;
#pragma unroll 4
  for (int i = threadIdx.x / LANES; i < Product::ROWS && first_weight + i < WEIGHTS; i += ROWS_AT_ONCE)
    store(own_part + Index(first_weight + i) * CHANNELS + channel, products.read<WIDTH>(i, column));

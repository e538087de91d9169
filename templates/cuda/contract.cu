{% import "cuda/macros.cu" as m %}
{% import "cuda/contract_macros.cu" as c %}
  {{ m.sizes(domain) | indent(2) }}
  {{ m.axes(op.window) | indent(2) }}
  {{ m.groups(op, op.source.shape, domain) }}
  {{ c.tile_sizes(tile) | indent(2) }}
  const Index part = blockIdx.x / (OUTPUT_TILES * GROUPS), first_pixel = part * Product::ROWS;

  const auto tap_of = [](int start, int k) {
    return tap_at<Rows::KERNEL, Columns::KERNEL, /*slice*/ {{ slice }}, Product::DEPTH>(start, k);
  };
  const auto windows = operand<{{ c.reading(left) }}>(
      source + group * INPUTS, first_pixel, pixels,
      [](Count pixel) {
        {{ c.window_spot() | indent(8) }}
      },
      [=](int start, int k) {
        const Tap tap = tap_of(start, k);
        {{ c.tap_spot() | indent(8) }}
      });
  const auto filters = operand<{{ c.reading(right) }}>(
      weights + group * OUTPUTS, first_output, OUTPUTS,
      [](int output) { return Spot{output}; },
{% if slice == op.source.shape.channels // op.groups %}
      [](int start, int k) { return Spot{Index(start + k) * CHANNELS}; });
{% else %}
      [=](int start, int k) {
        const Tap tap = tap_of(start, k);
        return Spot{(Index(tap.row * Columns::KERNEL + tap.column) * INPUTS + tap.input) * CHANNELS};
      });
{% endif %}
  {{ c.multiply(tile, "Rows::KERNEL * Columns::KERNEL * INPUTS") | indent(2) }}

{% filter indent(2, first=true) %}
{% call c.tile_epilogue(epilogue, early) %}
return first_pixel + i < pixels ? first_pixel + i : -1;
{% endcall %}
{% endfilter %}

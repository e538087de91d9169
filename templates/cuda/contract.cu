{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  {{ m.axes(op.window) | indent(2) }}
  {{ m.groups(op, op.source.shape, domain) }}
  {{ m.tile_sizes(tile) | indent(2) }}
  const Index part = blockIdx.x / (OUTPUT_TILES * GROUPS), first_pixel = part * TILE_ROWS;

  const auto window_value = [=](int i, int weight) -> real {
    const Index pixel = first_pixel + i;
    if (pixel >= pixels) return 0;
    {{ m.windowed("source") | indent(4) }}
  };
  const auto filter_value = [=](int j, int weight) -> real {
    if (first_output + j >= OUTPUTS) return 0;
    return weights[Index(weight) * CHANNELS + group * OUTPUTS + first_output + j];
  };
  tile.multiply<IN_DEPTH, ACROSS>(Rows::KERNEL * Columns::KERNEL * INPUTS, window_value, filter_value);

{% filter indent(2, first=true) %}
{% call m.tile_epilogue(epilogue) %}
const Index pixel = first_pixel + i;
if (pixel >= pixels) break;
{% endcall %}
{% endfilter %}

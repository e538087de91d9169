{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  {{ m.axes(op.window) | indent(2) }}
  {{ m.groups(op, op.image.shape, domain) }}
  {{ m.tile_sizes(tile) | indent(2) }}
  constexpr int WEIGHTS = Rows::KERNEL * Columns::KERNEL * INPUTS;  // of one filter
  constexpr int WEIGHT_TILES = {{ row_tiles }}, SPAN = {{ span }};
  const int first_weight = blockIdx.x / (OUTPUT_TILES * GROUPS) % WEIGHT_TILES * TILE_ROWS;
  const Index part = blockIdx.x / (OUTPUT_TILES * GROUPS * WEIGHT_TILES), first_pixel = part * SPAN;

  const auto image_value = [=](int i, int k) -> real {
    const int weight = first_weight + i;
    if (weight >= WEIGHTS) return 0;
    const Index pixel = first_pixel + k;
    {{ m.windowed("image") | indent(4) }}
  };
  const auto window_value = [=](int j, int k) -> real {
    if (first_output + j >= OUTPUTS) return 0;
    return windows[(first_pixel + k) * CHANNELS + group * OUTPUTS + first_output + j];
  };
  tile.multiply<ACROSS, ACROSS>(smaller(SPAN, pixels - first_pixel), image_value, window_value);

  const int j = threadIdx.x % TILE_COLUMNS, channel = group * OUTPUTS + first_output + j;
  if (first_output + j >= OUTPUTS) return;
  for (int i = threadIdx.x / TILE_COLUMNS; i < TILE_ROWS && first_weight + i < WEIGHTS; i += THREADS / TILE_COLUMNS)
    {{ pointer }}[(part * WEIGHTS + first_weight + i) * CHANNELS + channel] = {{
      "tile.products[i][j]" if member else "{tile.products[i][j]}" }};

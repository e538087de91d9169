{% import "cuda/macros.cu" as m %}
  constexpr int CHANNELS = {{ domain.channels }};
  {{ m.axes(op.window) | indent(2) }}
{% if not depthwise %}
  {{ m.groups(op, op.image.shape, domain) }}
{% endif %}
  constexpr Index PAIRS = {{ "" if depthwise else "Index(INPUTS) * " }}CHANNELS;  // of an input and a filter
  constexpr int TAP_ROWS = {{ tap_rows }}, TAP_COLUMNS = {{ taps }};  // in a thread's patch
  constexpr int ACROSS = (Columns::KERNEL + TAP_COLUMNS - 1) / TAP_COLUMNS, PATCHES = Rows::KERNEL / TAP_ROWS * ACROSS;
  constexpr int WIDTH = {{ width }}, LANES = {{ work.lanes }}, PAIR_TILES = {{ work.column_tiles }}, ROWS = {{ work.rows }}, TURNS = {{ work.turns }};
  constexpr int RUN = {{ run }}, RUNS = (Columns::WINDOWS + RUN - 1) / RUN;
  using Cells = Line<Columns, RUN, TAP_COLUMNS>;
  const Index first_pair = Index(blockIdx.x % PAIR_TILES) * (LANES * WIDTH), pair = first_pair + threadIdx.x % LANES * WIDTH;
  const int patch = blockIdx.x / PAIR_TILES % PATCHES, top = patch / ACROSS * TAP_ROWS, left = patch % ACROSS * TAP_COLUMNS;
  const int channel = pair % CHANNELS{{ "" if depthwise else ", input = channel / OUTPUTS * INPUTS + pair / CHANNELS" }};
  const Index part = blockIdx.x / (PAIR_TILES * PATCHES);

  Sums<WIDTH> sums[TAP_ROWS][TAP_COLUMNS] = {};
{% set is_unrolled = tap_rows * taps * run == 1 %}
#pragma unroll {{ 4 if is_unrolled else 1 }}
  for (int turn = 0; turn < TURNS && threadIdx.x < ROWS * LANES && pair < PAIRS; turn++) {
    const Index run = (part * TURNS + turn) * ROWS + threadIdx.x / LANES, sample = run / (Rows::WINDOWS * RUNS);
{% set is_sample = "sample < " ~ ("samples" if domain.batched else 1) %}
{% if not is_unrolled %}
    if ({{ is_sample | replace("<", ">=") }}) break;
{% endif %}
    const int row = run / RUNS % Rows::WINDOWS, column = run % RUNS * RUN;
{% for source in (image, windows) if source.maps %}
    {{ m.on_load(source, width) | trim | indent(4) }}
{% endfor %}
    const Index first_window = (sample * Rows::WINDOWS + row) * Columns::WINDOWS + column;
    Pack<WIDTH> factors[RUN] = {};
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const bool is_inside = {{ is_sample ~ " && " if is_unrolled }}column + i < Columns::WINDOWS;
      {{ m.read_inside("factors[i]", windows, "first_window + i") }}
    }
#pragma unroll
    for (int down = 0; down < TAP_ROWS; down++) {
      const int y = Rows::cell_of(row, top + down);
      const Index first_cell = (sample * Rows::SIZE + y) * Columns::SIZE;
      {{ "Pack<WIDTH>" if depthwise else "real" }} line[Cells::COUNT] = {};
#pragma unroll
      for (int slot = 0, x = Cells::first(column) + left * Columns::DILATION; slot < Cells::COUNT; slot++, x++) {
        const bool is_inside = {{ is_sample ~ " && " if is_unrolled }}y >= 0 && x >= 0 && x < Columns::SIZE;
{% if depthwise %}
        {{ m.read_inside("line[slot]", image, "first_cell + x") }}
{% else %}
        if (is_inside) line[slot] = image[(first_cell + x) * (GROUPS * INPUTS) + input];
{% endif %}
      }
#pragma unroll
      for (int along = 0; along < TAP_COLUMNS; along++)
#pragma unroll
        for (int i = 0; i < RUN; i++)
#pragma unroll
          for (int n = 0; n < WIDTH; n++)
            sums[down][along].each[n].add(line[Cells::slot(i, along)]{{ "[n]" if depthwise else "" }} * factors[i][n]);
    }
  }
#pragma unroll
  for (int down = 0; down < TAP_ROWS; down++)
#pragma unroll
    for (int along = 0; along < TAP_COLUMNS; along++) {
      const Index tap = (part * Rows::KERNEL + top + down) * Columns::KERNEL + left + along;
      if (left + along < Columns::KERNEL)
        merge_lanes<LANES, THREADS, ROWS>(sums[down][along], PAIRS - first_pair, [&](int column, Sum merged) {
          {{ pointer }}[tap * PAIRS + first_pair + column] = merged{{ member }};
        });
    }

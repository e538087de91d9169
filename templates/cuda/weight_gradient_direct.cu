{% import "cuda/macros.cu" as m %}
  {{ m.sizes(domain) | indent(2) }}
  {{ m.axes(op.window) | indent(2) }}
  {{ m.groups(op, op.image.shape, domain) }}
  constexpr int TAPS = Rows::KERNEL * Columns::KERNEL, TAPS_EACH = {{ taps_each }}, TAP_TILES = {{ tap_tiles }};
  constexpr Index PAIRS = Index(INPUTS) * CHANNELS;  // of an input and a filter
  constexpr int LANES = {{ work.lanes }}, PAIR_TILES = {{ work.column_tiles }}, SPAN = {{ work.span }};
  const Index pair = Index(blockIdx.x % PAIR_TILES) * LANES + threadIdx.x % LANES;
  const int first_tap = blockIdx.x / PAIR_TILES % TAP_TILES * TAPS_EACH;
  const int channel = pair % CHANNELS, input = channel / OUTPUTS * INPUTS + pair / CHANNELS;
  const Index part = blockIdx.x / (PAIR_TILES * TAP_TILES), first = part * SPAN, end = smaller(first + SPAN, pixels);

  Sums<TAPS_EACH> sums = {};
  for (Index pixel = first + threadIdx.x / LANES; pixel < end && pair < PAIRS; pixel += THREADS / LANES) {
    {{ m.position("Columns::WINDOWS") | indent(4) }}
    const real factor = windows[pixel * CHANNELS + channel];
#pragma unroll
    for (int n = 0; n < TAPS_EACH; n++) {
      const int tap = first_tap + n;
      const int y = Rows::cell_of(row, tap / Columns::KERNEL), x = Columns::cell_of(column, tap % Columns::KERNEL);
      if (tap < TAPS && y >= 0 && x >= 0)
        sums.each[n].add(factor * image[((sample * Rows::SIZE + y) * Columns::SIZE + x) * (GROUPS * INPUTS) + input]);
    }
  }
  sums = merge_threads<LANES, THREADS>(sums);
  if (threadIdx.x >= LANES || pair >= PAIRS) return;
#pragma unroll
  for (int n = 0; n < TAPS_EACH; n++)
    if (first_tap + n < TAPS) {{ pointer }}[(part * TAPS + first_tap + n) * PAIRS + pair] = sums.each[n]{{ member }};

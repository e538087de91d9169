// ---- Direct convolution, for layers that would waste a GEMM tile ----

// The weights from DEPTH inputs to WIDTH outputs.
template <int DEPTH, int WIDTH>
struct Factors { Vector<WIDTH> of_input[DEPTH]; };

// One tap's weights. A depthwise layer has only one for each channel.
template <class Layer, int DEPTH, int WIDTH, class T>
SCALAR_FUNCTION auto load_factors(const T* weights, Index tap, int input, unsigned channel) {
  if constexpr (Layer::DEPTHWISE) {
    return load<WIDTH>(weights + tap * Layer::CHANNELS + channel);
  } else if constexpr (Layer::TRANSPOSED) {
    const Index output = tap * Layer::OUTPUTS + channel % Layer::OUTPUTS;
    const T* const first = weights + (output * Layer::GROUPS + channel / Layer::OUTPUTS) * Layer::INPUTS + input;
    Factors<DEPTH, WIDTH> factors;
    for (int n = 0; n < WIDTH; n++) {
      const Vector<DEPTH> of_output = load<DEPTH>(first + n * Layer::SOURCE_CHANNELS);
      for (int k = 0; k < DEPTH; k++) factors.of_input[k][n] = of_output[k];
    }
    return factors;
  } else {
    const T* const first = weights + (tap * Layer::INPUTS + input) * Layer::CHANNELS + channel;
    Factors<DEPTH, WIDTH> factors;
    for (int k = 0; k < DEPTH; k++) factors.of_input[k] = load<WIDTH>(first + k * Layer::CHANNELS);
    return factors;
  }
}

template <int DEPTH, int WIDTH>
SCALAR_FUNCTION void add_products(Vector<WIDTH>& sums, Vector<DEPTH> inputs, const Factors<DEPTH, WIDTH>& factors) {
  for (int k = 0; k < DEPTH; k++) add_scaled(sums, inputs[k], factors.of_input[k]);
}

// Channel by channel, for a depthwise layer.
template <int WIDTH>
SCALAR_FUNCTION void add_products(Vector<WIDTH>& sums, Vector<WIDTH> inputs, Vector<WIDTH> factors) {
  for (int n = 0; n < WIDTH; n++) sums[n] += inputs[n] * factors[n];
}

// A worker computes a RUN of pixels along a row, for its vector of channels, and calls finish(pixel, value) for each.
// A step loads the line of cells under the run once, for DEPTH inputs and TAPS taps: one, or a row of the kernel.
template <class Layer, int RUN, int TAPS, int DEPTH, int UNROLLED, class Work, class Source, class T, class Finish>
SCALAR_FUNCTION void convolve_directly(const Work& work, int samples, Source source, const T* weights, Finish finish) {
  using Rows = typename Layer::Rows;
  using Columns = typename Layer::Columns;
  using Split = typename Work::Split;
  constexpr bool HAS_LINE = RUN * TAPS > 1;
  constexpr int WIDTH = Work::WIDTH, SPLIT = Split::COUNT, RUNS = ceil_div(Columns::RESULTS, RUN);
  constexpr int CELLS = HAS_LINE ? Columns::line_length(RUN, TAPS) : 1, CELL_WIDTH = Layer::DEPTHWISE ? WIDTH : DEPTH;
  constexpr int SLICES = Layer::INPUTS / DEPTH, ROW_STEPS = HAS_LINE ? 1 : Columns::TAPS;
  constexpr int STEPS = Rows::TAPS * ROW_STEPS * SLICES;
  const unsigned channel = work.column, rank = Split::rank();
  const int first_input = Layer::DEPTHWISE ? channel : Layer::GROUPS > 1 ? channel / Layer::OUTPUTS * Layer::INPUTS : 0;

  #pragma unroll 1
  for (int iteration = 0; iteration < Work::ITERATIONS; iteration++) {
    const auto [sample, row, run] = position_of<Rows::RESULTS, RUNS>(work.row(work.part, iteration));
    const int column = run * RUN;
    const bool is_busy = work.is_active && sample < samples;
    if (SPLIT == 1 && !is_busy) break;  // the lanes of a split worker must all stay, for the shuffles
    Vector<WIDTH> sums[RUN] = {};
    #pragma unroll UNROLLED
    for (int first = 0; first < STEPS && is_busy; first += SPLIT) {
      const bool is_step = STEPS % SPLIT == 0 || first + rank < STEPS;
      const unsigned step = is_step ? first + rank : STEPS - 1, taps = step / SLICES, input = step % SLICES * DEPTH;
      const int tap_row = Rows::tap_of(row, taps / ROW_STEPS), y = Rows::source_of(row, tap_row);
      const int first_tap = HAS_LINE ? 0 : Columns::tap_of(column, taps % ROW_STEPS);
      if (Layer::TRANSPOSED && (tap_row >= Rows::KERNEL || first_tap >= Columns::KERNEL)) continue;
      const int first_x = HAS_LINE ? Columns::line_start(column) : Columns::source_of(column, first_tap);
      Vector<CELL_WIDTH> line[CELLS];
      #pragma unroll
      for (int slot = 0, x = first_x; slot < CELLS; slot++, x++) {
        const bool is_cell = Columns::RESULTS % RUN ? unsigned(x) < Columns::SOURCES : Columns::has(x);
        line[slot] = read_padded<CELL_WIDTH, Layer::SOURCE_CHANNELS>(
            source, Layer::source_pixel(sample, y, x), first_input + input, is_step && Rows::has(y) && is_cell);
      }
      #pragma unroll
      for (int tap = 0; tap < TAPS; tap++) {
        const auto factors =
            load_factors<Layer, DEPTH, WIDTH>(weights, tap_row * Columns::KERNEL + first_tap + tap, input, channel);
        #pragma unroll
        for (int i = 0; i < RUN; i++)
          if (!HAS_LINE || Columns::reaches(i, tap))
            add_products(sums[i], line[HAS_LINE ? Columns::slot(i, tap) : 0], factors);
      }
    }
    #pragma unroll
    for (int i = 0; i < RUN; i++) {
      const Vector<WIDTH> value = Split::sum(sums[i]);
      if (is_busy && rank == 0 && (Columns::RESULTS % RUN == 0 || column + i < Columns::RESULTS))
        finish(sample * Layer::PIXELS + row * Columns::RESULTS + column + i, value);
    }
  }
}

// The columns of a weight gradient's Work are the pairs of an input and a filter. A thread sums TAP_ROWS x TAP_COLUMNS
// taps for its vector of pairs, over a RUN of windows at a time, and each block stores partial sums.
template <class Layer, class Work, int TAP_ROWS, int TAP_COLUMNS, int RUN>
struct DirectWeightGradient {
  using Rows = typename Layer::Rows;
  using Columns = typename Layer::Columns;
  static constexpr int ROW_TILES = ceil_div(Columns::KERNEL, TAP_COLUMNS), WIDTH = Work::WIDTH;
  const Work work;

  SCALAR_FUNCTION DirectWeightGradient(unsigned block) : work(block, Rows::KERNEL / TAP_ROWS * ROW_TILES) {}
  SCALAR_FUNCTION int channel() const { return Count(work.column) % Layer::CHANNELS; }

  template <class Image, class Windows, class T>
  SCALAR_FUNCTION void sum(int samples, Image image, Windows windows, T* parts) const {
    constexpr int CELLS = Columns::line_length(RUN, TAP_COLUMNS), CELL_WIDTH = Layer::DEPTHWISE ? WIDTH : 1;
    constexpr int UNROLLED = TAP_ROWS * TAP_COLUMNS * RUN == 1 ? 4 : 1;
    const int top = unsigned(work.repeat) / ROW_TILES * TAP_ROWS;
    const int left = unsigned(work.repeat) % ROW_TILES * TAP_COLUMNS;
    const int input = unsigned(channel()) / Layer::OUTPUTS * Layer::INPUTS + Count(work.column) / Layer::CHANNELS;
    Sums<WIDTH> sums[TAP_ROWS][TAP_COLUMNS] = {};
    #pragma unroll UNROLLED
    for (int iteration = 0; iteration < Work::ITERATIONS && work.is_active; iteration++) {
      const auto [sample, row, run] =
          position_of<Rows::WINDOWS, ceil_div(Columns::WINDOWS, RUN)>(work.row(work.part, iteration));
      const bool is_sample = sample < samples;
      if (UNROLLED == 1 && !is_sample) break;  // a branch would keep unrolled loads from overlapping
      const int column = run * RUN;
      Vector<WIDTH> factors[RUN];
      #pragma unroll
      for (int i = 0; i < RUN; i++)
        factors[i] = read_padded<WIDTH, Layer::CHANNELS>(
            windows, sample * Layer::PIXELS + row * Columns::WINDOWS + column + i, channel(),
            is_sample && (Columns::WINDOWS % RUN == 0 || column + i < Columns::WINDOWS));
      #pragma unroll
      for (int down = 0; down < TAP_ROWS; down++) {
        const int y = Rows::source_of(row, top + down);
        Vector<CELL_WIDTH> line[CELLS];
        #pragma unroll
        for (int slot = 0, x = Columns::source_of(column, left); slot < CELLS; slot++, x++)
          line[slot] = read_padded<CELL_WIDTH, Layer::SOURCE_CHANNELS>(
              image, Layer::source_pixel(sample, y, x), Layer::DEPTHWISE ? channel() : input,
              is_sample && Rows::has(y) && unsigned(x) < Columns::SIZE);
        #pragma unroll
        for (int along = 0; along < TAP_COLUMNS; along++)
          #pragma unroll
          for (int i = 0; i < RUN; i++)
            #pragma unroll
            for (int n = 0; n < WIDTH; n++)
              sums[down][along].each[n].add(line[Columns::slot(i, along)][n % CELL_WIDTH] * factors[i][n]);
      }
    }
    #pragma unroll
    for (int down = 0; down < TAP_ROWS; down++)
      #pragma unroll
      for (int along = 0; along < TAP_COLUMNS; along++)
        if (left + along < Columns::KERNEL)
          work.merge(sums[down][along], [&](Index at, Sum merged) { parts[at] = merged.total; },
                     (work.part * Rows::KERNEL + top + down) * Columns::KERNEL + left + along);
  }
};

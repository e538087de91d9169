// ---- Convolutions straight from memory, for layers that would waste a matrix tile ----

// The weights from STEP_INPUTS inputs to WIDTH outputs.
template <int STEP_INPUTS, int WIDTH>
struct Factors { Vector<WIDTH> of_input[STEP_INPUTS]; };

// Those of one tap. A depthwise layer has only one for each channel.
template <class Layer, int STEP_INPUTS, int WIDTH>
SCALAR_FUNCTION auto load_factors(const real* weights, Index tap, int input, unsigned channel) {
  if constexpr (Layer::DEPTHWISE) {
    return load<WIDTH>(weights + tap * Layer::CHANNELS + channel);
  } else if constexpr (Layer::TRANSPOSED) {
    const Index output = tap * Layer::OUTPUTS + channel % Layer::OUTPUTS;
    const real* const first = weights + (output * Layer::GROUPS + channel / Layer::OUTPUTS) * Layer::INPUTS + input;
    Factors<STEP_INPUTS, WIDTH> factors;
    for (int n = 0; n < WIDTH; n++) {
      const Vector<STEP_INPUTS> of_output = load<STEP_INPUTS>(first + n * Layer::SOURCE_CHANNELS);
      for (int k = 0; k < STEP_INPUTS; k++) factors.of_input[k][n] = of_output[k];
    }
    return factors;
  } else {
    const real* const first = weights + (tap * Layer::INPUTS + input) * Layer::CHANNELS + channel;
    Factors<STEP_INPUTS, WIDTH> factors;
    for (int k = 0; k < STEP_INPUTS; k++) factors.of_input[k] = load<WIDTH>(first + k * Layer::CHANNELS);
    return factors;
  }
}

template <int STEP_INPUTS, int WIDTH>
SCALAR_FUNCTION void add_products(Vector<WIDTH>& sums, Vector<STEP_INPUTS> inputs, const Factors<STEP_INPUTS, WIDTH>& factors) {
  for (int k = 0; k < STEP_INPUTS; k++) add_scaled(sums, inputs[k], factors.of_input[k]);
}

// Channel by channel, for a depthwise layer.
template <int WIDTH>
SCALAR_FUNCTION void add_products(Vector<WIDTH>& sums, Vector<WIDTH> inputs, Vector<WIDTH> factors) {
  for (int n = 0; n < WIDTH; n++) sums[n] += inputs[n] * factors[n];
}

// A worker makes a RUN of pixels along a row, for its vector of channels, and calls finish(pixel, value) for each. In a
// step it loads the line of cells under the run once, STEP_INPUTS inputs deep, for TAPS taps: one, or a row of the kernel.
template <class Layer, int RUN, int TAPS, int STEP_INPUTS, int UNROLLED, class Work, class Source, class Finish>
SCALAR_FUNCTION void convolve_directly(const Work& work, int samples, Source source, const real* weights,
                                       Finish finish) {
  using Rows = typename Layer::Rows;
  using Columns = typename Layer::Columns;
  using Split = typename Work::Split;
  constexpr bool LINED = RUN * TAPS > 1;
  constexpr int WIDTH = Work::WIDTH, SPLIT = Split::COUNT, RUNS = divide_up(Columns::RESULTS, RUN);
  constexpr int CELLS = LINED ? Columns::line_length(RUN, TAPS) : 1, CELL_WIDTH = Layer::DEPTHWISE ? WIDTH : STEP_INPUTS;
  constexpr int SLICES = Layer::INPUTS / STEP_INPUTS, ALONG = LINED ? 1 : Columns::TAPS, STEPS = Rows::TAPS * ALONG * SLICES;
  const unsigned channel = work.column, share = Split::share();
  const int first_input = Layer::DEPTHWISE ? channel : Layer::GROUPS > 1 ? channel / Layer::OUTPUTS * Layer::INPUTS : 0;

  #pragma unroll 1
  for (int iteration = 0; iteration < Work::ITERATIONS; iteration++) {
    const auto [sample, row, run] = position_of<Rows::RESULTS, RUNS>(work.row(work.part, iteration));
    const int column = run * RUN;
    const bool is_busy = work.is_active && sample < samples;
    if (SPLIT == 1 && !is_busy) break;  // lanes that share a worker must all stay, to add up their sums
    Vector<WIDTH> sums[RUN] = {};
    #pragma unroll UNROLLED
    for (int first = 0; first < STEPS && is_busy; first += SPLIT) {
      const bool is_step = STEPS % SPLIT == 0 || first + share < STEPS;
      const unsigned step = is_step ? first + share : STEPS - 1, taps = step / SLICES, input = step % SLICES * STEP_INPUTS;
      const int tap_row = Rows::tap_of(row, taps / ALONG), y = Rows::source_of(row, tap_row);
      const int first_tap = LINED ? 0 : Columns::tap_of(column, taps % ALONG);
      if (Layer::TRANSPOSED && (tap_row >= Rows::KERNEL || first_tap >= Columns::KERNEL)) continue;
      const int first_x = LINED ? Columns::line_start(column) : Columns::source_of(column, first_tap);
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
            load_factors<Layer, STEP_INPUTS, WIDTH>(weights, tap_row * Columns::KERNEL + first_tap + tap, input, channel);
        #pragma unroll
        for (int i = 0; i < RUN; i++)
          if (!LINED || Columns::reaches(i, tap))
            add_products(sums[i], line[LINED ? Columns::slot(i, tap) : 0], factors);
      }
    }
    #pragma unroll
    for (int i = 0; i < RUN; i++) {
      const Vector<WIDTH> value = Split::sum(sums[i]);
      if (is_busy && share == 0 && (Columns::RESULTS % RUN == 0 || column + i < Columns::RESULTS))
        finish(sample * Layer::PIXELS + row * Columns::RESULTS + column + i, value);
    }
  }
}

// A weight gradient. The columns of the Work are the pairs of an input and a filter. A thread sums a patch of
// TAP_ROWS x TAP_COLUMNS for its vector of them, over a RUN of windows at a time, and each block leaves a part.
template <class Layer, class Work, int TAP_ROWS, int TAP_COLUMNS, int RUN>
struct DirectWeightGradient {
  using Rows = typename Layer::Rows;
  using Columns = typename Layer::Columns;
  static constexpr int MN_MAJOR = divide_up(Columns::KERNEL, TAP_COLUMNS), WIDTH = Work::WIDTH;
  const Work work;

  SCALAR_FUNCTION DirectWeightGradient(unsigned block) : work(block, Rows::KERNEL / TAP_ROWS * MN_MAJOR) {}
  SCALAR_FUNCTION int channel() const { return Count(work.column) % Layer::CHANNELS; }

  template <class Image, class Windows>
  SCALAR_FUNCTION void sum(int samples, Image image, Windows windows, real* parts) const {
    constexpr int CELLS = Columns::line_length(RUN, TAP_COLUMNS), CELL_WIDTH = Layer::DEPTHWISE ? WIDTH : 1;
    constexpr int UNROLLED = TAP_ROWS * TAP_COLUMNS * RUN == 1 ? 4 : 1;
    const int top = unsigned(work.repeat) / MN_MAJOR * TAP_ROWS, left = unsigned(work.repeat) % MN_MAJOR * TAP_COLUMNS;
    const int input = unsigned(channel()) / Layer::OUTPUTS * Layer::INPUTS + Count(work.column) / Layer::CHANNELS;
    Sums<WIDTH> sums[TAP_ROWS][TAP_COLUMNS] = {};
    #pragma unroll UNROLLED
    for (int iteration = 0; iteration < Work::ITERATIONS && work.is_active; iteration++) {
      const auto [sample, row, run] =
          position_of<Rows::WINDOWS, divide_up(Columns::WINDOWS, RUN)>(work.row(work.part, iteration));
      const bool is_sample = sample < samples;
      if (UNROLLED == 1 && !is_sample) break;  // which would keep unrolled iterations from loading together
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

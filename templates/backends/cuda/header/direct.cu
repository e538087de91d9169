// ---- Convolutions straight from memory, for layers that would waste a matrix tile ----

// The weights from DEEP inputs to WIDTH outputs.
template <int DEEP, int WIDTH>
struct Factors { Pack<WIDTH> of_input[DEEP]; };

// Those of one tap. A depthwise layer has only one for each channel.
template <class Layer, int DEEP, int WIDTH>
SCALAR_FUNCTION auto load_factors(const real* weights, Index tap, int input, unsigned channel) {
  if constexpr (Layer::DEPTHWISE) {
    return load<WIDTH>(weights + tap * Layer::CHANNELS + channel);
  } else if constexpr (Layer::TRANSPOSED) {
    const Index output = tap * Layer::OUTPUTS + channel % Layer::OUTPUTS;
    const real* const first = weights + (output * Layer::GROUPS + channel / Layer::OUTPUTS) * Layer::INPUTS + input;
    Factors<DEEP, WIDTH> factors;
    for (int n = 0; n < WIDTH; n++) {
      const Pack<DEEP> of_output = load<DEEP>(first + n * Layer::SOURCE_CHANNELS);
      for (int k = 0; k < DEEP; k++) factors.of_input[k][n] = of_output[k];
    }
    return factors;
  } else {
    const real* const first = weights + (tap * Layer::INPUTS + input) * Layer::CHANNELS + channel;
    Factors<DEEP, WIDTH> factors;
    for (int k = 0; k < DEEP; k++) factors.of_input[k] = load<WIDTH>(first + k * Layer::CHANNELS);
    return factors;
  }
}

template <int DEEP, int WIDTH>
SCALAR_FUNCTION void add_products(Pack<WIDTH>& sums, Pack<DEEP> inputs, const Factors<DEEP, WIDTH>& factors) {
  for (int k = 0; k < DEEP; k++) add_scaled(sums, inputs[k], factors.of_input[k]);
}

// Channel by channel, for a depthwise layer.
template <int WIDTH>
SCALAR_FUNCTION void add_products(Pack<WIDTH>& sums, Pack<WIDTH> inputs, Pack<WIDTH> factors) {
  for (int n = 0; n < WIDTH; n++) sums[n] += inputs[n] * factors[n];
}

// A seat makes a RUN of pixels along a row, for its pack of channels, and calls finish(pixel, value) for each. In a
// step it loads the line of cells under the run once, DEEP inputs deep, for TAPS taps: one, or a row of the kernel.
template <class Layer, int RUN, int TAPS, int DEEP, int UNROLLED, class Work, class Source, class Finish>
SCALAR_FUNCTION void convolve_directly(const Work& work, int samples, Source source, const real* weights,
                                       Finish finish) {
  using Rows = typename Layer::Rows;
  using Columns = typename Layer::Columns;
  using Sharers = typename Work::Sharers;
  constexpr bool LINED = RUN * TAPS > 1;
  constexpr int WIDTH = Work::WIDTH, SPLIT = Sharers::COUNT, RUNS = divide_up(Columns::RESULTS, RUN);
  constexpr int CELLS = LINED ? Columns::line_length(RUN, TAPS) : 1, CELL_WIDTH = Layer::DEPTHWISE ? WIDTH : DEEP;
  constexpr int SLICES = Layer::INPUTS / DEEP, ALONG = LINED ? 1 : Columns::TAPS, STEPS = Rows::TAPS * ALONG * SLICES;
  const unsigned channel = work.column, share = Sharers::share();
  const int first_input = Layer::DEPTHWISE ? channel : Layer::GROUPS > 1 ? channel / Layer::OUTPUTS * Layer::INPUTS : 0;

  #pragma unroll 1
  for (int turn = 0; turn < Work::TURNS; turn++) {
    const auto [sample, row, run] = position_of<Rows::RESULTS, RUNS>(work.row(work.part, turn));
    const int column = run * RUN;
    const bool is_busy = work.is_seated && sample < samples;
    if (SPLIT == 1 && !is_busy) break;  // lanes that share a seat must all stay, to add up their sums
    Pack<WIDTH> sums[RUN] = {};
    #pragma unroll UNROLLED
    for (int first = 0; first < STEPS && is_busy; first += SPLIT) {
      const bool is_step = STEPS % SPLIT == 0 || first + share < STEPS;
      const unsigned step = is_step ? first + share : STEPS - 1, taps = step / SLICES, input = step % SLICES * DEEP;
      const int tap_row = Rows::tap_of(row, taps / ALONG), y = Rows::source_of(row, tap_row);
      const int first_tap = LINED ? 0 : Columns::tap_of(column, taps % ALONG);
      if (Layer::TRANSPOSED && (tap_row >= Rows::KERNEL || first_tap >= Columns::KERNEL)) continue;
      const int first_x = LINED ? Columns::line_start(column) : Columns::source_of(column, first_tap);
      Pack<CELL_WIDTH> line[CELLS];
      #pragma unroll
      for (int slot = 0, x = first_x; slot < CELLS; slot++, x++) {
        const bool is_cell = Columns::RESULTS % RUN ? unsigned(x) < Columns::SOURCES : Columns::has(x);
        line[slot] = read_padded<CELL_WIDTH, Layer::SOURCE_CHANNELS>(
            source, Layer::source_pixel(sample, y, x), first_input + input, is_step && Rows::has(y) && is_cell);
      }
      #pragma unroll
      for (int tap = 0; tap < TAPS; tap++) {
        const auto factors =
            load_factors<Layer, DEEP, WIDTH>(weights, tap_row * Columns::KERNEL + first_tap + tap, input, channel);
        #pragma unroll
        for (int i = 0; i < RUN; i++)
          if (!LINED || Columns::reaches(i, tap))
            add_products(sums[i], line[LINED ? Columns::slot(i, tap) : 0], factors);
      }
    }
    #pragma unroll
    for (int i = 0; i < RUN; i++) {
      const Pack<WIDTH> value = Sharers::sum(sums[i]);
      if (is_busy && share == 0 && (Columns::RESULTS % RUN == 0 || column + i < Columns::RESULTS))
        finish(sample * Layer::PIXELS + row * Columns::RESULTS + column + i, value);
    }
  }
}

// A weight gradient. The columns of the Work are the pairs of an input and a filter. A thread sums a patch of
// TAP_ROWS x TAP_COLUMNS for its pack of them, over a RUN of windows at a time, and each block leaves a part.
template <class Layer, class Work, int TAP_ROWS, int TAP_COLUMNS, int RUN>
struct Patches {
  using Rows = typename Layer::Rows;
  using Columns = typename Layer::Columns;
  static constexpr int ACROSS = divide_up(Columns::KERNEL, TAP_COLUMNS), WIDTH = Work::WIDTH;
  const Work work;

  SCALAR_FUNCTION Patches(unsigned block) : work(block, Rows::KERNEL / TAP_ROWS * ACROSS) {}
  SCALAR_FUNCTION int channel() const { return Count(work.column) % Layer::CHANNELS; }

  template <class Image, class Windows>
  SCALAR_FUNCTION void sum(int samples, Image image, Windows windows, real* parts) const {
    constexpr int CELLS = Columns::line_length(RUN, TAP_COLUMNS), CELL_WIDTH = Layer::DEPTHWISE ? WIDTH : 1;
    constexpr int UNROLLED = TAP_ROWS * TAP_COLUMNS * RUN == 1 ? 4 : 1;
    const int top = unsigned(work.repeat) / ACROSS * TAP_ROWS, left = unsigned(work.repeat) % ACROSS * TAP_COLUMNS;
    const int input = unsigned(channel()) / Layer::OUTPUTS * Layer::INPUTS + Count(work.column) / Layer::CHANNELS;
    Sums<WIDTH> sums[TAP_ROWS][TAP_COLUMNS] = {};
    #pragma unroll UNROLLED
    for (int turn = 0; turn < Work::TURNS && work.is_seated; turn++) {
      const auto [sample, row, run] =
          position_of<Rows::WINDOWS, divide_up(Columns::WINDOWS, RUN)>(work.row(work.part, turn));
      const bool is_sample = sample < samples;
      if (UNROLLED == 1 && !is_sample) break;  // which would keep unrolled turns from loading together
      const int column = run * RUN;
      Pack<WIDTH> factors[RUN];
      #pragma unroll
      for (int i = 0; i < RUN; i++)
        factors[i] = read_padded<WIDTH, Layer::CHANNELS>(
            windows, sample * Layer::PIXELS + row * Columns::WINDOWS + column + i, channel(),
            is_sample && (Columns::WINDOWS % RUN == 0 || column + i < Columns::WINDOWS));
      #pragma unroll
      for (int down = 0; down < TAP_ROWS; down++) {
        const int y = Rows::source_of(row, top + down);
        Pack<CELL_WIDTH> line[CELLS];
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

// ---- Convolutions as matrix products ----

// A convolution's depth runs through its inputs a slice at a time, and for each slice through all the taps, so that
// neighbouring taps find the image in the cache. The slice is a tile's DEPTH if that divides the INPUTS, or else all.
struct Tap { int row, column, input; };

// A stride phase may have one tap fewer than the MOST.
template <int MOST>
SCALAR_FUNCTION unsigned by_taps(unsigned amount, int taps) {
  return taps == MOST ? amount / MOST : amount / max_of(MOST - 1, 1);
}

template <int ROWS, int COLUMNS, int INPUTS, int DEPTH>
SCALAR_FUNCTION Tap tap_at(unsigned start, unsigned k, int rows = ROWS, int columns = COLUMNS) {
  constexpr bool SLICED = INPUTS % DEPTH == 0;
  const unsigned turn = SLICED ? start / DEPTH : (start + k) / INPUTS;
  const unsigned sweep = by_taps<COLUMNS>(turn, columns), slice = SLICED ? by_taps<ROWS>(sweep, rows) : 0;
  const unsigned input = SLICED ? slice * DEPTH + k : start + k - turn * INPUTS;
  return {int(sweep - slice * rows), int(turn - sweep * columns), int(input)};
}

template <class Layer>
SCALAR_FUNCTION Location source_location(Index sample, int y, int x, int input = 0) {
  return {Layer::source_pixel(sample, y, x) * Layer::SOURCE_CHANNELS + input, y, x};
}

// Where a window's first tap lies, and how far another tap lies from there.
template <class Layer>
SCALAR_FUNCTION Location window_location(Count pixel) {
  const auto [sample, row, column] = position_of<Layer::Rows::WINDOWS, Layer::Columns::WINDOWS>(pixel);
  return source_location<Layer>(sample, Layer::Rows::source_of(row, 0), Layer::Columns::source_of(column, 0));
}

template <class Layer>
SCALAR_FUNCTION Location tap_location(Tap tap) {
  return source_location<Layer>(0, tap.row * Layer::Rows::DILATION, tap.column * Layer::Columns::DILATION, tap.input);
}

// A block's columns of a product are outputs of one group. Each thread takes one vector of them from the finished tile.
template <class Layer, class Gemm, int width>
struct OutputTile {
  static constexpr int WIDTH = width, LANES = Gemm::COLUMNS / WIDTH, ROWS_AT_ONCE = Gemm::THREADS / LANES;
  static constexpr int OUTPUT_TILES = divide_up(Layer::OUTPUTS, Gemm::COLUMNS);
  const int first_output, group;
  const unsigned part;  // which rows

  SCALAR_FUNCTION OutputTile(unsigned block)
      : first_output(block % OUTPUT_TILES * Gemm::COLUMNS), group(block / OUTPUT_TILES % Layer::GROUPS),
        part(block / (OUTPUT_TILES * Layer::GROUPS)) {}

  static SCALAR_FUNCTION int column() { return threadIdx.x % LANES * WIDTH; }
  SCALAR_FUNCTION int first_channel() const { return group * Layer::OUTPUTS + first_output; }
  SCALAR_FUNCTION bool has_channel() const {
    return Layer::OUTPUTS % Gemm::COLUMNS == 0 || first_output + column() < Layer::OUTPUTS;
  }
  SCALAR_FUNCTION int channel() const { return has_channel() ? first_channel() + column() : 0; }

  // Stores the first `rows` of a finished tile in a matrix of all the channels, row i as row_of(i).
  template <class Results, class RowOf>
  SCALAR_FUNCTION void store_rows(real* matrix, const Results& sums, int rows, RowOf row_of) const {
    if (!has_channel()) return;
    #pragma unroll 4
    for (int i = threadIdx.x / LANES; i < Gemm::ROWS && i < rows; i += ROWS_AT_ONCE)
      store(matrix + Index(row_of(i)) * Layer::CHANNELS + channel(), sums.template read<WIDTH>(i, column()));
  }
};

// A finished tile of pixels by channels. `pixel_of` gives the pixel of a row, or -1.
template <class Layer, class Gemm, int WIDTH, class Results, class PixelOf>
struct ResultTile : OutputTile<Layer, Gemm, WIDTH> {
  using Own = OutputTile<Layer, Gemm, WIDTH>;
  const Results sums;
  const PixelOf pixel_of;

  // Calls finish(pixel, value) for each of this thread's rows.
  template <class Finish>
  SCALAR_FUNCTION void each_pixel(Finish finish) const {
    if (!Own::has_channel()) return;
    #pragma unroll 2
    for (int i = threadIdx.x / Own::LANES; i < Gemm::ROWS; i += Own::ROWS_AT_ONCE)
      if (const Index pixel = pixel_of(i); pixel >= 0) finish(pixel, sums.template read<WIDTH>(i, Own::column()));
  }

  // Likewise finish(pixel, value, loaded), with the vectors of some tensors there, which it loads AHEAD rows at a time.
  template <int AHEAD, int COUNT, class Finish>
  SCALAR_FUNCTION void each_pixel(const real* const (&tensors)[COUNT], Finish finish) const {
    if (!Own::has_channel()) return;
    #pragma unroll 1
    for (int top = threadIdx.x / Own::LANES; top < Gemm::ROWS; top += AHEAD * Own::ROWS_AT_ONCE) {
      Vector<WIDTH> loaded[AHEAD][COUNT];
      #pragma unroll
      for (int turn = 0; turn < AHEAD; turn++) {
        const Index pixel = pixel_of(top + turn * Own::ROWS_AT_ONCE);
        #pragma unroll
        for (int n = 0; n < COUNT; n++)
          if (pixel >= 0) loaded[turn][n] = read<WIDTH, Layer::CHANNELS>(tensors[n], pixel, Own::channel());
      }
      #pragma unroll
      for (int turn = 0, i = top; turn < AHEAD; turn++, i += Own::ROWS_AT_ONCE)
        if (const Index pixel = pixel_of(i); pixel >= 0)
          finish(pixel, sums.template read<WIDTH>(i, Own::column()), loaded[turn]);
    }
  }

  // Merges what the threads have gathered, and calls emit(at, merged) for each channel of this tile's part.
  template <class Accumulator, class Emit>
  SCALAR_FUNCTION void merge(const Accumulator& own, Emit emit) const {
    const Index first = Index(Own::part) * Layer::CHANNELS + Own::first_channel();
    merge_lanes<Own::LANES, Gemm::THREADS>(own, first, Layer::OUTPUTS - Own::first_output, emit);
  }
};

// A block's tile of (pixels by taps and inputs) times (taps and inputs by filters). The left side is never built.
template <class Layer, class Gemm, class Windows, class Filters, int WIDTH, class Factor>
SCALAR_FUNCTION auto convolve(unsigned block, int samples, const Factor* source, const Factor* weights) {
  constexpr int KERNEL_COLUMNS = Layer::Columns::KERNEL, INPUTS = Layer::INPUTS;
  const OutputTile<Layer, Gemm, WIDTH> share(block);
  const Index first_pixel = Index(share.part) * Gemm::ROWS, pixels = samples * Layer::PIXELS;
  const auto tap_of = [](int start, int k) {
    return tap_at<Layer::Rows::KERNEL, KERNEL_COLUMNS, INPUTS, Gemm::DEPTH>(start, k);
  };
  const auto windows = Windows::template of<Layer, K_MAJOR>(
      source + share.group * INPUTS, first_pixel, pixels,
      [](Count pixel) { return window_location<Layer>(pixel); },
      [=](int start, int k) { return tap_location<Layer>(tap_of(start, k)); });
  const auto filters = Filters::template of<Layer, MN_MAJOR>(
      weights + share.group * Layer::OUTPUTS, share.first_output, Layer::OUTPUTS,
      [](int output) { return Location{output}; },
      [=](int start, int k) {
        constexpr bool IN_ORDER = INPUTS % Gemm::DEPTH || INPUTS == Gemm::DEPTH;
        const Tap tap = tap_of(start, k);
        const Index row = IN_ORDER ? start + k : Index(tap.row * KERNEL_COLUMNS + tap.column) * INPUTS + tap.input;
        return Location{row * Layer::CHANNELS};
      });
  const auto sums = Gemm::multiply(windows, filters, Layer::TAPS * INPUTS);
  const auto pixel_of = [=](int i) -> Index { return first_pixel + i < pixels ? first_pixel + i : -1; };
  return ResultTile<Layer, Gemm, WIDTH, decltype(sums), decltype(pixel_of)>{share, sums, pixel_of};
}

// The results of a transposed convolution that lie a stride apart use the same taps. For result i of such a phase,
// the first of them is `first_tap`, and reads the source at origin + i.
struct Phase { int origin, taps, first_tap; };

// Those of one axis. Each next tap lies SOURCE_STEP on in the source, and KERNEL_STEP back in the kernel.
template <int count, int results, int most_taps, int kernel_step = 1, int source_step = 1>
struct Phases {
  static constexpr int COUNT = count, RESULTS = results, MOST_TAPS = most_taps;
  static constexpr int KERNEL_STEP = kernel_step, SOURCE_STEP = source_step;
  Phase each[COUNT];
};

// Like `convolve`. A block takes cells of one stride phase, so that no tap multiplies the zeros between strides.
template <class Layer, class Gemm, class Windows, class Filters, int WIDTH, class Factor, class Down, class Along>
SCALAR_FUNCTION auto convolve_transposed(unsigned block, int samples, const Factor* source, const Factor* weights,
                                         const Down& row_phases, const Along& column_phases) {
  using Rows = typename Layer::Rows;
  using Columns = typename Layer::Columns;
  const OutputTile<Layer, Gemm, WIDTH> share(block);
  const Count first_cell = Count(share.part / (Down::COUNT * Along::COUNT)) * Gemm::ROWS;
  const Count cells = Count(samples) * Down::RESULTS * Along::RESULTS;
  const int first_row = share.part / Along::COUNT % Down::COUNT, first_column = share.part % Along::COUNT;
  const Phase down = row_phases.each[first_row], along = column_phases.each[first_column];
  const auto tap_of = [=](int start, int k) {
    return tap_at<Down::MOST_TAPS, Along::MOST_TAPS, Layer::INPUTS, Gemm::DEPTH>(start, k, down.taps, along.taps);
  };
  const auto windows = Windows::template of<Layer, K_MAJOR>(
      source + share.group * Layer::INPUTS, first_cell, cells,
      [=](Count cell) {
        const auto [sample, row, column] = position_of<Down::RESULTS, Along::RESULTS>(cell);
        return source_location<Layer>(sample, down.origin + row, along.origin + column);
      },
      [=](int start, int k) {
        const Tap tap = tap_of(start, k);
        return source_location<Layer>(0, tap.row * Down::SOURCE_STEP, tap.column * Along::SOURCE_STEP, tap.input);
      });
  const auto filters = Filters::template of<Layer, K_MAJOR>(
      weights + share.group * Layer::INPUTS, share.first_output, Layer::OUTPUTS,
      [](Index output) { return Location{output * Layer::SOURCE_CHANNELS}; },
      [=](int start, int k) {
        const Tap tap = tap_of(start, k);
        const int y = down.first_tap - tap.row * Down::KERNEL_STEP;
        const int x = along.first_tap - tap.column * Along::KERNEL_STEP;
        return Location{Index(y * Columns::KERNEL + x) * Layer::OUTPUTS * Layer::SOURCE_CHANNELS + tap.input};
      });
  const auto sums = Gemm::multiply(windows, filters, down.taps * along.taps * Layer::INPUTS);
  const auto pixel_of = [=](int i) -> Index {
    const Count cell = first_cell + i;
    if (cell >= cells) return -1;
    if (Rows::STRIDE == 1 && Columns::STRIDE == 1) return cell;
    const auto [sample, row, column] = position_of<Down::RESULTS, Along::RESULTS>(cell);
    const int y = first_row + row * Rows::STRIDE, x = first_column + column * Columns::STRIDE;
    return y < Rows::SIZE && x < Columns::SIZE ? (sample * Rows::SIZE + y) * Columns::SIZE + x : -1;
  };
  return ResultTile<Layer, Gemm, WIDTH, decltype(sums), decltype(pixel_of)>{share, sums, pixel_of};
}

// A block's tile of (taps and inputs by pixels) times (pixels by filters), for one part of the batch: SPAN pixels.
template <class Layer, class Gemm, class Windows, class Gradients, int WIDTH, int SPAN, class Factor>
SCALAR_FUNCTION void weight_gradient(unsigned block, int samples, const Factor* image, const Factor* gradient, real* parts) {
  constexpr int WEIGHTS = Layer::TAPS * Layer::INPUTS, WEIGHT_TILES = divide_up(WEIGHTS, Gemm::ROWS);  // of a filter
  const OutputTile<Layer, Gemm, WIDTH> share(block);
  const int first_weight = share.part % WEIGHT_TILES * Gemm::ROWS;
  const Index part = share.part / WEIGHT_TILES, first_pixel = part * SPAN;
  const auto windows = Windows::template of<Layer, MN_MAJOR>(
      image + share.group * Layer::INPUTS, first_weight, WEIGHTS,
      [](unsigned weight) {
        const int tap = weight / Layer::INPUTS, input = weight % Layer::INPUTS;
        return tap_location<Layer>({tap / Layer::Columns::KERNEL, tap % Layer::Columns::KERNEL, input});
      },
      [=](int start, int k) { return window_location<Layer>(first_pixel + start + k); });
  const auto gradients = Gradients::template of<Layer, MN_MAJOR>(
      gradient + share.group * Layer::OUTPUTS, share.first_output, Layer::OUTPUTS,
      [](int output) { return Location{output}; },
      [=](int start, int k) { return Location{(first_pixel + start + k) * Layer::CHANNELS}; });
  const auto sums = Gemm::multiply(windows, gradients, min_of(SPAN, samples * Layer::PIXELS - first_pixel));
  share.store_rows(parts + part * WEIGHTS * Layer::CHANNELS, sums, WEIGHTS - first_weight,
                   [=](int i) { return first_weight + i; });
}

// Likewise for all the taps of 16 inputs, and SPAN pixels of their PaddedHalo.
template <class Layer, class Gemm, class Windows, class Gradients, int WIDTH, int SPAN, class Factor>
SCALAR_FUNCTION void weight_gradient_from_halo(unsigned block, int samples, const Factor* image, const Factor* gradient,
                                       real* parts) {
  constexpr int INPUTS = Layer::INPUTS;
  const OutputTile<Layer, Gemm, WIDTH> share(block);
  const int first_input = share.part % (INPUTS / 16) * 16;
  const Index part = share.part / (INPUTS / 16), first_pixel = part * SPAN;
  const PaddedHalo<Layer, Factor, Windows::HEIGHT, Windows::WIDTH, Windows::LENGTH> padded_halo = {
      image + share.group * INPUTS + first_input, first_pixel, samples};
  const auto gradients = Gradients::template of<Layer, MN_MAJOR>(
      gradient + share.group * Layer::OUTPUTS, share.first_output, Layer::OUTPUTS,
      [](int output) { return Location{output}; },
      [=](int start, int k) {
        const auto [sample, y, x] = position_of<Windows::HEIGHT, Windows::WIDTH>(first_pixel + start + k);
        return Location{(sample * Layer::PIXELS + Index(y) * Layer::Columns::WINDOWS + x) * Layer::CHANNELS, y, x};
      });
  const Index pixels = Index(samples) * Windows::HEIGHT * Windows::WIDTH;
  const auto sums = Gemm::multiply(padded_halo, gradients, min_of(SPAN, pixels - first_pixel));
  share.store_rows(parts + part * Layer::TAPS * INPUTS * Layer::CHANNELS, sums, Gemm::ROWS,
                   [=](int i) { return i / 16 * INPUTS + first_input + i % 16; });
}

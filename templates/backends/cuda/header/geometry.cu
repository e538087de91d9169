// ---- The shapes of layers ----

// One axis of a sliding window.
template <int size, int windows, int kernel, int stride = 1, int before = 0, int dilation = 1>
struct Axis {
  static constexpr int SIZE = size, WINDOWS = windows, KERNEL = kernel;
  static constexpr int STRIDE = stride, BEFORE = before, DILATION = dilation;
};

// An axis as a window sees it: each of its taps reads a cell of the image.
template <class Axis>
struct Forwards : Axis {
  using Axis::KERNEL, Axis::STRIDE, Axis::BEFORE, Axis::DILATION;
  static constexpr int SOURCES = Axis::SIZE, RESULTS = Axis::WINDOWS, TAPS = KERNEL;
  static constexpr bool PADDED = BEFORE > 0 || (RESULTS - 1) * STRIDE + (KERNEL - 1) * DILATION - BEFORE >= SOURCES;

  // A result's nth tap, and the place that this reads, if the source `has` it.
  static SCALAR_FUNCTION int tap_of(int, int n) { return n; }
  static SCALAR_FUNCTION int source_of(int result, int tap) { return result * STRIDE + tap * DILATION - BEFORE; }
  static SCALAR_FUNCTION bool has(int source) { return !PADDED || unsigned(source) < SOURCES; }

  // The line of neighbouring places that some taps of a run of results read, and where in it result i has a tap.
  static SCALAR_FUNCTION constexpr int line_length(int run, int taps) {
    return (run - 1) * STRIDE + (taps - 1) * DILATION + 1;
  }
  static SCALAR_FUNCTION int line_start(int result) { return source_of(result, 0); }
  static SCALAR_FUNCTION bool reaches(int, int) { return true; }
  static SCALAR_FUNCTION int slot(int i, int tap) { return i * STRIDE + tap * DILATION; }
};

// The same as a cell sees it: it gets a share from each window that read it. A run starts at a multiple of the stride.
template <class Axis>
struct Backwards : Axis {
  using Axis::KERNEL, Axis::STRIDE, Axis::BEFORE, Axis::DILATION;
  static constexpr int TAP_STEP = DILATION == 1 ? STRIDE : 1;  // between the taps that can reach one cell
  static constexpr int SOURCES = Axis::WINDOWS, RESULTS = Axis::SIZE, TAPS = divide_up(KERNEL, TAP_STEP);

  // The last of a result's taps may lie past the kernel.
  static SCALAR_FUNCTION int tap_of(int result, int n) { return unsigned(result + BEFORE) % TAP_STEP + n * TAP_STEP; }
  static SCALAR_FUNCTION int source_of(int result, int tap) {
    const int start = result + BEFORE - tap * DILATION;
    return start % STRIDE == 0 ? start / STRIDE : -1;
  }
  static SCALAR_FUNCTION bool has(int source) { return unsigned(source) < SOURCES; }

  static constexpr int LEAST = BEFORE - (KERNEL - 1) * DILATION;
  static constexpr int LOWEST = (LEAST < 0 ? LEAST - STRIDE + 1 : LEAST) / STRIDE, SHIFT = BEFORE - LOWEST * STRIDE;
  static SCALAR_FUNCTION constexpr int line_length(int run, int) { return (run - 1 + SHIFT) / STRIDE + 1; }
  static SCALAR_FUNCTION int line_start(int result) { return result / STRIDE + LOWEST; }
  static SCALAR_FUNCTION bool reaches(int i, int tap) { return (i + SHIFT - tap * DILATION) % STRIDE == 0; }
  static SCALAR_FUNCTION int slot(int i, int tap) { return (i + SHIFT - tap * DILATION) / STRIDE; }
};

// A pixel that is counted through the whole batch, in images of this size.
struct Position { Index sample; int row, column; };

template <int HEIGHT, int WIDTH>
SCALAR_FUNCTION Position position_of(Count pixel) {
  return {Index(pixel / WIDTH / HEIGHT), int(pixel / WIDTH % HEIGHT), int(pixel % WIDTH)};
}

// From a source to a result, each group from INPUTS to OUTPUTS of their channels.
template <class rows, class columns, int source_channels, int channels, int groups, bool transposed>
struct ConvShape {
  using Rows = rows;
  using Columns = columns;
  static constexpr int SOURCE_CHANNELS = source_channels, CHANNELS = channels, TAPS = Rows::KERNEL * Columns::KERNEL;
  static constexpr int GROUPS = groups, INPUTS = SOURCE_CHANNELS / GROUPS, OUTPUTS = CHANNELS / GROUPS;
  static constexpr Index PIXELS = Index(Rows::RESULTS) * Columns::RESULTS;
  static constexpr bool TRANSPOSED = transposed, DEPTHWISE = INPUTS == 1 && OUTPUTS == 1;

  static SCALAR_FUNCTION Index source_pixel(Index sample, int y, int x) {
    return (sample * Rows::SOURCES + y) * Columns::SOURCES + x;
  }
};

template <class Rows, class Columns, int CHANNELS, int FILTERS, int GROUPS = 1>
using Convolution = ConvShape<Forwards<Rows>, Forwards<Columns>, CHANNELS, FILTERS, GROUPS, false>;

// The same weights the other major: from the filters to the channels, as for a convolution's data gradient.
template <class Rows, class Columns, int CHANNELS, int FILTERS, int GROUPS = 1>
using TransposedConvolution = ConvShape<Backwards<Rows>, Backwards<Columns>, FILTERS, CHANNELS, GROUPS, true>;

using Point = Axis<1, 1, 1>;

template <int INPUTS, int OUTPUTS>
using Dense = Convolution<Point, Point, INPUTS, OUTPUTS>;

template <int INPUTS, int OUTPUTS>
using TransposedDense = TransposedConvolution<Point, Point, INPUTS, OUTPUTS>;

// ---- The shapes of layers ----

// One axis of a sliding window.
template <int size, int windows, int kernel, int stride = 1, int before = 0, int dilation = 1>
struct Axis {
  static constexpr int SIZE = size, WINDOWS = windows, KERNEL = kernel;
  static constexpr int STRIDE = stride, BEFORE = before, DILATION = dilation;
};

using Point = Axis<1, 1, 1>;

// An axis in the forward pass: each tap of a window reads one cell of the image.
template <class Axis>
struct Forwards : Axis {
  using Outer = Forwards<Point>;
  using Inner = Forwards;
  using Axis::KERNEL, Axis::STRIDE, Axis::BEFORE, Axis::DILATION;
  static constexpr int SOURCES = Axis::SIZE, RESULTS = Axis::WINDOWS, TAPS = KERNEL;
  static constexpr bool PADDED = BEFORE > 0 || (RESULTS - 1) * STRIDE + (KERNEL - 1) * DILATION - BEFORE >= SOURCES;

  // A result's nth tap, the cell that a tap reads, and whether that lies in the source and not in its padding.
  static SCALAR_FUNCTION int tap_of(int, int n) { return n; }
  static SCALAR_FUNCTION int source_of(int result, int tap) { return result * STRIDE + tap * DILATION - BEFORE; }
  static SCALAR_FUNCTION bool has(int source) { return !PADDED || unsigned(source) < SOURCES; }

  // A run of neighbouring results reads a line of neighbouring cells. `slot` is where in it result i finds a tap.
  static SCALAR_FUNCTION constexpr int line_length(int run, int taps) {
    return (run - 1) * STRIDE + (taps - 1) * DILATION + 1;
  }
  static SCALAR_FUNCTION int line_start(int result) { return source_of(result, 0); }
  static SCALAR_FUNCTION bool reaches(int, int) { return true; }
  static SCALAR_FUNCTION int slot(int i, int tap) { return i * STRIDE + tap * DILATION; }
};

// The transpose: each cell sums over the windows that read it. A run starts at a multiple of the stride.
template <class Axis>
struct Backwards : Axis {
  using Outer = Backwards<Point>;
  using Inner = Backwards;
  using Axis::KERNEL, Axis::STRIDE, Axis::BEFORE, Axis::DILATION;
  static constexpr int TAP_STEP = DILATION == 1 ? STRIDE : 1;  // between the taps that can reach one cell
  static constexpr int SOURCES = Axis::WINDOWS, RESULTS = Axis::SIZE, TAPS = ceil_div(KERNEL, TAP_STEP);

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

// Kernels see rows of pixels. Several outer axes act as one axis of rows, with cells and taps in row-major order.
template <class Outer, class Inner>
struct Axes;

template <class outer, class inner>
struct Flattened {
  using Outer = outer;
  using Inner = inner;
  static constexpr int SIZE = Outer::SIZE * Inner::SIZE, WINDOWS = Outer::WINDOWS * Inner::WINDOWS;
  static constexpr int SOURCES = Outer::SOURCES * Inner::SOURCES, RESULTS = Outer::RESULTS * Inner::RESULTS;
  static constexpr int KERNEL = Outer::KERNEL * Inner::KERNEL, TAPS = Outer::TAPS * Inner::TAPS;

  static SCALAR_FUNCTION int tap_of(unsigned result, unsigned n) {
    const int z = Outer::tap_of(result / Inner::RESULTS, n / Inner::TAPS);
    const int y = Inner::tap_of(result % Inner::RESULTS, n % Inner::TAPS);
    return y < Inner::KERNEL ? z * Inner::KERNEL + y : KERNEL;
  }
  static SCALAR_FUNCTION int source_of(unsigned result, unsigned tap) {
    const int z = Outer::source_of(result / Inner::RESULTS, tap / Inner::KERNEL);
    const int y = Inner::source_of(result % Inner::RESULTS, tap % Inner::KERNEL);
    return Outer::has(z) && Inner::has(y) ? z * Inner::SOURCES + y : -1;
  }
  static SCALAR_FUNCTION bool has(int source) { return source >= 0; }
};

template <class Outer, class Inner>
struct Forwards<Axes<Outer, Inner>> : Flattened<Forwards<Outer>, Forwards<Inner>> {};

template <class Outer, class Inner>
struct Backwards<Axes<Outer, Inner>> : Flattened<Backwards<Outer>, Backwards<Inner>> {};

// Where a pixel lies, from its number in a batch of images of HEIGHT rows of WIDTH.
struct Position { Index sample; int row, column; };

template <int HEIGHT, int WIDTH>
SCALAR_FUNCTION Position position_of(Count pixel) {
  return {Index(pixel / WIDTH / HEIGHT), int(pixel / WIDTH % HEIGHT), int(pixel % WIDTH)};
}

// A convolution's sizes. Each group goes from INPUTS of the source's channels to OUTPUTS of the result's.
template <class rows, class columns, int source_channels, int channels, int groups, bool transposed>
struct ConvShape {
  using Rows = rows;
  using Columns = columns;
  using Z = typename Rows::Outer;  // the axes one by one
  using Y = typename Rows::Inner;
  using X = Columns;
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

template <int INPUTS, int OUTPUTS>
using Dense = Convolution<Point, Point, INPUTS, OUTPUTS>;

template <int INPUTS, int OUTPUTS>
using TransposedDense = TransposedConvolution<Point, Point, INPUTS, OUTPUTS>;

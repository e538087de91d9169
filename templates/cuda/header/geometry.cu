// One axis of a sliding window.
template <int size, int windows, int kernel, int stride, int dilation, int before>
struct Axis {
  static constexpr int SIZE = size, WINDOWS = windows, KERNEL = kernel, STRIDE = stride;
  static constexpr int DILATION = dilation, BEFORE = before;

  // The cell of the image that a window's tap reads, or -1 for padding.
  static SCALAR_FUNCTION int cell_of(int window, int tap) {
    const int cell = window * stride + tap * dilation - before;
    return cell >= 0 && cell < size ? cell : -1;
  }

  // The window that reads a cell with this tap, or -1 if none does.
  static SCALAR_FUNCTION int window_of(int cell, int tap) {
    const int start = cell + before - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < windows ? start / stride : -1;
  }

  // Only every TAP_STEP-th tap, from first_tap(cell) on, can reach a cell.
  static constexpr int TAP_STEP = dilation == 1 ? stride : 1;
  static SCALAR_FUNCTION int first_tap(int cell) { return unsigned(cell + before) % TAP_STEP; }
  static constexpr int REACHING = (kernel + TAP_STEP - 1) / TAP_STEP;
};

// The COUNT neighbouring cells that TAPS taps of RUN neighbouring windows read.
template <class Axis, int RUN, int TAPS>
struct Line {
  static constexpr int COUNT = (RUN - 1) * Axis::STRIDE + (TAPS - 1) * Axis::DILATION + 1;
  static SCALAR_FUNCTION int first(int window) { return window * Axis::STRIDE - Axis::BEFORE; }
  static SCALAR_FUNCTION int slot(int i, int tap) { return i * Axis::STRIDE + tap * Axis::DILATION; }
};

// The COUNT neighbouring windows that read RUN neighbouring cells, the first of which is a multiple of the stride.
template <class Axis, int RUN, int TAPS>
struct TransposedLine {
  static constexpr int STRIDE = Axis::STRIDE, LEAST = Axis::BEFORE - (TAPS - 1) * Axis::DILATION;
  static constexpr int LOWEST = (LEAST < 0 ? LEAST - STRIDE + 1 : LEAST) / STRIDE;  // rounded down
  static constexpr int SHIFT = Axis::BEFORE - LOWEST * STRIDE, COUNT = (RUN - 1 + SHIFT) / STRIDE + 1;
  static SCALAR_FUNCTION int first(int cell) { return cell / STRIDE + LOWEST; }
  static SCALAR_FUNCTION bool reaches(int i, int tap) { return (i + SHIFT - tap * Axis::DILATION) % STRIDE == 0; }
  static SCALAR_FUNCTION int slot(int i, int tap) { return (i + SHIFT - tap * Axis::DILATION) / STRIDE; }
};

// The results of a transposed convolution that lie a stride apart use the same taps. For result i of such a phase,
// the first of them is `first_tap`, and reads the source at origin + i.
struct Phase { int origin, taps, first_tap; };

// The cells that one result of a resampling blends along an axis, and where their weights start.
struct Band { int start, cells, first_weight; };

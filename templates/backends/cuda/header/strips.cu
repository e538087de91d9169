// ---- Strips ----

// The windows of a convolution that keeps the image's size, where each tap reads the pixel a fixed distance further on.
// For ROWS neighbouring pixels, all TAPS then read from one strip of LENGTH pixels, so it need be copied only once.
template <int WIDTH, int CHANNELS, int TAPS, int LENGTH, class Windows>
struct Strip : Windows {};

// Two strips lie behind the ring of stages: one slice of the channels is multiplied while the next is filling.
// `load_matrices` takes each row from anywhere, so a tap that falls outside the image is pointed at some zeros.
template <class Product, int WIDTH, int CHANNELS, int TAPS, int LENGTH, class Windows>
struct Supply<Product, Strip<WIDTH, CHANNELS, TAPS, LENGTH, Windows>, true> {
  using Factor = typename Product::Factor;
  using Bounds = typename Windows::Bounds;
  struct alignas(16) Run { Factor each[Windows::RUN]; };
  static constexpr Contiguous WAY = IN_DEPTH;
  static constexpr int NEIGHBOURS = 16;  // lines that lie evenly spaced
  static constexpr int DEPTH = Product::DEPTH, RUNS = DEPTH / Windows::RUN, GROUPS = Product::WARP_ROWS / 16;
  static constexpr int PITCH = (RUNS + 1) * 16;  // an odd number of runs, so any 8 neighbours lie in different banks
  static constexpr int STAGE_BYTES = 0, ZEROS = Product::STAGES * Product::COLUMNS * DEPTH * sizeof(Factor);
  static constexpr int STRIPS = ZEROS + 256;
  static_assert(TAPS >= Product::STAGES - 1, "a strip must have landed by the time that it is needed");

  const Windows& source;
  const Index first;
  typename Bounds::Mark marks[GROUPS];
  int rows[GROUPS];  // where this lane's pixel in each 16 has the current tap
  int slices = 0;    // that the products have begun

  static SCALAR_FUNCTION int own_row() { return Product::top() + threadIdx.x % 16; }

  SCALAR_FUNCTION Supply(const Windows& source) : source(source), first(source.line(source.first).at) {
    copy_strip(0);
    if (threadIdx.x < 64) shared_at<float>(ZEROS + 4 * threadIdx.x) = 0;
    #pragma unroll
    for (int n = 0; n < GROUPS; n++)
      marks[n] = Bounds::kept(Bounds::window(source.line(source.first + own_row() + 16 * n)));
  }

  SCALAR_FUNCTION void copy_strip(int slice) const {
    // Lanes that store together take pixels 4 apart, which lie in different banks.
    const int turn = threadIdx.x / RUNS, run = threadIdx.x % RUNS;
    const Factor* const base = source.values + slice * DEPTH + run * Windows::RUN;
    #pragma unroll 1
    for (int pixel = turn / 8 * 8 + turn % 2 * 4 + turn / 2 % 4; pixel < LENGTH; pixel += Product::THREADS / RUNS) {
      const Index at = first + pixel * CHANNELS;
      copy_async<Run, false>(STRIPS + ((slice & 1) * LENGTH + pixel) * PITCH + run * 16,
                             reinterpret_cast<const Run*>(advanced(base, at)), at >= 0 && at < source.count * CHANNELS);
    }
  }

  // The stages fill ahead of the products. As those come to a new slice, the strip before it is spent.
  SCALAR_FUNCTION void fill(int, int start, int depth) {
    if (depth == TAPS * DEPTH || start != (slices * TAPS + Product::STAGES - 1) * DEPTH) return;
    if (++slices * TAPS * DEPTH < depth) copy_strip(slices);
  }

  SCALAR_FUNCTION void turn_to(int, int start) {
    const Spot tap = source.depth(start, 0);
    const int pixel = unsigned(start) / (TAPS * DEPTH) % 2 * LENGTH + tap.y * WIDTH + tap.x + own_row();
    const int row = STRIPS + pixel * PITCH + Product::first_k() * sizeof(Factor) + threadIdx.x % 32 / 16 * 16;
    #pragma unroll
    for (int n = 0; n < GROUPS; n++)  // the zeros are read from the banks that the pixel would have used
      rows[n] = Bounds::has(marks[n], Bounds::tap(tap), true) ? row + 16 * n * PITCH : ZEROS + (row & 127);
  }

  SCALAR_FUNCTION int at(unsigned, unsigned, int more_rows, int more_bytes) const {
    return rows[more_rows / 16] + more_bytes;
  }
};

// Like InRuns, for windows that are copied as strips.
template <int LENGTH, int RUN, class Cells = Image<>>
struct InStrips {
  template <class Layer, Contiguous WAY, class... Parts>
  static SCALAR_FUNCTION auto of(Parts... parts) {
    auto windows = InRuns<RUN, false, Cells>::template of<Layer, WAY>(parts...);
    return Strip<Layer::Columns::SIZE, Layer::SOURCE_CHANNELS, Layer::TAPS, LENGTH, decltype(windows)>{windows};
  }
};

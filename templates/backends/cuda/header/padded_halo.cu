// ---- Halo tiles for weight gradients ----

// With no stride, the batch can be taken as one sequence of pixels, in which each image is padded with zeros to
// HEIGHT x WIDTH. Each tap then reads at a fixed offset, so a stage holds one halo tile of LENGTH such pixels and 16
// inputs for all the taps. The GEMM's rows are those inputs, for one tap after another.
template <class Layer, class Factor, int HEIGHT, int WIDTH, int LENGTH>
struct PaddedHalo {
  const Factor* values;
  Index first;
  int samples;
};

template <class Gemm, class Layer, class Factor, int HEIGHT, int WIDTH, int LENGTH>
struct Loader<Gemm, PaddedHalo<Layer, Factor, HEIGHT, WIDTH, LENGTH>, true> {
  using Rows = typename Layer::Rows;
  using Columns = typename Layer::Columns;
  struct alignas(16) Run { Factor each[16 / sizeof(Factor)]; };
  static constexpr Major MAJOR = MN_MAJOR;
  static constexpr int NEIGHBOURS = 16, BYTES = NEIGHBOURS * sizeof(Factor);
  static constexpr int ROW_STRIDE = BYTES * 3 / 2;  // so that the next pixels lie in other banks
  static constexpr int STAGE_BYTES = LENGTH * ROW_STRIDE;
  const PaddedHalo<Layer, Factor, HEIGHT, WIDTH, LENGTH>& source;
  int current;  // the stage that is being read

  SCALAR_FUNCTION Loader(const PaddedHalo<Layer, Factor, HEIGHT, WIDTH, LENGTH>& source) : source(source) {}

  // Two lanes copy each pixel. Those that store together take pixels 96 bytes apart, which lie in different banks.
  SCALAR_FUNCTION void fill(int stage, int start, int depth) const {
    constexpr int APART = 96 / ROW_STRIDE, AT_ONCE = Gemm::THREADS / 2;
    const unsigned pair = threadIdx.x / 2, byte = threadIdx.x % 2 * 16;
    const int own = pair / (4 * APART) * (4 * APART) + pair % 4 * APART + pair / 4 % APART;
    #pragma unroll
    for (int first = 0; first < LENGTH; first += AT_ONCE) {
      const int pixel = first + own;
      if (first + AT_ONCE > LENGTH && pixel >= LENGTH) break;
      const auto [sample, row, column] = position_of<HEIGHT, WIDTH>(source.first + start + pixel);
      const unsigned y = row - Rows::BEFORE, x = column - Columns::BEFORE;
      const bool present = start < depth && sample < source.samples && y < Rows::SIZE && x < Columns::SIZE;
      const Index at = Layer::source_pixel(sample, y, x) * Layer::SOURCE_CHANNELS;
      const auto from = reinterpret_cast<const Run*>(offset_pointer(source.values, at));
      #pragma unroll
      for (int more = 0; more < BYTES; more += 32)
        copy_async<Run, false>(stage + pixel * ROW_STRIDE + byte + more, from + (byte + more) / 16, present);
    }
  }

  SCALAR_FUNCTION void select_stage(int stage, int) { current = stage; }
  SCALAR_FUNCTION int at(unsigned row, unsigned byte, int more_rows, int more_bytes) const {
    const int tap = more_bytes / BYTES;
    const int further = tap / Columns::KERNEL * Rows::DILATION * WIDTH + tap % Columns::KERNEL * Columns::DILATION;
    return current + row * ROW_STRIDE + byte + (more_rows + further) * ROW_STRIDE + more_bytes % BYTES;
  }
};

template <int height, int width, int length>
struct CopiedAsPaddedHalo { static constexpr int HEIGHT = height, WIDTH = width, LENGTH = length; };

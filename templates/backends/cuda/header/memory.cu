// ---- Packs of channels ----

// Neighbouring channels of one pixel, which cross to and from memory in one instruction of up to 16 bytes.
template <int WIDTH>
struct alignas(WIDTH * sizeof(real)) Pack {
  real each[WIDTH];
  SCALAR_FUNCTION real& operator[](int n) { return each[n]; }
  SCALAR_FUNCTION real operator[](int n) const { return each[n]; }
  SCALAR_FUNCTION operator real() const {
    static_assert(WIDTH == 1, "only a pack of one is a number");
    return each[0];
  }
};

template <int WIDTH>
SCALAR_FUNCTION Pack<WIDTH> load(const real* first) { return *reinterpret_cast<const Pack<WIDTH>*>(first); }

template <int WIDTH>
SCALAR_FUNCTION void store(real* first, Pack<WIDTH> pack) { *reinterpret_cast<Pack<WIDTH>*>(first) = pack; }

template <int WIDTH>
SCALAR_FUNCTION void add_scaled(Pack<WIDTH>& sums, real scale, Pack<WIDTH> terms) {
  for (int n = 0; n < WIDTH; n++) sums[n] += scale * terms[n];
}

// A kernel's source is a tensor of CHANNELS, or a function that works out this thread's pack for any pixel.
template <int WIDTH, int CHANNELS>
SCALAR_FUNCTION Pack<WIDTH> read(const real* source, Index pixel, int channel) {
  return load<WIDTH>(source + pixel * CHANNELS + channel);
}

template <int WIDTH, int CHANNELS, class Function>
SCALAR_FUNCTION Pack<WIDTH> read(Function source, Index pixel, int) { return source(pixel); }

// Zeros, unless the pixel `is_inside`. Neither kind of source takes a branch, so a loop's loads are in flight together.
template <int WIDTH, int CHANNELS>
SCALAR_FUNCTION Pack<WIDTH> read_padded(const real* source, Index pixel, int channel, bool is_inside) {
  Pack<WIDTH> pack = {};
  if (is_inside) pack = read<WIDTH, CHANNELS>(source, pixel, channel);
  return pack;
}

template <int WIDTH, int CHANNELS, class Function>
SCALAR_FUNCTION Pack<WIDTH> read_padded(Function source, Index pixel, int, bool is_inside) {
  Pack<WIDTH> pack = source(is_inside ? pixel : 0);
  for (int n = 0; n < WIDTH; n++) pack[n] = is_inside ? pack[n] : 0;
  return pack;
}

struct bfloat16 { unsigned short bits; };

template <int WIDTH>
SCALAR_FUNCTION void store_rounded(bfloat16* first, Pack<WIDTH> pack) {
  struct alignas(2 * WIDTH) Pairs { unsigned each[WIDTH / 2]; } pairs;
  for (int n = 0; n < WIDTH / 2; n++) pairs.each[n] = to_bfloat16(pack[2 * n], pack[2 * n + 1]);
  *reinterpret_cast<Pairs*>(first) = pairs;
}

// Counted through all the blocks of a kernel.
template <int THREADS>
SCALAR_FUNCTION Index thread_number(unsigned block) { return Index(block) * THREADS + threadIdx.x; }

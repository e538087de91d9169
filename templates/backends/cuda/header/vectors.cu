// ---- Vectors of channels ----

// Neighbouring channels of one pixel, which cross to and from memory in one instruction of up to 16 bytes.
template <int WIDTH>
struct alignas(WIDTH * sizeof(real)) Vector {
  real each[WIDTH];
  SCALAR_FUNCTION real& operator[](int n) { return each[n]; }
  SCALAR_FUNCTION real operator[](int n) const { return each[n]; }
  SCALAR_FUNCTION operator real() const {
    static_assert(WIDTH == 1, "only a vector of one is a number");
    return each[0];
  }
};

template <int WIDTH>
SCALAR_FUNCTION Vector<WIDTH> load(const real* first) { return *reinterpret_cast<const Vector<WIDTH>*>(first); }

template <int WIDTH>
SCALAR_FUNCTION void store(real* first, Vector<WIDTH> vector) { *reinterpret_cast<Vector<WIDTH>*>(first) = vector; }

template <int WIDTH>
SCALAR_FUNCTION void add_scaled(Vector<WIDTH>& sums, real scale, Vector<WIDTH> terms) {
  for (int n = 0; n < WIDTH; n++) sums[n] += scale * terms[n];
}

// A kernel's source is a tensor of CHANNELS, or a function that works out this thread's vector for any pixel.
template <int WIDTH, int CHANNELS>
SCALAR_FUNCTION Vector<WIDTH> read(const real* source, Index pixel, int channel) {
  return load<WIDTH>(source + pixel * CHANNELS + channel);
}

template <int WIDTH, int CHANNELS, class Function>
SCALAR_FUNCTION Vector<WIDTH> read(Function source, Index pixel, int) { return source(pixel); }

// Zeros, unless the pixel `is_inside`. Neither kind of source takes a branch, so a loop's loads are in flight together.
template <int WIDTH, int CHANNELS>
SCALAR_FUNCTION Vector<WIDTH> read_padded(const real* source, Index pixel, int channel, bool is_inside) {
  Vector<WIDTH> vector = {};
  if (is_inside) vector = read<WIDTH, CHANNELS>(source, pixel, channel);
  return vector;
}

template <int WIDTH, int CHANNELS, class Function>
SCALAR_FUNCTION Vector<WIDTH> read_padded(Function source, Index pixel, int, bool is_inside) {
  Vector<WIDTH> vector = source(is_inside ? pixel : 0);
  for (int n = 0; n < WIDTH; n++) vector[n] = is_inside ? vector[n] : 0;
  return vector;
}

struct bfloat16 { unsigned short bits; };

template <int WIDTH>
SCALAR_FUNCTION void store_rounded(bfloat16* first, Vector<WIDTH> vector) {
  struct alignas(2 * WIDTH) Pairs { unsigned each[WIDTH / 2]; } pairs;
  for (int n = 0; n < WIDTH / 2; n++) pairs.each[n] = to_bfloat16(vector[2 * n], vector[2 * n + 1]);
  *reinterpret_cast<Pairs*>(first) = pairs;
}

// Counted through all the blocks of a kernel.
template <int THREADS>
SCALAR_FUNCTION Index thread_number(unsigned block) { return Index(block) * THREADS + threadIdx.x; }

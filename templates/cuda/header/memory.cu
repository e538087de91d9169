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

// Unlike a branch, this lets all the loads of a loop be in flight together.
template <int WIDTH>
SCALAR_FUNCTION Pack<WIDTH> zero_unless(bool condition, Pack<WIDTH> pack) {
  for (int n = 0; n < WIDTH; n++) pack[n] = condition ? pack[n] : 0;
  return pack;
}

template <int WIDTH>
SCALAR_FUNCTION void add_scaled(Pack<WIDTH>& sums, real scale, Pack<WIDTH> terms) {
  for (int n = 0; n < WIDTH; n++) sums[n] += scale * terms[n];
}

// The weights from DEEP inputs to WIDTH outputs.
template <int DEEP, int WIDTH>
struct Factors { Pack<WIDTH> of_input[DEEP]; };

template <int DEEP, int WIDTH>
SCALAR_FUNCTION Factors<DEEP, WIDTH> load_patch(const real* first, Index input_step) {
  Factors<DEEP, WIDTH> factors;
  for (int k = 0; k < DEEP; k++) factors.of_input[k] = load<WIDTH>(first + k * input_step);
  return factors;
}

template <int DEEP, int WIDTH>
SCALAR_FUNCTION Factors<DEEP, WIDTH> load_transposed(const real* first, Index output_step) {
  Factors<DEEP, WIDTH> factors;
  for (int n = 0; n < WIDTH; n++) {
    const Pack<DEEP> of_output = load<DEEP>(first + n * output_step);
    for (int k = 0; k < DEEP; k++) factors.of_input[k][n] = of_output[k];
  }
  return factors;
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

// The shared memory whose size the launch gives.
template <class Content>
SCALAR_FUNCTION Content* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char launch_shared[];
  return reinterpret_cast<Content*>(launch_shared);
}

// By all the threads of a block.
template <int SIZE, int WIDTH, int THREADS>
SCALAR_FUNCTION void copy(real* to, const real* from) {
  #pragma unroll 4
  for (int first = 0; first < SIZE; first += THREADS * WIDTH)
    if (const int at = first + threadIdx.x * WIDTH; at < SIZE) store(to + at, load<WIDTH>(from + at));
}

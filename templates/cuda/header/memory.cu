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

// The shared memory whose size the launch gives.
template <class Content>
SCALAR_FUNCTION Content* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char launch_shared[];
  return reinterpret_cast<Content*>(launch_shared);
}

// ---- Kernels that share a launch ----

// Whether `block` is one of the next `count` of its launch. If not, it counts on from those.
SCALAR_FUNCTION bool is_among(unsigned& block, Index count) {
  if (block < count) return true;
  block -= count;
  return false;
}

// In a kernel whose blocks each carry one sample: its place in the batch.
SCALAR_FUNCTION Index block_sample() { return blockIdx.x; }

// All the threads of a block start to copy a tensor to its shared memory. Tensors are padded to 64 bytes.
template <int THREADS, int SIZE>
SCALAR_FUNCTION void fetch(const real* to, const real* from) {
  using Widest = Vector<16 / sizeof(real)>;
  const int start = (to - dynamic_shared<real>()) * sizeof(real);
  constexpr int VECTORS = divide_up(SIZE * sizeof(real), 16);
  #pragma unroll 4
  for (int first = 0; first < VECTORS; first += THREADS)
    if (const int n = first + threadIdx.x; n < VECTORS)
      copy_async<Widest, false>(start + n * 16, reinterpret_cast<const Widest*>(from) + n, true);
}

// All the threads of a block copy a tensor, WIDTH numbers at a time.
template <int THREADS, int SIZE, int WIDTH>
SCALAR_FUNCTION void copy(real* to, const real* from) {
  #pragma unroll 4
  for (int first = 0; first < SIZE; first += THREADS * WIDTH)
    if (const int at = first + threadIdx.x * WIDTH; at < SIZE) store(to + at, load<WIDTH>(from + at));
}

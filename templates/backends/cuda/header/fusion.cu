// ---- Horizontal fusion and megakernels ----

// Whether `block` is one of the next `count` of its launch. If not, `count` is subtracted from it.
SCALAR_FUNCTION bool is_among(unsigned& block, Index count) {
  if (block < count) return true;
  block -= count;
  return false;
}

// In a megakernel, each block takes one sample of the batch.
SCALAR_FUNCTION Index block_sample() { return blockIdx.x; }

// All the threads of a block start to copy a tensor to its shared memory. Tensors are padded to 64 bytes.
template <int THREADS, int SIZE, class T>
SCALAR_FUNCTION void prefetch(const T* to, const T* from) {
  using Widest = Vector<16 / sizeof(T), T>;
  const int start = (to - dynamic_shared<T>()) * sizeof(T);
  constexpr int VECTORS = ceil_div(SIZE * sizeof(T), 16);
  #pragma unroll 4
  for (int first = 0; first < VECTORS; first += THREADS)
    if (const int n = first + threadIdx.x; n < VECTORS)
      copy_async<Widest, false>(start + n * 16, reinterpret_cast<const Widest*>(from) + n, true);
}

// All the threads of a block copy a tensor, WIDTH elements at a time.
template <int THREADS, int SIZE, int WIDTH, class T>
SCALAR_FUNCTION void copy(T* to, const T* from) {
  #pragma unroll 4
  for (int first = 0; first < SIZE; first += THREADS * WIDTH)
    if (const int at = first + threadIdx.x * WIDTH; at < SIZE) store(to + at, load<WIDTH, T>(from + at));
}

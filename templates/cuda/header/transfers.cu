{% if "fetch<" in bodies %}

// All the threads of a block start to copy a tensor to an offset in its shared memory. Tensors are padded to 64 bytes.
template <int SIZE, int THREADS>
SCALAR_FUNCTION void fetch(const real* to, const real* from) {
  using Widest = Pack<16 / sizeof(real)>;
  const int start = (to - dynamic_shared<real>()) * sizeof(real);
  constexpr int PACKS = (SIZE * sizeof(real) + 15) / 16;
  #pragma unroll 4
  for (int first = 0; first < PACKS; first += THREADS)
    if (const int n = first + threadIdx.x; n < PACKS)
      copy_async<Widest, false>(start + n * 16, reinterpret_cast<const Widest*>(from) + n, true);
}
{% endif %}
{% if "store_rounded(" in bodies %}

template <int WIDTH>
SCALAR_FUNCTION void store_rounded(bfloat16* first, Pack<WIDTH> pack) {
  struct alignas(2 * WIDTH) Pairs { unsigned each[WIDTH / 2]; } pairs;
  for (int n = 0; n < WIDTH / 2; n++) pairs.each[n] = to_bfloat16(pack[2 * n], pack[2 * n + 1]);
  *reinterpret_cast<Pairs*>(first) = pairs;
}
{% endif %}

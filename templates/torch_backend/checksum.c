typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));

// Each step is one-to-one, so a change of a single value always shows.
INLINE Words mixed(Words sum, vec values) {
  sum = (sum ^ (Words)values) * 0x9e3779b1u;
  return sum ^ sum >> 15;
}

// A checksum of one thread's share of the weights, as they are in PyTorch's memory.
KERNEL uint64_t checksum(const Weights *all, int thread, int threads) {
  Words sums[4] = {0};
  for (int64_t number = 0; number < all->count; number++) {
    const Weight *weight = &all->weights[number];
    const int64_t size = weight->filters * weight->channels * weight->taps;
    const real *at = all->addresses[number] + size * thread / threads;
    const real *const end = all->addresses[number] + size * (thread + 1) / threads;
    for (; end - at >= 4 * LANES; at += 4 * LANES)
      UNROLL for (int i = 0; i < 4; i++) sums[i] = mixed(sums[i], load(at + i * LANES));
    for (; at < end; at += LANES) {
      real rest[LANES] = {0};
      memcpy(rest, at, (size_t)imin(LANES, end - at) * sizeof(real));
      sums[0] = mixed(sums[0], load(rest));
    }
  }
  uint64_t total = (uint64_t)thread;
  for (int i = 0; i < 4; i++)
    for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) total = (total ^ sums[i][lane]) * 0x9e3779b97f4a7c15u;
  return total;
}

// PyTorch's tensors have no slack behind them, so no vector may pass the end of a row.
INLINE void copy_lanes(real *to, const real *from, int64_t lanes) {
  if (lanes == LANES) store(to, load(from));
  else store_pieces(to, from, (int)lanes, sizeof(real));
}

// Copies the block whose first element is that column of that filter's row.
INLINE void copy_block(const Weight *weight, real *rows, real *stored, int64_t filter, int64_t column, int to_state) {
  const int64_t width = weight->channels * weight->taps, taps = weight->is_channels_last ? 1 : weight->taps;
  const int64_t filters = imin(LANES, weight->filters - filter), columns = imin(LANES, width - column);
  const int is_whole = columns == LANES;
  real by_filter[LANES][LANES], by_column[LANES][LANES];
  rows += filter * width + column;
  if (to_state) {
    for (int64_t i = 0; i < filters && !is_whole; i++) copy_lanes(by_filter[i], rows + i * width, columns);
    transpose_block(is_whole ? rows : by_filter[0], is_whole ? width : LANES, (int)filters, (int)columns, by_column[0], LANES);
  }
  for (int64_t j = 0, channel = column / taps, tap = column % taps; j < columns; j++) {
    real *place = stored + (tap * weight->channels + channel) * weight->filters + filter;
    copy_lanes(to_state ? place : by_column[j], to_state ? by_column[j] : place, filters);
    if (++tap == taps) tap = 0, channel++;
  }
  if (!to_state) {
    transpose_block(by_column[0], LANES, (int)columns, (int)filters, is_whole ? rows : by_filter[0], is_whole ? width : LANES);
    for (int64_t i = 0; i < filters && !is_whole; i++) copy_lanes(rows + i * width, by_filter[i], columns);
  }
}

// Fetches what `copy_block` will read. Its rows lie too far apart for the processor's own prefetching.
INLINE void prefetch_block(const Weight *weight, real *rows, real *stored, int64_t filter, int64_t column, int to_state) {
  const int64_t width = weight->channels * weight->taps, taps = weight->is_channels_last ? 1 : weight->taps;
  if (filter >= weight->filters || column >= width) return;
  for (int64_t i = 0, channel = column / taps, tap = column % taps; i < LANES; i++) {
    const int64_t in_state = (tap * weight->channels + channel) * weight->filters + filter;
    prefetch(to_state ? rows + (filter + i) * width + column : stored + in_state);
    if (++tap == taps) tap = 0, channel++;
  }
}

// Copies one thread's share of the weights, in or out. Each thread writes whole rows of the destination.
KERNEL void copy_weights(const Weights *all, char *state, int to_state, int thread, int threads) {
  for (int64_t number = 0; number < all->count; number++) {
    const Weight *weight = &all->weights[number];
    real *rows = all->addresses[number], *stored = (real *)(state + weight->at);
    const int64_t width = weight->channels * weight->taps, share = (thread + number) % threads;
    if (weight->filters == 1 && weight->taps == 1) {
      if (share == 0) memcpy(to_state ? stored : rows, to_state ? rows : stored, (size_t)width * sizeof(real));
      continue;
    }
    const int64_t bands = ceil_div(to_state ? width : weight->filters, LANES);
    for (int64_t band = bands * share / threads; band < bands * (share + 1) / threads; band++) {
      for (int64_t filter = 0; to_state && filter < weight->filters; filter += LANES) {
        prefetch_block(weight, rows, stored, filter + 2 * LANES, band * LANES, 1);
        copy_block(weight, rows, stored, filter, band * LANES, 1);
      }
      for (int64_t column = 0; !to_state && column < width; column += LANES) {
        prefetch_block(weight, rows, stored, band * LANES, column + 2 * LANES, 0);
        copy_block(weight, rows, stored, band * LANES, column, 0);
      }
    }
  }
}

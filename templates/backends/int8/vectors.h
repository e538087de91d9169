// What the vector kernels build from their instructions.

// Threads form a grid with so many `columns`. These are a thread's shares along its two axes.
INLINE Share row_share(Share share, int columns) { return share_of(share.index / columns, share.count / columns); }
INLINE Share column_share(Share share, int columns) { return share_of(share.index % columns, columns); }

INLINE Sums rescale_sums(Sums sums, Sums multipliers, const int32_t *shifts, Rounding rounding) {
  Sums high = multiply_high(sums, multipliers, rounding);
  if (has_negative_ties(rounding)) high += sums >> 31;
  if (!rounds_twice(rounding)) return (high + offset_for(rounding, rounding.shift)) >> rounding.shift;
  return ((high >> (load(shifts) - 1)) + (2 * rounding.zero_point + 1)) >> 1;
}

INLINE Bytes saturate_sums(const Sums *four, int32_t low, int32_t high) {
  Bytes bytes = narrow(four);
  if (low > INT8_MIN) bytes = larger(bytes, (Bytes){0} + (int8_t)low);
  return high < INT8_MAX ? smaller(bytes, (Bytes){0} + (int8_t)high) : bytes;
}

// The table starts with the entry for -128.
INLINE Bytes look_up(const int8_t *table, const int8_t *inputs) {
#ifdef LOOK_UP
  return LOOK_UP(table, (Bytes)load(inputs));
#else
  int8_t found[BYTES];
  UNROLL_BY(8) for (int i = 0; i < BYTES; i++) found[i] = table[inputs[i] - INT8_MIN];
  return (Bytes)load(found);
#endif
}

// Stores `count` of the bytes, from the `first` on. Both are constants.
INLINE void store_part(int8_t *to, Bytes bytes, int first, int count) {
#ifdef STORE_MASKED
  if (count & (count - 1)) {
    STORE_MASKED(to, bytes, first, count);
    return;
  }
#endif
  __builtin_memcpy(to, (const int8_t *)&bytes + first, (size_t)count);
}

// The vector from channel `c` on, without what lies past the last of the `channels`.
INLINE void store_channels(int8_t *pixel, long c, long channels, Bytes bytes) {
  if (channels % BYTES && c + BYTES > channels) store_part(pixel + c, bytes, 0, channels % BYTES);
  else store(pixel + c, (Sums)bytes);
}

// A block of results. Their sums lie in the order of these fields, with whole vectors for the filters.
typedef struct {
  int height, width, filters;
  long row_step, pixel_step;  // in the result
  int is_ragged;              // whether it may reach past the end of a row
} Tile;

// Leaves the maximum of each window of `high` by `wide` sums, as the sums of this smaller tile.
INLINE void pool_tile(Sums *sums, Tile tile, int high, int wide) {
  const int vectors = (tile.filters + LANES - 1) / LANES;
  UNROLL for (int i = 0; i < tile.height * tile.width * vectors; i++) {
    const int y = i / vectors / tile.width * high, x = i / vectors % tile.width * wide, width = tile.width * wide;
    sums[i] = sums[(y * width + x) * vectors + i % vectors];
    UNROLL for (int k = 1; k < high * wide; k++) {
      sums[i] = larger_sums(sums[i], sums[((y + k / wide) * width + x + k % wide) * vectors + i % vectors]);
    }
  }
}

// Stores its first `rows` and `columns`. `factors` has the multipliers, and `shifts_at` behind them any shifts.
INLINE void store_tile(int8_t *result, const Sums *sums, Tile tile, long rows, long columns, const int32_t *factors,
                       int shifts_at, Rounding rounding) {
  const int vectors = (tile.filters + LANES - 1) / LANES, count = tile.height * tile.width * vectors;
  const int is_dense = tile.pixel_step == tile.filters && !tile.is_ragged;
  const int run = tile.filters % LANES ? 1 : is_dense ? tile.width * vectors : vectors;  // that lie side by side
  const int together = run % 4 == 0 ? 4 : run % 2 == 0 ? 2 : 1;
  Sums multipliers[MOST_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) multipliers[v] = load(factors + v * LANES);
  UNROLL for (int first = 0; first < count; first += 4) {
    Sums four[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const int at = (int)imin(first + i, count - 1), v = at % vectors;
      four[i] = rescale_sums(sums[at], multipliers[v], factors + shifts_at + v * LANES, rounding);
    }
    const Bytes bytes = saturate_sums(four, rounding.low, rounding.high);
    UNROLL for (int i = 0; i < 4; i += together) {
      const int v = (first + i) % vectors, x = (first + i) / vectors % tile.width, y = (first + i) / vectors / tile.width;
      if (first + i >= count || (y && y >= rows) || (x && tile.is_ragged && x >= columns)) continue;
      const int length = together > 1 ? together * LANES : (int)imin(LANES, tile.filters - v * LANES);
      store_part(result + y * tile.row_step + x * tile.pixel_step + v * LANES, bytes, i * LANES, length);
    }
  }
}

// Turns `count` inputs of one line into terms, or interleaves those of GROUP `lines`. It writes up to a vector of each more.
INLINE void stage(Term *to, const int8_t *const *from, int lines, long at, long count) {
  for (long i = 0; i < count; i += TERMS) {
    Sums terms[GROUP];
    UNROLL for (int line = 0; line < lines; line++) terms[line] = load_terms(from[line] + at + i);
    if (lines == 1) store(to + i, terms[0]);
    else store_interleaved(to + i * GROUP, terms);
  }
}

// The same for the pixels from `begin` to `end` of lines that have `size`, with the `padding` around them.
INLINE void stage_padded(Term *to, const int8_t *const *from, int lines, long begin, long end, long size, long channels,
                         const int8_t *padding) {
  const long first = imin(imax(begin, 0), end), stop = imax(imin(end, size), first);
  const int8_t *outside[GROUP];
  UNROLL for (int line = 0; line < lines; line++) outside[line] = padding;
  if (padding) stage(to, outside, lines, 0, (first - begin) * channels);
  stage(to + (first - begin) * channels * lines, from, lines, first * channels, (stop - first) * channels);
  if (padding) stage(to + (stop - begin) * channels * lines, outside, lines, 0, (end - stop) * channels);
}

// So many pixels along one axis, which has `size`.
typedef struct {
  long first, step, count, size;
} Line;

// Where the pixels of a patch lie: in the image, or else in the padding.
INLINE void find_pixels(const int8_t **pixels, const int8_t *image, const int8_t *padding, long channels, Line y, Line x) {
  const uintptr_t corner = (uintptr_t)image + (uintptr_t)((y.first * x.size + x.first) * channels);
  UNROLL_BY(36) for (long p = 0; p < y.count * x.count; p++) {
    pixels[p] = (const int8_t *)(corner + (uintptr_t)((p / x.count * y.step * x.size + p % x.count * x.step) * channels));
  }
  UNROLL for (long row = 0; row < y.count; row++) {
    if ((unsigned long)(y.first + row * y.step) < (unsigned long)y.size) continue;
    UNROLL for (long column = 0; column < x.count; column++) pixels[row * x.count + column] = padding;
  }
  UNROLL for (long column = 0; column < x.count; column++) {
    if ((unsigned long)(x.first + column * x.step) < (unsigned long)x.size) continue;
    UNROLL for (long row = 0; row < y.count; row++) pixels[row * x.count + column] = padding;
  }
}

// `quantize_sample` and `dequantize_sample` in vectors, for a share of the pixels.
typedef float Floats __attribute__((vector_size(BYTES)));
enum { WRITTEN_TOGETHER = 1024 };  // pixels, which stay in the cache while each channel is written

// It reads no more than `count` of the caller's numbers.
INLINE Floats load_inputs(const void *from, int is_bytes, long at, int count) {
  Floats values = {0};
  if (is_bytes) {
    int8_t bytes[BYTES] = {0};
    memcpy(bytes, (const uint8_t *)from + at, (size_t)count);
    return (Floats)((load_sums(bytes) & 0xFF) | 0x4B000000) - 0x1p23f;
  }
  memcpy(&values, (const float *)from + at, (size_t)count * sizeof(float));
  return values;
}

INLINE Floats keep(Sums condition, Floats values, float otherwise) {
  return (Floats)((condition & (Sums)values) | (~condition & (Sums)((Floats){0} + otherwise)));
}

// `quantize`, in the lowest byte of each word.
INLINE Words quantize_lanes(Floats values, float offset, float step, int32_t zero_point) {
  const float low = (float)(INT8_MIN - zero_point), high = (float)(INT8_MAX - zero_point);
  Floats steps = (values - offset) / step;
  steps = keep((Sums)(steps > low), steps, low);
  return ((Words)(keep((Sums)(steps < high), steps, high) + 0x1.8p23f) + (uint32_t)zero_point) & 0xFF;
}

// Up to four channels from `c` on are rounded along the pixels, and `joined` into a word for each.
INLINE void read_channels(int8_t *restrict to, const void *restrict from, int is_bytes, long first, int count, long pixels,
                          int channels, int c, int joined, const float *numbers, int32_t zero_point) {
  Words lanes = {0};
  UNROLL for (int k = 0; k < joined; k++) {
    const Floats values = load_inputs(from, is_bytes, (c + k) * pixels + first, count);
    lanes |= quantize_lanes(values, numbers[c + k], numbers[channels + c + k], zero_point) << 8 * k;
  }
  uint32_t words[LANES], *word = words;
  store(words, (Sums)lanes);
  FORGET(word);  // loading a lane is faster than extracting it
  UNROLL for (int i = 0; i < count; i++) {
    const int is_overwritten = channels == 3 && i < count - 1;  // the spare byte, by the next pixel
    memcpy(to + (first + i) * channels + c, word + i, is_overwritten ? 4 : (size_t)joined);
  }
}

INLINE void read_pixels(int8_t *to, const void *from, int is_bytes, long first, int count, long pixels, int channels,
                        const float *numbers, int32_t zero_point) {
  int c = 0;
  for (; c + 4 <= channels; c += 4) read_channels(to, from, is_bytes, first, count, pixels, channels, c, 4, numbers, zero_point);
  if (channels % 4) read_channels(to, from, is_bytes, first, count, pixels, channels, c, channels % 4, numbers, zero_point);
}

INLINE void quantize_share(int8_t *to, const void *from, int is_bytes, int pixels, int channels, const void *numbers,
                           int32_t zero_point, Share share) {
  const Range mine = share_range(pixels / LANES, share);
  for (long i = mine.begin; i < mine.end; i++) read_pixels(to, from, is_bytes, i * LANES, LANES, pixels, channels, numbers, zero_point);
  if (share.index > 0 || pixels % LANES == 0) return;
  if (pixels == 1) quantize_sample(to, from, is_bytes, pixels, channels, numbers, zero_point);
  else read_pixels(to, from, is_bytes, pixels / LANES * LANES, pixels % LANES, pixels, channels, numbers, zero_point);
}

INLINE void dequantize_share(float *restrict to, const int8_t *restrict from, long pixels, int channels, float scale,
                             int32_t zero_point, Share share) {
  const Range mine = share_range(pixels, share);
  for (long first = mine.begin; first < mine.end; first += WRITTEN_TOGETHER) {
    for (int c = 0; c < channels; c++) {
      for (long pixel = first; pixel < imin(first + WRITTEN_TOGETHER, mine.end); pixel++) {
        to[c * pixels + pixel] = dequantize(from[pixel * channels + c], scale, zero_point);
      }
    }
  }
}

// `read_input` and `write_output` for a share of the pixels, in loops that a compiler turns into vectors.
enum { STRIP = 64 };  // pixels

INLINE float input_at(const void *from, int is_bytes, long at) { return is_bytes ? ((const uint8_t *)from)[at] : ((const float *)from)[at]; }

// Up to four channels are rounded along the pixels, and joined into a word for each.
INLINE void read_strip(int8_t *restrict to, const void *restrict from, int is_bytes, long first, int count, long pixels,
                       int channels, int c, int joined, const float *numbers, int32_t zero_point) {
  uint32_t words[STRIP];
  for (int i = 0; i < count; i++) {
    uint32_t word = 0;
    UNROLL_ALL for (int k = c; k < c + joined; k++) {
      word |= (uint32_t)(uint8_t)quantize(input_at(from, is_bytes, k * pixels + first + i), numbers[k], numbers[channels + k], zero_point) << 8 * (k - c);
    }
    words[i] = word;
  }
  if (channels == 1) for (int i = 0; i < count; i++) to[first + i] = (int8_t)words[i];
  else if (channels == 3) {  // each word's spare byte is overwritten by the next pixel
    UNROLL(8) for (int i = 0; i < count - 1; i++) memcpy(to + (first + i) * 3, words + i, 4);
    memcpy(to + (first + count - 1) * 3, words + count - 1, 3);
  } else UNROLL(8) for (int i = 0; i < count; i++) memcpy(to + (first + i) * channels + c, words + i, (size_t)joined);
}

INLINE void read_strips(int8_t *to, const void *from, int is_bytes, long first, int count, long pixels, int channels,
                        const float *numbers, int32_t zero_point) {
  for (int c = 0; c + 4 <= channels; c += 4) read_strip(to, from, is_bytes, first, count, pixels, channels, c, 4, numbers, zero_point);
  if (channels % 4) read_strip(to, from, is_bytes, first, count, pixels, channels, channels / 4 * 4, channels % 4, numbers, zero_point);
}

INLINE void read_share(int8_t *to, const void *from, int is_bytes, long pixels, int channels, const void *numbers,
                       int32_t zero_point, Share share) {
  if (pixels == 1) {
    if (share.index == 0) read_input(to, from, is_bytes, 1, channels, numbers, zero_point);
    return;
  }
  const Range mine = share_range((pixels + STRIP - 1) / STRIP, share);
  for (long first = mine.begin * STRIP; first < mine.end * STRIP; first += STRIP) {
    if (first + STRIP <= pixels) read_strips(to, from, is_bytes, first, STRIP, pixels, channels, numbers, zero_point);
    else if (pixels % STRIP) read_strips(to, from, is_bytes, first, pixels % STRIP, pixels, channels, numbers, zero_point);
  }
}

INLINE void write_share(float *restrict to, const int8_t *restrict from, long pixels, int channels, float scale,
                        int32_t zero_point, Share share) {
  const Range mine = share_range(pixels, share);
  for (long first = mine.begin; first < mine.end; first += 16 * STRIP) {
    for (int c = 0; c < channels; c++) {
      for (long pixel = first; pixel < imin(first + 16 * STRIP, mine.end); pixel++) {
        to[c * pixels + pixel] = dequantize(from[pixel * channels + c], scale, zero_point);
      }
    }
  }
}

// Between the caller's real numbers, channels first, and int8, channels last. Nothing else uses floating point.

// Rounds to the nearest, and ties to even. NaN becomes the lowest.
static inline int8_t quantize(float value, float offset, float step, int32_t zero_point) {
  float steps = (value - offset) / step;
  steps = steps > -256.0f ? steps : -256.0f;
  steps = (steps < 256.0f ? steps : 256.0f) + 0x1.8p23f;  // whose last bit is worth 1
  int32_t bits;
  memcpy(&bits, &steps, sizeof bits);
  bits += zero_point - 0x4B400000;
  return (int8_t)(bits < -128 ? -128 : bits > 127 ? 127 : bits);
}

INLINE float dequantize(int8_t value, float scale, int32_t zero_point) { return scale * (float)(value - zero_point); }

// `numbers` has each channel's offset, and then each one's step.
INLINE void quantize_sample(int8_t *restrict to, const void *restrict from, int is_bytes, int pixels, int channels,
                            const void *numbers, int32_t zero_point) {
  const float *offsets = numbers, *steps = offsets + channels;
  for (int pixel = 0; pixel < pixels; pixel++) {
    UNROLL_BY(4) for (int c = 0; c < channels; c++) {
      const int at = c * pixels + pixel;
      const float value = is_bytes ? ((const uint8_t *)from)[at] : ((const float *)from)[at];
      to[pixel * channels + c] = quantize(value, offsets[c], steps[c], zero_point);
    }
  }
}

static __attribute__((noinline, unused)) void dequantize_sample(float *restrict to, const int8_t *restrict from, int pixels,
                                                                int channels, float scale, int32_t zero_point) {
  for (int c = 0; c < channels; c++) {
    for (int pixel = 0; pixel < pixels; pixel++) *to++ = dequantize(from[pixel * channels + c], scale, zero_point);
  }
}

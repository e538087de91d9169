// VMLADAVA adds 16 products of bytes to a scalar register. Aligned bytes are loaded as words, whose offsets reach further.
#include <arm_mve.h>

typedef int32x4_t Terms __attribute__((aligned(4), may_alias));
typedef int32x4_t Weights;
typedef struct { int32x4_t half[2]; } Channels;

INLINE Terms load_terms(const int8_t *inputs) { return vreinterpretq_s32_s8(vldrbq_s8(inputs)); }
INLINE Weights load_filter(const Weight *weights) { return *(const Terms *)weights; }

// It is volatile, as a compiler that reorders it runs out of registers.
INLINE int32_t dot(int32_t sum, Terms terms, Weights weights) {
  __asm__ volatile("vmladava.s8 %0, %q1, %q2" : "+Te"(sum) : "w"(terms), "w"(weights));
  return sum;
}

INLINE Channels load_channels(const int32_t *bias) { return (Channels){{vldrwq_s32(bias), vldrwq_s32(bias + 4)}}; }

INLINE Channels multiply_add(Channels sums, const int8_t *inputs, const ChannelWeight *weights) {
  UNROLL_BY(2) for (int i = 0; i < 2; i++) {
    sums.half[i] += vldrbq_s32(inputs + 4 * i) * vldrbq_s32(weights + 4 * i);
    __asm__ volatile("" : "+w"(sums.half[i]));
  }
  return sums;
}

INLINE void store_four(int8_t *result, int32x4_t sums, const int32_t *factors, Rounding rounding, int count) {
  const int32x4_t multipliers = vldrwq_s32(factors);
  if (rounds_twice(rounding)) {
    int32x4_t high = vqrdmulhq_s32(sums, multipliers);
    if (has_negative_ties(rounding)) high = vaddq_s32(high, vshrq_n_s32(sums, 31));
    sums = vrshlq_s32(high, vnegq_s32(vldrwq_s32(factors + CHANNEL_LANES)));
  } else {
    sums = vrshlq_n_s32(vmulhq_s32(sums << rounding.left, multipliers), -rounding.shift);
  }
  sums = vaddq_n_s32(sums, rounding.zero_point);
  sums = vminq_s32(vmaxq_s32(sums, vdupq_n_s32(rounding.low)), vdupq_n_s32(rounding.high));
  if (count >= 4) vstrbq_s32(result, sums);
  else if (count > 0) vstrbq_p_s32(result, sums, vctp32q((uint32_t)count));
}

INLINE void store_channels(int8_t *result, Channels sums, const int32_t *factors, Rounding rounding, int count) {
  UNROLL_BY(2) for (int i = 0; i < 2; i++) store_four(result + 4 * i, sums.half[i], factors + 4 * i, rounding, count - 4 * i);
}

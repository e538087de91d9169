// SDOT adds four products of bytes to each of four sums. Processors before Armv8.2 add the products in pairs.
#include <arm_neon.h>

INLINE Sums load_terms(const int8_t *inputs) { return load(inputs); }
INLINE Sums load_sums(const int8_t *inputs) { return (Sums)vmovl_s16(vget_low_s16(vmovl_s8(vld1_s8(inputs)))); }

INLINE void store_interleaved(Term *to, const Sums *vectors) {
  const int8x16x4_t all = {{(int8x16_t)vectors[0], (int8x16_t)vectors[1], (int8x16_t)vectors[2], (int8x16_t)vectors[3]}};
  vst4q_s8(to, all);
}

INLINE Sums dot(Sums sums, Sums terms, Sums weights) {
  const int8x16_t a = (int8x16_t)terms, b = (int8x16_t)weights;
#ifdef __ARM_FEATURE_DOTPROD
  return (Sums)vdotq_s32((int32x4_t)sums, a, b);
#else
  return sums + (Sums)vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b))), vpaddlq_s16(vmull_high_s8(a, b)));
#endif
}

// Both instructions double the product.
INLINE Sums multiply_high(Sums sums, Sums multipliers, Rounding rounding) {
  if (rounds_twice(rounding)) return (Sums)vqrdmulhq_s32((int32x4_t)sums, (int32x4_t)multipliers);
  return (Sums)vqdmulhq_s32((int32x4_t)((Words)sums << rounding.left), (int32x4_t)multipliers) >> 1;
}

INLINE Bytes narrow(const Sums *sums) {
  const int16x8_t low = vqmovn_high_s32(vqmovn_s32((int32x4_t)sums[0]), (int32x4_t)sums[1]);
  return (Bytes)vqmovn_high_s16(vqmovn_s16(low), vqmovn_high_s32(vqmovn_s32((int32x4_t)sums[2]), (int32x4_t)sums[3]));
}

INLINE Sums larger_sums(Sums a, Sums b) { return (Sums)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE Bytes larger(Bytes a, Bytes b) { return (Bytes)vmaxq_s8((int8x16_t)a, (int8x16_t)b); }
INLINE Bytes smaller(Bytes a, Bytes b) { return (Bytes)vminq_s8((int8x16_t)a, (int8x16_t)b); }

INLINE Bytes look_up_neon(const int8_t *table, Bytes bytes) {
  int8x16_t found = vdupq_n_s8(0);
  UNROLL for (int at = 0; at < 256; at += 64) {
    const int8_t *const from = table + at;  // gcc 7 has no vld1q_s8_x4
    const int8x16x4_t quarter = {{vld1q_s8(from), vld1q_s8(from + 16), vld1q_s8(from + 32), vld1q_s8(from + 48)}};
    found = vqtbx4q_s8(found, quarter, (uint8x16_t)bytes + (uint8_t)(128 - at));
  }
  return (Bytes)found;
}
#define LOOK_UP look_up_neon

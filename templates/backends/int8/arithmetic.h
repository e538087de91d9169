#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT PRAGMA(GCC ivdep)  // a result may overlap its source, but never what is still to be read
#endif

// Keeps the compiler from knowing a pointer, so that it neither hoists loads nor spends registers on copies of it.
#define FORGET(pointer) __asm__ volatile("" : "+r"(pointer))

// The constants that turn a 32-bit sum into an int8. With no `shift`, each channel has its own, behind the multipliers,
// and it rounds twice, as LiteRT's convolutions do: the product's upper half, and then with ties away from zero.
typedef struct {
  int32_t left, shift, zero_point, low, high;
} Rounding;
#define ROUNDING ((Rounding){LEFT, SHIFT, ZERO_POINT, LOW, HIGH})

INLINE int rounds_twice(Rounding rounding) { return !rounding.shift; }
INLINE int has_negative_ties(Rounding rounding) { return rounds_twice(rounding) && rounding.low < rounding.zero_point; }

// The zero point and a half, in front of a shift.
INLINE int32_t offset_for(Rounding rounding, int32_t shift) { return (2 * rounding.zero_point + 1) * (1 << (shift - 1)); }

INLINE int8_t saturate(int32_t value, int32_t low, int32_t high) {
#if defined(__ARM_FEATURE_SAT) && defined(__arm__) && (defined(__clang__) || __GNUC__ >= 10)  // Arduino has gcc 7
  if (low == INT8_MIN && high == INT8_MAX) return (int8_t)__builtin_arm_ssat(value, 8);
#endif
  value = value < low ? low : value;
  return (int8_t)(value > high ? high : value);
}

// The upper half of a * b, plus c.
INLINE int32_t multiply_high_add(int32_t a, int32_t b, int32_t c, int rounds) {
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__)
  int32_t result;
  if (rounds) __asm__("smmlar %0, %1, %2, %3" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else __asm__("smmla %0, %1, %2, %3" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#elif defined(__thumb__) && !defined(__thumb2__)  // which has no long multiplication
  const int32_t a_low = a & 0xFFFF, b_low = b & 0xFFFF;
  const int32_t first = (a >> 16) * b_low + (int32_t)((uint32_t)a_low * (uint32_t)b_low >> 16), second = a_low * (b >> 16);
  const int32_t carry = ((first & 0xFFFF) + (second & 0xFFFF) + (rounds ? 0x8000 : 0)) >> 16;
  return (a >> 16) * (b >> 16) + (first >> 16) + (second >> 16) + carry + c;
#else
  return (int32_t)(((int64_t)a * b + (rounds ? 0x80000000 : 0)) >> 32) + c;
#endif
}

// To the result's steps, but not yet saturated.
INLINE int32_t rescale(int32_t sum, int32_t multiplier, int32_t own_shift, Rounding rounding) {
  const int32_t shift = rounds_twice(rounding) ? own_shift : rounding.shift;
  int32_t high = multiply_high_add(sum * (1 << rounding.left), multiplier, offset_for(rounding, shift), rounds_twice(rounding));
  if (has_negative_ties(rounding)) high += sum >> 31;
  return high >> shift;
}

INLINE int8_t requantize(int32_t sum, int32_t multiplier, int32_t own_shift, Rounding rounding) {
  return saturate(rescale(sum, multiplier, own_shift, rounding), rounding.low, rounding.high);
}

// One of so many `lanes`, whose multipliers and shifts are `factors`.
INLINE int8_t requantize_lane(int32_t sum, const int32_t *factors, int lane, int lanes, Rounding rounding) {
  return requantize(sum, factors[lane], rounds_twice(rounding) ? factors[lanes + lane] : 0, rounding);
}

INLINE void keep_larger(int8_t *result, const int8_t *others, int size) {
  int at = 0;
#if defined(__ARM_FEATURE_SIMD32) && defined(__ARM_FEATURE_UNALIGNED) && !defined(__ARM_FEATURE_MVE) && !defined(__ARM_NEON)
  UNROLL_BY(8) for (; at + 4 <= size; at += 4) {
    uint32_t ours, theirs, larger;
    __builtin_memcpy(&ours, result + at, 4);
    __builtin_memcpy(&theirs, others + at, 4);
    __asm__("ssub8 %0, %1, %2\n\tsel %0, %1, %2" : "=&r"(larger) : "r"(ours), "r"(theirs) : "cc");
    __builtin_memcpy(result + at, &larger, 4);
  }
#endif
  INDEPENDENT for (int i = at; i < size; i++) result[i] = others[i] > result[i] ? others[i] : result[i];
}

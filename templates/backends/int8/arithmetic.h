#define INLINE static inline __attribute__((always_inline, unused))
#define KERNEL static __attribute__((noinline))
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define UNROLL(count) PRAGMA(unroll count)
#define UNROLL_ALL PRAGMA(unroll)
#define INDEPENDENT
#else
#define UNROLL(count) PRAGMA(GCC unroll count)
#define UNROLL_ALL UNROLL(64)
#define INDEPENDENT PRAGMA(GCC ivdep)  // a result may overlap its source, but never what is still to be read
#endif

// Keeps the compiler from knowing a pointer, so that it neither hoists loads nor spends registers on copies of it.
#define FORGET(pointer) __asm__ volatile("" : "+r"(pointer))

#if defined(__ARM_FEATURE_SAT) && defined(__arm__)
#include <arm_acle.h>
#endif

INLINE long imin(long a, long b) { return a < b ? a : b; }
INLINE long imax(long a, long b) { return a > b ? a : b; }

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
#if defined(__ARM_FEATURE_SAT) && defined(__arm__)
  if (low == -128 && high == 127) return (int8_t)__ssat(value, 8);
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

INLINE int8_t requantize(int32_t sum, int32_t multiplier, int32_t own_shift, Rounding rounding) {
  const int32_t shift = rounds_twice(rounding) ? own_shift : rounding.shift;
  int32_t high = multiply_high_add(sum * (1 << rounding.left), multiplier, offset_for(rounding, shift), rounds_twice(rounding));
  if (has_negative_ties(rounding)) high += sum >> 31;
  return saturate(high >> shift, rounding.low, rounding.high);
}

// One of so many `lanes`, whose multipliers and shifts are `factors`.
INLINE int8_t requantize_lane(int32_t sum, const int32_t *factors, int lane, int lanes, Rounding rounding) {
  return requantize(sum, factors[lane], rounds_twice(rounding) ? factors[lanes + lane] : 0, rounding);
}

// For a size that is a constant. A small device's memcpy may go byte by byte.
INLINE void copy(int8_t *to, const int8_t *from, int size) {
#if defined(__arm__) && defined(__ARM_FEATURE_UNALIGNED)
  int at = 0;
#ifdef __ARM_FEATURE_MVE
  typedef int8_t Block __attribute__((vector_size(16), aligned(1), may_alias));
  UNROLL(12) for (; at + 16 <= size; at += 16) *(Block *)(to + at) = *(const Block *)(from + at);
#endif
  UNROLL(12) for (; at + 4 <= size; at += 4) __builtin_memcpy(to + at, from + at, 4);
  UNROLL(3) for (; at < size; at++) to[at] = from[at];
#else
  memcpy(to, from, (size_t)size);
#endif
}

INLINE void keep_larger(int8_t *result, const int8_t *others, int size) {
  int at = 0;
#if defined(__ARM_FEATURE_SIMD32) && defined(__ARM_FEATURE_UNALIGNED) && !defined(__ARM_FEATURE_MVE) && !defined(__ARM_NEON)
  UNROLL(8) for (; at + 4 <= size; at += 4) {
    uint32_t ours, theirs, larger;
    __builtin_memcpy(&ours, result + at, 4);
    __builtin_memcpy(&theirs, others + at, 4);
    __asm__("ssub8 %0, %1, %2\n\tsel %0, %1, %2" : "=&r"(larger) : "r"(ours), "r"(theirs) : "cc");
    __builtin_memcpy(result + at, &larger, 4);
  }
#endif
  INDEPENDENT for (int i = at; i < size; i++) result[i] = others[i] > result[i] ? others[i] : result[i];
}

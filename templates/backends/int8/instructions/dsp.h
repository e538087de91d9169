// SMLAD multiplies two pairs of 16-bit numbers. Four bytes widen to such pairs: the even bytes, and the odd ones.
// The assembly is volatile, as a compiler that reorders it runs out of registers.
typedef struct __attribute__((may_alias)) { uint32_t even, odd; } Terms, Weights;
typedef struct { int32_t lane[4]; } Channels;

INLINE Weights load_filter(const int8_t *bytes) {
  uint32_t word;
  __builtin_memcpy(&word, bytes, sizeof word);
  Weights pairs;
  __asm__ volatile("sxtb16 %0, %1, ror #8" : "=r"(pairs.odd) : "r"(word));
  __asm__ volatile("sxtb16 %0, %1" : "=r"(pairs.even) : "r"(word));
  return pairs;
}

INLINE Terms load_terms(const int8_t *inputs) { return load_filter(inputs); }

INLINE Terms load_pairs(const Terms *from) {
  typedef uint64_t Both __attribute__((aligned(4), may_alias));
  Terms pairs;
  __asm__ volatile("ldrd %0, %1, %2" : "=r"(pairs.even), "=r"(pairs.odd) : "m"(*(const Both *)from));
  return pairs;
}
#define FETCH(terms) load_pairs(&(terms))

INLINE int32_t dot(int32_t sum, Terms terms, Weights weights) {
  __asm__ volatile("smlad %0, %1, %2, %3" : "=r"(sum) : "r"(terms.even), "r"(weights.even), "r"(sum));
  __asm__ volatile("smlad %0, %1, %2, %3" : "=r"(sum) : "r"(terms.odd), "r"(weights.odd), "r"(sum));
  return sum;
}

INLINE Channels load_channels(const int32_t *bias) { return (Channels){{bias[0], bias[1], bias[2], bias[3]}}; }

INLINE Channels multiply_add(Channels sums, const int8_t *inputs, const ChannelWeight *weights) {
  const Weights pairs = load_filter(inputs);
  const Terms four = load_pairs((const Terms *)weights);
  __asm__ volatile("smlabb %0, %1, %2, %0" : "+r"(sums.lane[0]) : "r"(pairs.even), "r"(four.even));
  __asm__ volatile("smlabt %0, %1, %2, %0" : "+r"(sums.lane[1]) : "r"(pairs.odd), "r"(four.even));
  __asm__ volatile("smlatb %0, %1, %2, %0" : "+r"(sums.lane[2]) : "r"(pairs.even), "r"(four.odd));
  __asm__ volatile("smlatt %0, %1, %2, %0" : "+r"(sums.lane[3]) : "r"(pairs.odd), "r"(four.odd));
  return sums;
}

INLINE void store_channels(int8_t *result, Channels sums, const int32_t *factors, Rounding rounding, int count) {
  UNROLL_BY(4) for (int lane = 0; lane < 4; lane++) {
    if (lane < count) result[lane] = requantize_lane(sums.lane[lane], factors, lane, 4, rounding);
  }
}

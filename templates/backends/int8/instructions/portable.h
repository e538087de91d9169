// For any processor. The other headers of instructions define the same names.
typedef struct __attribute__((may_alias)) { Term term[GROUP]; } Terms;
typedef const Weight *Weights;
typedef struct { int32_t lane[CHANNEL_LANES]; } Channels;

INLINE Terms load_terms(const int8_t *inputs) {
  Terms terms;
  for (int i = 0; i < GROUP; i++) terms.term[i] = (Term)(inputs[i] + TERM_OFFSET);
  return terms;
}

INLINE Weights load_filter(const Weight *weights) { return weights; }

INLINE int32_t dot(int32_t sum, Terms terms, Weights weights) {
  for (int i = 0; i < GROUP; i++) sum += terms.term[i] * weights[i];
#if defined(__thumb__) && !defined(__thumb2__)
  __asm__ volatile("" : "+l"(sum));  // or the products are reordered, and spill
#endif
  return sum;
}

INLINE Channels load_channels(const int32_t *bias) {
  Channels sums;
  for (int lane = 0; lane < CHANNEL_LANES; lane++) sums.lane[lane] = bias[lane];
  return sums;
}

INLINE Channels multiply_add(Channels sums, const int8_t *inputs, const ChannelWeight *weights) {
  for (int lane = 0; lane < CHANNEL_LANES; lane++) sums.lane[lane] += inputs[lane] * weights[lane];
  return sums;
}

INLINE void store_channels(int8_t *result, Channels sums, const int32_t *factors, Rounding rounding, int count) {
  for (int lane = 0; lane < CHANNEL_LANES && lane < count; lane++) {
    result[lane] = requantize_lane(sums.lane[lane], factors, lane, CHANNEL_LANES, rounding);
  }
}

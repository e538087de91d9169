// For any processor, lane by lane. The other headers of vector instructions define the same names.

// As many inputs as fill a vector with terms, shorts or sums.
INLINE Sums load_terms(const int8_t *inputs) {
  Term terms[TERMS];
  for (int i = 0; i < TERMS; i++) terms[i] = (Term)(inputs[i] + TERM_OFFSET);
  return load(terms);
}

INLINE Shorts load_shorts(const int8_t *inputs) {
  int16_t shorts[2 * LANES];
  for (int i = 0; i < 2 * LANES; i++) shorts[i] = inputs[i];
  return (Shorts)load(shorts);
}

INLINE Sums load_sums(const int8_t *inputs) {
  int32_t sums[LANES];
  for (int i = 0; i < LANES; i++) sums[i] = inputs[i];
  return load(sums);
}

// Stores the first term of each of GROUP vectors, then the second of each, and so on.
INLINE void store_interleaved(Term *to, const Sums *vectors) {
  Term terms[GROUP][TERMS];
  memcpy(terms, vectors, sizeof terms);
  for (int i = 0; i < GROUP * TERMS; i++) to[i] = terms[i % GROUP][i / GROUP];
}

// Adds the products of each lane's GROUP terms and weights, or of its two shorts, to its sum.
#define DEFINE_DOT(name, First, Second) \
  INLINE Sums name(Sums sums, Sums first, Sums second) { \
    enum { EACH = 4 / sizeof(First) }; \
    First a[LANES * EACH]; \
    Second b[LANES * EACH]; \
    uint32_t totals[LANES] = {0}; \
    store(a, first), store(b, second); \
    for (int i = 0; i < LANES * EACH; i++) totals[i / EACH] += (uint32_t)(a[i] * b[i]); \
    return (Sums)((Words)sums + (Words)load(totals)); \
  }
DEFINE_DOT(dot, Term, Weight)
DEFINE_DOT(dot_shorts, int16_t, int16_t)

// The upper halves of the products of `sums << rounding.left`.
INLINE Sums multiply_high(Sums sums, Sums multipliers, Rounding rounding) {
  for (int i = 0; i < LANES; i++) sums[i] = multiply_high_add((int32_t)((uint32_t)sums[i] << rounding.left), multipliers[i], 0, rounds_twice(rounding));
  return sums;
}

// Saturates four vectors, in their order.
INLINE Bytes narrow(const Sums *sums) {
  int8_t bytes[BYTES];
  for (int i = 0; i < BYTES; i++) bytes[i] = saturate(sums[i / LANES][i % LANES], INT8_MIN, INT8_MAX);
  return (Bytes)load(bytes);
}

INLINE Sums larger_sums(Sums a, Sums b) { return (Sums)((a > b) & (a ^ b)) ^ b; }
INLINE Bytes larger(Bytes a, Bytes b) { return (Bytes)((a > b) & (a ^ b)) ^ b; }
INLINE Bytes smaller(Bytes a, Bytes b) { return (Bytes)((a < b) & (a ^ b)) ^ b; }

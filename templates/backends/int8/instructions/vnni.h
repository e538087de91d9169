// VPDPBUSD adds four products of an unsigned and a signed byte to each of 16 sums.
#include <immintrin.h>

INLINE Sums load_terms(const int8_t *inputs) { return (Sums)((Bytes)load(inputs) ^ INT8_MIN); }
INLINE Shorts load_shorts(const int8_t *inputs) { return (Shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)inputs)); }
INLINE Sums load_sums(const int8_t *inputs) { return (Sums)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)inputs)); }

// Packing and unpacking keep to each quarter of a vector. This transposes the 4x4 words to make up for it.
INLINE __m512i across_quarters(__m512i v) {
  return _mm512_permutexvar_epi32((__m512i)(Sums){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}, v);
}

INLINE void store_interleaved(Term *to, const Sums *vectors) {
  const __m512i a = across_quarters((__m512i)vectors[0]), b = across_quarters((__m512i)vectors[1]);
  const __m512i c = across_quarters((__m512i)vectors[2]), d = across_quarters((__m512i)vectors[3]);
  store(to, (Sums)_mm512_unpacklo_epi16(_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d)));
  store(to + TERMS, (Sums)_mm512_unpackhi_epi16(_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d)));
  store(to + 2 * TERMS, (Sums)_mm512_unpacklo_epi16(_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d)));
  store(to + 3 * TERMS, (Sums)_mm512_unpackhi_epi16(_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d)));
}

// With the intrinsics, gcc copies each sum to another register and back.
INLINE Sums dot(Sums sums, Sums terms, Sums weights) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(terms), "v"(weights));
  return sums;
}

INLINE Sums dot_shorts(Sums sums, Sums terms, Sums weights) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(terms), "v"(weights));
  return sums;
}

INLINE Sums multiply_high(Sums sums, Sums multipliers, Rounding rounding) {
  const __m512i a = (__m512i)((Words)sums << rounding.left), b = (__m512i)multipliers;
  const __m512i half = _mm512_set1_epi64(rounds_twice(rounding) ? 0x80000000 : 0);
  const __m512i even = _mm512_mul_epi32(a, b) + half;
  const __m512i odd = _mm512_mul_epi32(_mm512_shuffle_epi32(a, _MM_PERM_DDBB), _mm512_shuffle_epi32(b, _MM_PERM_DDBB)) + half;
  return (Sums)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
}

INLINE Bytes narrow(const Sums *sums) {
  const __m512i low = _mm512_packs_epi32((__m512i)sums[0], (__m512i)sums[1]);
  return (Bytes)across_quarters(_mm512_packs_epi16(low, _mm512_packs_epi32((__m512i)sums[2], (__m512i)sums[3])));
}

INLINE Sums larger_sums(Sums a, Sums b) { return (Sums)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Bytes larger(Bytes a, Bytes b) { return (Bytes)_mm512_max_epi8((__m512i)a, (__m512i)b); }
INLINE Bytes smaller(Bytes a, Bytes b) { return (Bytes)_mm512_min_epi8((__m512i)a, (__m512i)b); }

#define STORE_MASKED(to, bytes, first, count) \
  _mm512_mask_storeu_epi8((void *)((uintptr_t)(to) - (uintptr_t)(first)), ~0ULL >> (64 - (count)) << (first), (__m512i)(bytes))

#ifdef __AVX512VBMI__
#define LOOK_UP(table, bytes) (Bytes)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)(bytes)), \
    _mm512_permutex2var_epi8((__m512i)load((table) + 128), (__m512i)(bytes), (__m512i)load((table) + 192)), \
    _mm512_permutex2var_epi8((__m512i)load(table), (__m512i)(bytes), (__m512i)load((table) + 64)))
#endif

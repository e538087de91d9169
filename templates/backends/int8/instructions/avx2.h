// VPMADDWD multiplies 16-bit pairs. Its twin for bytes saturates, which would change the results.
#include <immintrin.h>

INLINE Shorts load_shorts(const int8_t *inputs) { return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)inputs)); }
INLINE Sums load_terms(const int8_t *inputs) { return (Sums)load_shorts(inputs); }
INLINE Sums load_sums(const int8_t *inputs) { return (Sums)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)inputs)); }

INLINE void store_interleaved(Term *to, const Sums *vectors) {
  const __m256i a = _mm256_permute4x64_epi64((__m256i)vectors[0], 0xD8), b = _mm256_permute4x64_epi64((__m256i)vectors[1], 0xD8);
  store(to, (Sums)_mm256_unpacklo_epi16(a, b));
  store(to + TERMS, (Sums)_mm256_unpackhi_epi16(a, b));
}

INLINE Sums dot(Sums sums, Sums terms, Sums weights) {
#ifdef __AVXVNNI__
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(terms), "x"(weights));
#else
  const __m256i products = _mm256_madd_epi16((__m256i)terms, (__m256i)weights);
  __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));  // with the intrinsic, gcc copies each sum
#endif
  return sums;
}
#define dot_shorts dot

INLINE Sums multiply_high(Sums sums, Sums multipliers, Rounding rounding) {
  const __m256i a = (__m256i)((Words)sums << rounding.left), b = (__m256i)multipliers;
  const __m256i half = _mm256_set1_epi64x(rounds_twice(rounding) ? 0x80000000 : 0);
  const __m256i even = _mm256_srli_epi64(_mm256_mul_epi32(a, b) + half, 32);
  const __m256i odd = _mm256_mul_epi32(_mm256_srli_epi64(a, 32), _mm256_srli_epi64(b, 32)) + half;
  return (Sums)_mm256_blend_epi32(even, odd, 0xAA);
}

INLINE Bytes narrow(const Sums *sums) {
  const __m256i low = _mm256_packs_epi32((__m256i)sums[0], (__m256i)sums[1]);
  const __m256i bytes = _mm256_packs_epi16(low, _mm256_packs_epi32((__m256i)sums[2], (__m256i)sums[3]));
  return (Bytes)_mm256_permutevar8x32_epi32(bytes, (__m256i)(Sums){0, 4, 1, 5, 2, 6, 3, 7});
}

INLINE Sums larger_sums(Sums a, Sums b) { return (Sums)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Bytes larger(Bytes a, Bytes b) { return (Bytes)_mm256_max_epi8((__m256i)a, (__m256i)b); }
INLINE Bytes smaller(Bytes a, Bytes b) { return (Bytes)_mm256_min_epi8((__m256i)a, (__m256i)b); }

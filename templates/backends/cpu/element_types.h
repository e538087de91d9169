// Element types other than `real`. Kernels compute in reals, and each type has load_TYPE, store_TYPE, which writes the
// first `lanes` lanes, and round_to_TYPE, which gives the reals that a store and a load would.
#define VECTOR(type, lanes) type __attribute__((vector_size(sizeof(type) * lanes), aligned(sizeof(type)), may_alias))
typedef uint16_t bfloat16;  // the upper half of a float
typedef VECTOR(uint8_t, LANES) uint8_vec;
typedef VECTOR(uint16_t, LANES) uint16_vec;
typedef VECTOR(int32_t, LANES) int32_vec;
typedef VECTOR(uint32_t, LANES) uint32_vec;
typedef VECTOR(float, LANES) float32_vec;
typedef VECTOR(double, LANES) float64_vec;

#define STORE_LANES(to, v, lanes)                                \
  do {                                                           \
    const __auto_type stored = (v);                              \
    if (lanes == LANES) memcpy(to, &stored, LANES * sizeof *to); \
    else store_pieces(to, &stored, lanes, (int)sizeof *to);      \
  } while (0)

// gcc does not find x86's instructions that widen and narrow integers, and goes lane by lane from 8 bits to 32.
#if defined(__SSE2__) && REAL_BYTES == 4 && LANES > 1 && !defined(__clang__)
#define GCC_X86_FLOATS
#endif
#if defined(GCC_X86_FLOATS) && defined(AVX_VECTORS) && defined(__AVX2__)
#define WIDENED(from, type, size) \
  ({ mask wide; __asm__("vpmovzx" size "d {%1, %0|%0, %1}" : "=v"(wide) : "m"(*(const type *)from)); wide; })
#else
#define WIDENED(from, type, size) \
  ({ const uint16_vec half = CONVERT(*(const type *)from, uint16_vec); CONVERT(half, mask); })
#endif
INLINE mask widen_uint8(const uint8_t *from) { return WIDENED(from, uint8_vec, "b"); }
INLINE mask widen_uint16(const uint16_t *from) { return WIDENED(from, uint16_vec, "w"); }

INLINE void narrow_uint8(uint8_t *to, mask m, int lanes) {
#if defined(GCC_X86_FLOATS) && defined(AVX512_VECTORS)
  __builtin_ia32_pmovdb512mem_mask((void *)to, m, (unsigned short)((1u << lanes) - 1));
#elif defined(GCC_X86_FLOATS) && LANES <= 8
  const union { mask all; int __attribute__((vector_size(16))) halves[LANES / 4]; } parts = {m};
  const __auto_type words = __builtin_ia32_packssdw128(parts.halves[0], parts.halves[LANES / 4 - 1]);
  STORE_LANES(to, __builtin_ia32_packuswb128(words, words), lanes);
#else
  const uint16_vec half = CONVERT(m, uint16_vec);
  STORE_LANES(to, CONVERT(half, uint8_vec), lanes);
#endif
}

INLINE void narrow_uint16(uint16_t *to, mask m, int lanes) {
#if defined(GCC_X86_FLOATS) && defined(AVX512_VECTORS)
  __builtin_ia32_pmovdw512mem_mask((void *)to, m, (unsigned short)((1u << lanes) - 1));
#elif defined(GCC_X86_FLOATS) && defined(__SSE4_1__) && LANES == 4
  STORE_LANES(to, __builtin_ia32_packusdw128(m, m), lanes);
#else
  STORE_LANES(to, CONVERT(m, uint16_vec), lanes);
#endif
}

INLINE mask widen_int32(const int32_t *from) { return CONVERT(*(const int32_vec *)from, mask); }
INLINE void narrow_int32(int32_t *to, mask m, int lanes) { STORE_LANES(to, CONVERT(m, int32_vec), lanes); }
INLINE void store_integers(int32_t *to, mask m) { narrow_int32(to, m, LANES); }

// To the nearest integer from `low` to `high`, with ties to even. A NaN gives 0.
INLINE vec round_within(vec x, real low, real high) {
  const real integral = (real)(REAL_BYTES == 4 ? 0x1p23 : 0x1p52);  // from here on, all reals are integers
  x = choose(x == x, clamp_max(clamp_min(x, splat(low)), splat(high)), splat(0));
  const vec rounder = choose(x < 0, splat(-integral), splat(integral));
  return choose(x * x < integral * integral, x + rounder - rounder, x);
}

// Stores take values that are integers already.
#define INTEGER_TYPE(name, low, high)                                                                  \
  INLINE vec load_##name(const name##_t *from) { return CONVERT(HIDDEN(widen_##name(from)), vec); }    \
  INLINE void store_##name(name##_t *to, vec v, int lanes) { narrow_##name(to, truncated(v), lanes); } \
  INLINE vec round_to_##name(vec x) { return round_within(x, low, high); }
INTEGER_TYPE(uint8, 0, 255)
INTEGER_TYPE(uint16, 0, 65535)
INTEGER_TYPE(int32, -0x1p31f, (real)(REAL_BYTES == 4 ? 0x1p31 - 128 : 0x1p31 - 1))

// To the nearest, with ties to even, in each lane's upper half. A NaN stays one.
INLINE uint32_vec rounded_bits(vec x) {
  const uint32_vec bits = (uint32_vec)CONVERT(x, float32_vec);
  return (bits + 0x7fff + (bits >> 16 & 1)) | CONVERT(x != x, uint32_vec);
}
INLINE mask bfloat16_bits(vec x) { return CONVERT(rounded_bits(x) >> 16, mask); }
INLINE vec from_bfloat16_bits(mask bits) { return CONVERT((float32_vec)(CONVERT(bits, uint32_vec) << 16), vec); }
#if defined(GCC_X86_FLOATS) && LANES == 4
typedef uint16_t uint16x8 __attribute__((vector_size(16)));
INLINE vec load_bfloat16(const bfloat16 *from) {
  uint64_t all;
  memcpy(&all, from, sizeof all);
  const uint64_t __attribute__((vector_size(16))) four = {all, 0};
  return (vec)__builtin_shuffle((uint16x8){0}, (uint16x8)four, (uint16x8){0, 8, 1, 9, 2, 10, 3, 11});
}
#elif defined(GCC_X86_FLOATS) && defined(__AVX2__) && LANES == 8
// One shuffle widens and shifts, as the broadcast is a plain load.
typedef char int8x32 __attribute__((vector_size(32)));
#define WORD(i) 2 * (i), 2 * (i) + 1
#define ODD_WORDS WORD(1), WORD(3), WORD(5), WORD(7)
#define UPPER_HALF(i) -1, -1, WORD(i)
INLINE vec load_bfloat16(const bfloat16 *from) {
  int8x32 both;
  __asm__("vbroadcasti128 {%1, %0|%0, %1}" : "=x"(both) : "m"(*(const uint16_vec *)from));
  return (vec)__builtin_ia32_pshufb256(both, (int8x32){EACH_LANE(UPPER_HALF)});
}
#elif defined(GCC_X86_FLOATS) && defined(AVX512_VECTORS) && defined(__AVX512BW__)
typedef short int16x32 __attribute__((vector_size(64)));
#define UPPER_HALF(i) 0, i
INLINE vec load_bfloat16(const bfloat16 *from) {
  int16x32 words;
  __asm__("vmovdqu16 {%1, %t0|%t0, %1}" : "=v"(words) : "m"(*(const uint16_vec *)from));
  return (vec)__builtin_ia32_permvarhi512_mask(words, (int16x32){EACH_LANE(UPPER_HALF)}, (int16x32){0}, 0xaaaaaaaa);
}
#else
INLINE vec load_bfloat16(const bfloat16 *from) { return from_bfloat16_bits(widen_uint16(from)); }
#endif
#if defined(AVX512_VECTORS) && defined(__AVX512BF16__) && REAL_BYTES == 4
typedef short bfloat16_vec __attribute__((vector_size(32)));
INLINE bfloat16_vec to_bfloat16(vec x) {
  bfloat16_vec rounded;
  __asm__("vcvtneps2bf16 {%1, %0|%0, %1}" : "=v"(rounded) : "v"(x));
  return rounded;
}
INLINE void store_bfloat16(bfloat16 *to, vec v, int lanes) {
  if (__builtin_constant_p(lanes) && lanes == LANES) *(uint16_vec *)to = (uint16_vec)to_bfloat16(v);
  else __builtin_ia32_storedquhi256_mask((void *)to, to_bfloat16(v), (1u << lanes) - 1);
}
INLINE vec round_to_bfloat16(vec x) {
  mask wide;
  __asm__("vpmovzxwd {%1, %0|%0, %1}" : "=v"(wide) : "v"(to_bfloat16(x)));
  return from_bfloat16_bits(wide);
}
#elif defined(GCC_X86_FLOATS) && defined(__AVX2__) && LANES == 8
INLINE void store_bfloat16(bfloat16 *to, vec v, int lanes) {
  typedef long long int64x4 __attribute__((vector_size(32)));
  const int8x32 upper_halves = {ODD_WORDS, ODD_WORDS, ODD_WORDS, ODD_WORDS};
  const int64x4 quarters = (int64x4)__builtin_ia32_pshufb256((int8x32)rounded_bits(v), upper_halves);
  STORE_LANES(to, __builtin_ia32_permdi256(quarters, 8), lanes);
}
INLINE vec round_to_bfloat16(vec x) { return from_bfloat16_bits(bfloat16_bits(x)); }
#else
INLINE void store_bfloat16(bfloat16 *to, vec v, int lanes) { narrow_uint16(to, bfloat16_bits(v), lanes); }
INLINE vec round_to_bfloat16(vec x) { return from_bfloat16_bits(bfloat16_bits(x)); }
#endif

INLINE vec load_float64(const double *from) { return CONVERT(*(const float64_vec *)from, vec); }
INLINE void store_float64(double *to, vec v, int lanes) { STORE_LANES(to, CONVERT(v, float64_vec), lanes); }

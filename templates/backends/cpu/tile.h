// gcc keeps a vector of one lane in memory, so a sum that a loop carries is then `held` as a real.
#if LANES == 1
typedef real held;
INLINE held hold(vec v) { return v[0]; }
INLINE vec release(held x) { return (vec){x}; }
#else
typedef vec held;
INLINE held hold(vec v) { return v; }
INLINE vec release(held v) { return v; }
#endif

// Multiply-adds that stay in their order. gcc otherwise loads many factors ahead, and spills sums to make room.
#if defined(GCC_HELIUM)
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfma.f32 %q0, %q1, %q2" : "+w"(sum) : "w"(b), "w"(a))
#define ADD_SCALED(sum, a, b) __asm__ volatile("vfma.f32 %q0, %q1, %2" : "+w"(sum) : "w"(b), "r"(a))
#elif defined(__arm__) && defined(__ARM_FP) && defined(__ARM_FEATURE_FMA) && LANES == 1 && REAL_BYTES == 4
#define ADD_PRODUCT(sum, a, b) ADD_SCALED(sum, hold(a), b)
#define ADD_SCALED(sum, a, b) __asm__ volatile("vfma.f32 %0, %1, %2" : "+t"(sum) : "t"(a), "t"(hold(b)))
#else
#define ADD_PRODUCT(sum, a, b) ((sum) += hold(a) * hold(b))
#define ADD_SCALED(sum, a, b) ((sum) += (a) * hold(b))
#endif

// A kernel's register tile: TILE_ROWS x TILE_COLUMNS scalars times TILE_VECTORS vectors.
#define FOR_TILE(i, j, v)                        \
  UNROLL for (long i = 0; i < TILE_ROWS; i++)    \
  UNROLL for (long j = 0; j < TILE_COLUMNS; j++) \
  UNROLL for (long v = 0; v < TILE_VECTORS; v++)
#define TILE(type, name) type name[TILE_ROWS][TILE_COLUMNS][TILE_VECTORS]
#define ZERO_TILE(type, sums) TILE(type, sums); FOR_TILE(i, j, v) sums[i][j][v] = (type){0}
// Loops index a copy, so that `sums` stays in registers.
#define SPILL_TILE(tile, sums) TILE(vec, tile); FOR_TILE(i, j, v) tile[i][j][v] = release(sums[i][j][v])

// A load that stays one load. gcc otherwise repeats it inside every multiply-add that uses the value.
INLINE vec load_once(const real *from) {
  vec v = load(from);
#ifdef AVX_VECTORS
  __asm__("" : "+v"(v));
#endif
  return v;
}

// Adds one term to each sum: the outer product of the scalars at `a` and the vectors at `b`.
#define MULTIPLY_ADD(sums, a, row_stride, column_stride, b)                                             \
  do {                                                                                                  \
    FORGET(a);                                                                                          \
    vec factors[TILE_VECTORS];                                                                          \
    UNROLL for (long v = 0; v < TILE_VECTORS; v++) factors[v] = load_once(b + v * LANES);               \
    FOR_TILE(i, j, v) ADD_SCALED(sums[i][j][v], a[i * (row_stride) + j * (column_stride)], factors[v]); \
  } while (0)

// A scalar that is not finite shows in every lane of its sums, so testing one lane is enough.
#define TILE_IS_NOT_FINITE(sums)                          \
  ({                                                      \
    vec probe = splat(0);                                 \
    FOR_TILE(i, j, v) if (v == 0) probe += sums[i][j][v]; \
    __builtin_expect(!__builtin_isfinite(probe[0]), 0);   \
  })

// The same step for tap `tap` of a folded kernel, where lanes hold the filters of neighbouring pixels. Each lane takes
// only its own pixel's taps. `filters`, `taps` and `stride` are those of the convolution before folding.
#define MULTIPLY_ADD_UNFOLDED(tile, a, row_stride, column_stride, b, tap, first_lane, filters, taps, stride)     \
  NO_UNROLL for (long n = 0; n < TILE_ROWS * TILE_COLUMNS * TILE_VECTORS; n++) {                                 \
    const long i = n / (TILE_COLUMNS * TILE_VECTORS), j = n / TILE_VECTORS % TILE_COLUMNS, v = n % TILE_VECTORS; \
    const vec neighbour = CONVERT(quotient(lane_numbers() + (real)((first_lane) + v * LANES), filters), vec);    \
    const vec own_tap = (real)(tap) - neighbour * (real)(stride);                                                \
    const vec scalar = choose(own_tap < (real)(taps), splat(a[i * (row_stride) + j * (column_stride)]), splat(0)); \
    tile[i][j][v] += choose(own_tap < 0, splat(0), scalar) * load(b + v * LANES);                                \
  }

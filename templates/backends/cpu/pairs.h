// Products of 16-bit factors. Two terms' factors make a pair, with the first in the low half. A pair is as large as a
// real, and is copied, padded and packed as one. One instruction adds both products of two pairs to a 32-bit sum.
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES)));
#ifdef __clang__
#define SHUFFLE_HALVES(a, b, sources) (vec)__builtin_shufflevector(a, b, EACH_LANE(sources))
#else
#define SHUFFLE_HALVES(a, b, sources) (vec)__builtin_shuffle(a, b, (halves){EACH_LANE(sources)})
#endif

// From the low halves of the lanes: a0 b0 a1 b1 ...
INLINE vec pair_lanes(mask a, mask b) { return (vec)(((uint32_vec)a & 0xffff) | (uint32_vec)b << 16); }

// From the low halves of the lanes: a0 a1 ... b0 b1 ...
#define LOW_HALVES(i) 4 * (i), 4 * (i) + 2
INLINE vec pair_neighbours(mask a, mask b) { return SHUFFLE_HALVES((halves)a, (halves)b, LOW_HALVES); }

// Rounded to bfloat16, and paired likewise.
INLINE vec bfloat16_neighbours(vec a, vec b) {
#if defined(AVX512_VECTORS) && defined(__AVX512BF16__)
  return X86("vcvtne2ps2bf16", b, a);
#else
  return pair_neighbours(bfloat16_bits(a), bfloat16_bits(b));
#endif
}

#define ZIPPED_HALVES(i) (i), (i) + LANES
INLINE vec bfloat16_lanes(vec a, vec b) {
#if defined(AVX512_VECTORS) && defined(__AVX512BF16__)
  const halves both = (halves)bfloat16_neighbours(a, b);
  return SHUFFLE_HALVES(both, both, ZIPPED_HALVES);
#else
  return pair_lanes(bfloat16_bits(a), bfloat16_bits(b));
#endif
}

INLINE void clear_bfloat16(bfloat16 *to, long size) { memset(to, 0, size * sizeof *to); }
INLINE void copy_bfloat16(bfloat16 *to, const bfloat16 *from, long size) {
  const long whole = size - size % (2 * LANES);
  for (long i = 0; i < whole; i += 2 * LANES) memcpy(to + i, from + i, VECTOR_BYTES);
  memcpy(to + whole, from + whole, (size - whole) * sizeof *to);
}

#define ACCUMULATED(instruction, registers, sums, a, b) \
  ({ __asm__(instruction " {%2, %1, %0|%0, %1, %2}" : "+" registers(sums) : registers(a), registers(b)); sums; })

// Plans use these only where the processor has the instruction. The plain forms let any processor test those plans.
INLINE vec dot_bfloat16(vec sums, vec a, vec b) {
#if defined(AVX512_VECTORS) && defined(__AVX512BF16__)
  return ACCUMULATED("vdpbf16ps", "v", sums, a, b);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && VECTOR_BYTES == 16
  __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
#else
  const uint32_vec x = (uint32_vec)a, y = (uint32_vec)b;
  return sums + (vec)(x << 16) * (vec)(y << 16) + (vec)(x & 0xffff0000) * (vec)(y & 0xffff0000);
#endif
}

// The sums are int32. gcc copies each to and fro unless its type is that of the factors.
INLINE vec dot_int16(vec sums, vec a, vec b) {
#if defined(AVX512_VECTORS) && defined(__AVX512VNNI__)
  return ACCUMULATED("vpdpwssd", "v", sums, a, b);
#elif defined(__AVXVNNI__) && VECTOR_BYTES == 32
  return ACCUMULATED("%{vex%} vpdpwssd", "x", sums, a, b);
#elif defined(AVX512_VECTORS) && defined(__AVX512BW__) || defined(__AVX2__) && VECTOR_BYTES == 32
  const vec products = X86("vpmaddwd", a, b);
  return X86("vpaddd", sums, products);
#else
  const int32_vec x = (int32_vec)((uint32_vec)a << 16) >> 16, y = (int32_vec)((uint32_vec)b << 16) >> 16;
  return (vec)((uint32_vec)sums + (uint32_vec)(x * y) + (uint32_vec)(((mask)a >> 16) * ((mask)b >> 16)));
#endif
}

// As MULTIPLY_ADD, on pairs.
#define DOT(dot, sums, a, row_stride, column_stride, b)                                   \
  do {                                                                                    \
    FORGET(a);                                                                            \
    vec factors[TILE_VECTORS];                                                            \
    UNROLL for (long v = 0; v < TILE_VECTORS; v++) factors[v] = load_once(b + v * LANES); \
    FOR_TILE(i, j, v) {                                                                   \
      int32_t pair;                                                                       \
      memcpy(&pair, a + i * (row_stride) + j * (column_stride), sizeof pair);             \
      sums[i][j][v] = dot(sums[i][j][v], (vec)((mask){0} + pair), factors[v]);            \
    }                                                                                     \
  } while (0)
#define DOT_BFLOAT16(...) DOT(dot_bfloat16, __VA_ARGS__)
#define DOT_INT16(...) DOT(dot_int16, __VA_ARGS__)

// The factors of each sum are scaled to the Euclidean norm INT16_NORM, and rounded. So each fits int16, and by the
// Cauchy-Schwarz inequality no sum, nor any part of one, comes near 2^31. A norm that is not finite makes the scale so.
#define LEAST_NORM 0x1p-110f  // so that scales are not denormal

// Adding this leaves the nearest integer in the low bits.
INLINE mask to_int16(vec x, vec multiplier) { return (mask)(x * multiplier + 0x1.8p23f); }
INLINE vec from_int32(vec sums, real scale, vec scales) { return CONVERT((mask)sums, vec) * scale * scales; }

// Gives the multipliers for factors with these norms, and stores the scales that undo them.
INLINE vec int16_multipliers(vec norms, real *scales) {
  const vec scale = clamp_min(norms, splat(LEAST_NORM)) * (1 / INT16_NORM);
  store(scales, scale);
  return 1 / scale;
}

// The same for the points of transformed weights, which were at most 1. The least norm lies above what the squares of
// tiny weights lose, and above the transform's own rounding errors.
static __attribute__((noinline, unused)) void point_multipliers(vec *multipliers, const vec *squares, long points,
                                                                real *scales, long stride) {
  vec least = splat(0x1p-114f);
  for (long i = 0; i < points; i++) least += squares[i] * 0x1p-24f;
  for (long i = 0; i < points; i++)
    multipliers[i] = int16_multipliers(sqrt_of(squares[i] + least), scales + i * stride);
}

// Squares of very small or large factors leave a float's range. They are then summed again, at this gain.
INLINE vec gain_for(vec squares) {
  return choose(squares < 0x1p-90f, splat(0x1p80f), choose(squares > 0x1p100f, splat(0x1p-70f), splat(1)));
}

INLINE int is_out_of_range(vec squares) {
  const vec gain = gain_for(squares);
#ifdef AVX512_VECTORS
  return __builtin_ia32_cmpps512_mask(gain, splat(1), 4, 0xffff, 4) != 0;  // whether any lane is not equal
#else
  return max_of_lanes(choose(gain == 1, splat(0), splat(1))) > 0;
#endif
}

INLINE vec column_squares(const real *from, long rows, long stride, vec gain) {
  vec sums[4] = {{0}};
  long row = 0;
  for (; row + 4 <= rows; row += 4) {
    UNROLL for (int i = 0; i < 4; i++) {
      const vec x = load(from + (row + i) * stride) * gain;
      sums[i] += x * x;
    }
  }
  for (; row < rows; row++) {
    const vec x = load(from + row * stride) * gain;
    sums[0] += x * x;
  }
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

INLINE vec column_norms(const real *from, long rows, long stride) {
  const vec squares = column_squares(from, rows, stride, splat(1)), gain = gain_for(squares);
  return is_out_of_range(squares) ? sqrt_of(column_squares(from, rows, stride, gain)) / gain : sqrt_of(squares);
}

// Rounds a matrix to int16 in place, with a scale for each column. Rows 2k and 2k + 1 become row k of pairs.
static __attribute__((noinline, unused)) void quantize_columns(real *matrix, long rows, long columns, long stride,
                                                               real *scales) {
  for (long c = 0; c < columns; c += LANES) {
    const vec multiplier = int16_multipliers(column_norms(matrix + c, rows, stride), scales + c);
    const real *x = matrix + c;
    real *pairs = matrix + c;
    UNROLL_FEW for (long k = 0; k < rows / 2; k++, x += 2 * stride, pairs += stride)
      store(pairs, pair_lanes(to_int16(load(x), multiplier), to_int16(load(x + stride), multiplier)));
    if (rows % 2) store(pairs, pair_lanes(to_int16(load(x), multiplier), (mask){0}));
  }
}

// Lane i has the sum of the squares in row i, times the square of gains[i]. Lanes without a row have 1 or more.
INLINE vec row_squares(const real *from, int rows, long columns, long stride, vec gains) {
  vec sums[LANES];
  UNROLL for (int i = 0; i < LANES; i++) sums[i] = splat(i >= rows);
  NO_UNROLL for (long c = 0; c < columns; c += LANES) {
    UNROLL for (int i = 0; i < LANES; i++) {
      if (i >= rows) continue;
      const vec x = first_lanes(load(from + i * stride + c), lanes_at(c, columns), 0) * gains[i];
      sums[i] += x * x;
    }
  }
  UNROLL for (int left = LANES / 2; left > 0; left /= 2) {
    UNROLL for (int i = 0; i < left; i++)
      sums[i] = zip_low(sums[i], sums[i + left]) + zip_high(sums[i], sums[i + left]);
  }
  return sums[0];
}

static __attribute__((noinline, unused)) vec rescaled_row_norms(const real *from, int rows, long columns, long stride,
                                                                vec gains) {
  return sqrt_of(row_squares(from, rows, columns, stride, gains)) / gains;
}

// Rounds a matrix to int16, with a scale for each row, into pairs of neighbours. It writes whole vectors of both.
INLINE void quantize_rows(const real *from, int rows, long columns, long stride, real *to, long to_stride,
                          real *scales) {
  real multipliers[rows + LANES];
  UNROLL for (int first = 0; first < rows; first += LANES) {
    const real *part = from + first * stride;
    const vec squares = row_squares(part, rows - first, columns, stride, splat(1));
    const vec norms = is_out_of_range(squares)
                          ? rescaled_row_norms(part, rows - first, columns, stride, gain_for(squares))
                          : sqrt_of(squares);
    store(multipliers + first, int16_multipliers(norms, scales + first));
  }
  UNROLL_FEW for (int row = 0; row < rows; row++, from += stride, to += to_stride) {
    const vec multiplier = splat(multipliers[row]);
    UNROLL_FEW for (long c = 0; c < columns; c += 2 * LANES) {  // an odd column's partner meets a weight of zero
      const mask low = to_int16(load(from + c), multiplier);
      store(to + c / 2, pair_neighbours(low, c + LANES < columns ? to_int16(load(from + c + LANES), multiplier) : low));
    }
  }
}

// Vectors of LANES reals. Loads may read past the end of a tensor, into the workspace; those
// lanes hold anything, and are never stored or summed.
#define LANES (VECTOR_BYTES / REAL_BYTES)
#ifdef __clang__
#define UNROLL_FEW
#else
#define UNROLL_FEW UNROLL_BY(4)
#endif

#if defined(__AVX512F__) && VECTOR_BYTES == 64
#define AVX512_VECTORS
#endif
#if defined(AVX512_VECTORS) || defined(__AVX__) && VECTOR_BYTES == 32
#define AVX_VECTORS
#define X86(instruction, a, b) \
  ({ vec y; __asm__(instruction " {%2, %1, %0|%0, %1, %2}" : "=v"(y) : "v"(a), "v"(b)); y; })
#endif
// gcc neither fuses Helium's multiply-adds nor compares its vectors, unless it may ignore NaN.
#if defined(__ARM_FEATURE_MVE) && __ARM_FEATURE_MVE & 2 && !defined(__clang__) && VECTOR_BYTES == 16 && REAL_BYTES == 4
#define GCC_HELIUM
#endif

#if REAL_BYTES == 4
typedef float real;
typedef int integer;  // not int32_t, which some libraries make a long: comparisons give ints
#else
typedef double real;
typedef int64_t integer;
#endif
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef integer mask __attribute__((vector_size(VECTOR_BYTES)));  // what comparing vectors gives
typedef real loose_vec __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES), may_alias));

// EACH_LANE(f) is the list f(0), f(1), ..., f(LANES - 1).
#define LIST_2(f, i) f(i), f(i + 1)
#define LIST_4(f, i) LIST_2(f, i), LIST_2(f, i + 2)
#define LIST_8(f, i) LIST_4(f, i), LIST_4(f, i + 4)
#if LANES == 1
#define EACH_LANE(f) f(0)
#elif LANES == 2
#define EACH_LANE(f) LIST_2(f, 0)
#elif LANES == 4
#define EACH_LANE(f) LIST_4(f, 0)
#elif LANES == 8
#define EACH_LANE(f) LIST_8(f, 0)
#else
#define EACH_LANE(f) LIST_8(f, 0), LIST_8(f, 8)
#endif

// Converts each lane of `v` to the element type of the vector type `to`.
#if defined(__clang__) || __GNUC__ >= 9
#define CONVERT(v, to) __builtin_convertvector(v, to)
#else
#define SOURCE_LANE(i) unconverted[i]
#define CONVERT(v, to) ({ const __auto_type unconverted = (v); (to){EACH_LANE(SOURCE_LANE)}; })
#endif

// Hides where a vector comes from, for Helium (Cortex-M55). There gcc 12 miscompiles a constant mask of unequal lanes,
// and two comparisons of reals that it joins into one; so join masks by nesting `choose`, not with & or |. clang 14
// miscompiles a conversion between reals and integers that it joins with a product by a power of two.
#ifndef __ARM_FEATURE_MVE
#define HIDDEN(v) (v)
#elif VECTOR_BYTES == 16 && __ARM_FEATURE_MVE & 2  // with float vectors
#define HIDDEN(v) ({ __auto_type hidden = (v); __asm__("" : "+w"(hidden)); hidden; })
#else
#define HIDDEN(v) ({ __auto_type hidden = (v); __asm__("" : "+m"(hidden)); hidden; })
#endif

INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE vec splat(real x) { return x - (vec){0}; }
INLINE vec lane_numbers(void) { return HIDDEN(((vec){EACH_LANE()})); }
#if LANES == 1  // as a vector, it would go through the stack
INLINE vec load(const real *from) { return (vec){*from}; }
INLINE void store(real *to, vec v) { *to = v[0]; }
#else
INLINE vec load(const real *from) { return *(const loose_vec *)from; }
INLINE void store(real *to, vec v) { *(loose_vec *)to = v; }
#endif
INLINE void add_to(real *to, vec v) { store(to, load(to) + v); }
// A store to an aligned vector that bypasses the caches. The atomic operation in a barrier waits for it.
INLINE void store_nontemporal(real *to, vec v) {
#if defined(AVX512_VECTORS) && defined(__clang__)
  __builtin_nontemporal_store(v, (vec *)to);
#elif defined(AVX512_VECTORS) && REAL_BYTES == 4
  __builtin_ia32_movntps512(to, v);
#else
  store(to, v);
#endif
}
INLINE void prefetch(const void *from) { __builtin_prefetch(from, 0, 2); }  // into the L2 cache
INLINE void prefetch_for_write(void *to) { __builtin_prefetch(to, 1, 3); }
INLINE vec choose(mask condition, vec yes, vec no) {
  if (LANES == 1) return (vec){condition[0] ? yes[0] : no[0]};
#ifndef __clang__
  condition = HIDDEN(condition);
#endif
  return (vec)((condition & (mask)yes) | (~condition & (mask)no));
}
INLINE mask truncated(vec x) { return CONVERT(HIDDEN(x), mask); }
INLINE mask quotient(vec small_integers, int divisor) {
  return truncated((small_integers + (real)0.5) * ((real)1 / divisor));
}
INLINE vec floor_of(vec x) {
  const vec toward_zero = CONVERT(truncated(x), vec);
  return choose(toward_zero > x, toward_zero - 1, toward_zero);
}

// A NaN in x stays, and one in the bound is ignored. x86 has an instruction for just that, which gcc does not find.
#if defined(AVX_VECTORS) && REAL_BYTES == 4
INLINE vec clamp_min(vec x, vec bound) { return X86("vmaxps", bound, x); }
INLINE vec clamp_max(vec x, vec bound) { return X86("vminps", bound, x); }
#elif defined(GCC_HELIUM)
#define TAKE_IF_GREATER(x, bound, a, b) \
  ({ __asm__("vpt.f32 gt, %q2, %q3\n\tvmovt %q0, %q1" : "+w"(x) : "w"(bound), "w"(a), "w"(b) : "p0"); x; })
INLINE vec clamp_min(vec x, vec bound) { return TAKE_IF_GREATER(x, bound, bound, x); }
INLINE vec clamp_max(vec x, vec bound) { return TAKE_IF_GREATER(x, bound, x, bound); }
#else
INLINE vec clamp_min(vec x, vec bound) { return choose(x < bound, bound, x); }
INLINE vec clamp_max(vec x, vec bound) { return choose(x > bound, bound, x); }
#endif

// A step of a max-pool. A NaN beats any number, and the first of equal cells stays the argmax.
INLINE vec max_or_nan(vec most, vec x) { return choose(x != x, x, clamp_min(most, x)); }
INLINE vec update_argmax(vec most, vec x, vec *argmax, long index, int is_first) {
  const vec raised = max_or_nan(most, x);
  *argmax = choose(is_first ? ~(mask){0} : (mask)raised != (mask)most, splat((real)index), *argmax);
  return raised;
}

// The first `lanes` lanes of v, then `filler`.
INLINE vec first_lanes(vec v, int lanes, real filler) {
#if LANES == 2  // for SSE2, gcc 12 crashes on the mask below
  if (lanes < 2) return (vec){v[0], filler};
#endif
  return lanes == LANES ? v : choose(lane_numbers() < (real)lanes, v, splat(filler));
}

// Writes fewer than LANES elements in pieces of fixed sizes, where masked stores are slow or missing.
INLINE void store_pieces(void *to, const void *from, int lanes, int bytes) {
  UNROLL for (int halvings = 1; halvings < 5; halvings++) {
    const int piece = LANES >> halvings, start = (lanes & -2 * piece) * bytes;
    if (lanes & piece) memcpy((char *)to + start, (const char *)from + start, (size_t)(piece * bytes));
  }
}

INLINE void store_first(real *to, vec v, int lanes) {
#if defined(AVX512_VECTORS) && REAL_BYTES == 4
  if (__builtin_constant_p(lanes) && lanes == LANES) store(to, v);
  else __builtin_ia32_storeups512_mask(to, v, (unsigned short)((1u << lanes) - 1));
#else
  if (lanes == LANES) store(to, v);
  else store_pieces(to, &v, lanes, REAL_BYTES);
#endif
}

// How many lanes of the vector at `start` lie within `size`.
INLINE int lanes_at(long start, long size) { return size % LANES == 0 ? LANES : (int)imin(LANES, size - start); }

// Visits `size` reals a vector at a time. A last, partial vector gets code of its own, so `lanes` is a constant.
#define FOR_VECTORS(c, lanes, size)                                                   \
  UNROLL for (int is_rest = 0; is_rest <= ((size) % LANES > 0); is_rest++)            \
  for (long lanes = is_rest ? (size) % LANES : LANES, c = is_rest ? (size) - lanes : 0; c + lanes <= (size); c += LANES)

INLINE void clear(real *to, long size) {
  for (long i = 0; i < size; i += LANES) store_first(to + i, splat(0), lanes_at(i, size));
}

INLINE void copy(real *to, const real *from, long size) {
  for (long i = 0; i < size; i += LANES) store_first(to + i, load(from + i), lanes_at(i, size));
}

// Lays per-channel values out for vectors that hold several pixels.
INLINE void repeat_channels(real *to, int size, const real *from, int channels) {
  for (int i = 0; i < size; i++) to[i] = from[i % channels];
}

// Takes a vector's worth of pixels apart into one plane for each channel, and puts them together again.
INLINE void to_planes(real *restrict planes, const real *restrict from, int channels) {
  for (int i = 0; i < LANES; i++) {
    UNROLL for (int c = 0; c < channels; c++) planes[c * LANES + i] = from[i * channels + c];
  }
}

INLINE void from_planes(real *restrict to, const real *restrict planes, int channels, int pixels) {
  if (pixels < LANES) {
    for (int i = 0; i < pixels * channels; i++) to[i] = planes[i % channels * LANES + i / channels];
    return;
  }
  for (int i = 0; i < LANES; i++) {
    UNROLL for (int c = 0; c < channels; c++) to[i * channels + c] = planes[c * LANES + i];
  }
}

// Hides a pointer's history. Compilers otherwise carry scalars from one window to the next through the
// stack, which costs more than loading them again.
#define FORGET(pointer) __asm__("" : "+r"(pointer))
#define FORGOTTEN(pointer) ({ const real *forgotten = (pointer); FORGET(forgotten); forgotten; })

// Copies between buffers that may overlap. A small C library's memmove goes byte by byte.
INLINE void move(real *to, const real *from, long size) {
  typedef struct { real all[4]; } __attribute__((may_alias)) Block;  // buffers end on a whole one
  const long blocks = ceil_div(size, 4), first = to < from ? 0 : blocks - 1, step = to < from ? 1 : -1;
  Block *target = (Block *)to + first;
  const Block *source = (const Block *)from + first;
  for (long i = 0; i < blocks; i++, target += step, source += step) {
    FORGET(target);
    *target = *source;
  }
}

// The offsets of a max-pool's cells, given their indices in a window that is `width` wide.
INLINE mask cell_offsets(vec indices, int lanes, int width, integer row_stride, integer column_stride) {
  const vec valid = first_lanes(indices, lanes, 0);
  const mask row = quotient(valid, width);
  return row * row_stride + (truncated(valid) - row * (integer)width) * column_stride;
}

// The offsets of the pixels of a row's elements from number `element` on.
INLINE mask pixel_offsets(long element, int channels, integer pixel_stride, integer first) {
  const mask pixel = quotient(lane_numbers() + (real)(element % channels), channels) + (integer)(element / channels);
  return first + pixel * pixel_stride;
}

// zip_low gives a0 b0 a1 b1 ... from the lower halves, and zip_high from the upper ones.
#define LOW_SOURCE(i) ((i) / 2 + (i) % 2 * LANES)
#define HIGH_SOURCE(i) (LOW_SOURCE(i) + LANES / 2)
#ifdef __clang__
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, EACH_LANE(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (mask){EACH_LANE(source)})
#endif
INLINE vec zip_low(vec a, vec b) { return SHUFFLE(a, b, LOW_SOURCE); }
INLINE vec zip_high(vec a, vec b) { return SHUFFLE(a, b, HIGH_SOURCE); }

// Each lane meets the one 8, 4, 2 and then 1 away. EACH_LANE takes `8 ^` as it would a function.
#define SWAPPED(v, distance) SHUFFLE(v, v, (distance) % LANES ^)
#define ACROSS_LANES(name, combine)               \
  INLINE real name(vec v) {                       \
    if (LANES > 8) v = combine(v, SWAPPED(v, 8)); \
    if (LANES > 4) v = combine(v, SWAPPED(v, 4)); \
    if (LANES > 2) v = combine(v, SWAPPED(v, 2)); \
    if (LANES > 1) v = combine(v, SWAPPED(v, 1)); \
    return v[0];                                  \
  }
INLINE vec added(vec a, vec b) { return a + b; }
ACROSS_LANES(sum_of_lanes, added)
ACROSS_LANES(max_of_lanes, clamp_min)

// Copies a block of up to LANES by LANES, so that its columns become rows. It writes whole vectors.
static __attribute__((noinline, unused)) void transpose_block(const real *from, long from_stride, int rows,
                                                              int columns, real *to, long to_stride) {
  vec block[LANES], zipped[LANES];
  UNROLL for (int i = 0; i < LANES; i++) block[i] = load(from + imin(i, rows - 1) * from_stride);
  UNROLL for (int left = LANES; left > 1; left /= 2) {
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = zip_low(block[i], block[i + LANES / 2]);
      zipped[2 * i + 1] = zip_high(block[i], block[i + LANES / 2]);
    }
    UNROLL for (int i = 0; i < LANES; i++) block[i] = zipped[i];
  }
  UNROLL for (int i = 0; i < LANES; i++)
    if (i < columns) store(to + i * to_stride, block[i]);
}

// Transposes each LANES rows of a matrix, so that a vector holds one column of them.
INLINE void transpose_rows(const real *from, long rows, long columns, real *to) {
  for (long i = 0; i < rows; i += LANES) {
    for (long j = 0; j < columns; j += LANES) {
      const int height = (int)imin(LANES, rows - i), width = lanes_at(j, columns);
      transpose_block(from + i * columns + j, columns, height, width, to + i * columns + j * LANES, LANES);
    }
  }
}

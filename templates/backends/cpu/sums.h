// A long sum within one sample. It keeps each addition's rounding error (Knuth's two-sum), so it needs no doubles.
typedef struct {
  vec sum, error;
} Compensated;

INLINE void add_compensated(Compensated *total, vec term) {
  const vec sum = total->sum + term, taken = sum - total->sum;
  total->error += (total->sum - (sum - taken)) + (term - taken);
  total->sum = sum;
}

// The error of an infinite sum is NaN.
INLINE vec compensated_sum(Compensated total) {
  return total.sum + choose(total.error == total.error, total.error, splat(0));
}

// Sums over the batch. A kernel adds up a short strip of pixels in registers, then adds that to its share's totals
// in double precision. The shares' totals are added in a fixed order, so runs repeat to the bit.
// With AVX, floats are widened by halves: gcc takes vectors that are wider than the processor's through the stack.
#if defined(AVX_VECTORS) && REAL_BYTES == 4
#define HALVES 2
typedef VECTOR(double, LANES / 2) doubles;
INLINE doubles widened(vec v, int lanes, int half) {
  const union { vec all; VECTOR(real, LANES / 2) halves[2]; } both = {first_lanes(v, lanes, 0)};
  double __attribute__((vector_size(VECTOR_BYTES))) wide;
  __asm__("vcvtps2pd {%1, %0|%0, %1}" : "=v"(wide) : "v"(both.halves[half]));
  return wide;
}
#else
#define HALVES 1
typedef float64_vec doubles;
#define widened(v, lanes, half) CONVERT(first_lanes(v, lanes, 0), doubles)
#endif
#define FOR_HALVES(half) UNROLL for (int half = 0; half < HALVES; half++)

INLINE void add_sum(double *totals, vec sum, int lanes) {
  FOR_HALVES(half) ((doubles *)totals)[half] += widened(sum, lanes, half);
}

// Squares are taken of the distance from the strip's first value: plain ones cancel where the mean is large.
typedef struct {
  vec shift, sum, squares;
  int count;
} Moments;

INLINE void gather_moments(Moments *strip, vec value) {
  if (strip->count++ == 0) strip->shift = value;
  const vec distance = value - strip->shift;
  strip->sum += distance;
  strip->squares += distance * distance;
}

// The totals of squares lie `stride` behind the sums.
INLINE void add_moments(double *totals, long stride, const Moments *strip, int lanes) {
  FOR_HALVES(half) {
    const doubles shift = widened(strip->shift, lanes, half), distances = widened(strip->sum, lanes, half);
    const doubles sum = shift * (double)strip->count + distances;
    ((doubles *)totals)[half] += sum;
    ((doubles *)(totals + stride))[half] += widened(strip->squares, lanes, half) + shift * (sum + distances);
  }
}

// The shares' `copies` of a sum, in which `fold` pixels lie side by side.
typedef struct {
  const double *first;
  int copies, channels, fold, stride;
} Totals;

// Adds up the vector of channels at `at`. Each copy holds `rows` strides.
INLINE void add_totals(float64_vec *sum, Totals totals, int at, int rows) {
  const double *copy = totals.first + at;
  for (int share = 0; share < totals.copies; share++, copy += rows * totals.stride)
    for (int pixel = 0; pixel < totals.fold; pixel++) *sum += *(const float64_vec *)(copy + pixel * totals.channels);
}

INLINE void store_total(real *result, Totals totals, int c) {
  float64_vec sum = {0};
  add_totals(&sum, totals, c, 1);
  store_first(result + c, CONVERT(sum, vec), lanes_at(c, totals.channels));
}

// `variance` may be NULL.
INLINE void store_moments(real *mean, real *variance, Totals totals, int c, int64_t count) {
  float64_vec sum = {0}, squares = {0};
  add_totals(&sum, totals, c, 2);
  add_totals(&squares, totals, totals.stride + c, 2);
  const float64_vec average = sum / (double)count, spread = squares / (double)count - average * average;
  const int lanes = lanes_at(c, totals.channels);
  store_first(mean + c, CONVERT(average, vec), lanes);
  if (variance) store_first(variance + c, clamp_min(CONVERT(spread, vec), splat(0)), lanes);
}

INLINE real sum_of_parts(const real *first, long parts, long stride) {
  real sum = *first;
  for (long part = 1; part < parts; part++) sum += first[part * stride];
  return sum;
}

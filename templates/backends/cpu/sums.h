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
INLINE vec compensated_sum(Compensated total) { return total.sum + choose(total.error == total.error, total.error, splat(0)); }

// Sums over the batch. A kernel adds up a short strip of pixels in registers, then adds that to its
// task's totals in double precision. Tasks' totals meet in a fixed order, so runs repeat to the bit.
typedef double wide __attribute__((may_alias));
typedef double wide_vec __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
#define WIDEN(v) CONVERT(v, wide_vec)

INLINE void add_sum(wide *totals, vec sum, int lanes) { *(wide_vec *)totals += WIDEN(first_lanes(sum, lanes, 0)); }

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

// The totals of squares lie `pitch` behind the sums.
INLINE void add_moments(wide *totals, long pitch, const Moments *strip, int lanes) {
  const wide_vec shift = WIDEN(first_lanes(strip->shift, lanes, 0));
  const wide_vec distances = WIDEN(first_lanes(strip->sum, lanes, 0));
  const wide_vec sum = shift * (double)strip->count + distances;
  *(wide_vec *)totals += sum;
  *(wide_vec *)(totals + pitch) += WIDEN(first_lanes(strip->squares, lanes, 0)) + shift * (sum + distances);
}

// One channel's total over all tasks, and over the `fold` pixels that shared a vector.
INLINE double grand_total(const wide *totals, long task_pitch, long channels, int fold) {
  double total = 0;
  for (int task = 0; task < TASKS; task++)
    for (int pixel = 0; pixel < fold; pixel++) total += totals[task * task_pitch + pixel * channels];
  return total;
}

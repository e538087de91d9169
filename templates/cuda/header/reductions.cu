// `x` from the lane `distance` further up the warp. All 32 lanes must call it.
SCALAR_FUNCTION real from_above(real x, int distance) { return __shfl_down_sync(0xffffffff, x, distance); }

// Each thread adds terms to an accumulator of its own, and these merge in a fixed order. There are no atomics.
struct Sum {
  real total;
  static SCALAR_FUNCTION Sum empty() { return {0}; }
  SCALAR_FUNCTION void add(real x) { total += x; }
  SCALAR_FUNCTION void merge(Sum other) { add(other.total); }
  SCALAR_FUNCTION Sum above(int distance) const { return {from_above(total, distance)}; }
};

template <class Accumulator, int COUNT>
struct Several {
  Accumulator each[COUNT];
  static SCALAR_FUNCTION Several empty() {
    Several all;
    for (int n = 0; n < COUNT; n++) all.each[n] = Accumulator::empty();
    return all;
  }
  SCALAR_FUNCTION void merge(const Several& other) {
    for (int n = 0; n < COUNT; n++) each[n].merge(other.each[n]);
  }
  SCALAR_FUNCTION Several above(int distance) const {
    Several theirs;
    for (int n = 0; n < COUNT; n++) theirs.each[n] = each[n].above(distance);
    return theirs;
  }
};

template <int COUNT>
using Sums = Several<Sum, COUNT>;

struct Peak {
  real peak;
  static SCALAR_FUNCTION Peak empty() { return {-INFINITY}; }
  SCALAR_FUNCTION void add(real x) { peak = x > peak || x != x ? x : peak; }
  SCALAR_FUNCTION void merge(Peak other) { add(other.peak); }
  SCALAR_FUNCTION Peak above(int distance) const { return {from_above(peak, distance)}; }
};

// Squares are taken about the running mean (Welford; Chan, Golub and LeVeque), so a large mean cancels nothing.
struct Moments {
  real count, mean, squares;
  static SCALAR_FUNCTION Moments empty() { return {0, 0, 0}; }
  SCALAR_FUNCTION void add(real x) { merge({1, x, 0}); }
  SCALAR_FUNCTION void merge(Moments other) {
    if (other.count == 0) return;
    const real gap = other.mean - mean, shift = gap * (other.count / (count + other.count));
    squares += other.squares + count * shift * gap;
    mean += shift;
    count += other.count;
  }
  SCALAR_FUNCTION Moments above(int distance) const {
    return {from_above(count, distance), from_above(mean, distance), from_above(squares, distance)};
  }
  SCALAR_FUNCTION real variance() const { return count == 0 ? 0 : squares / count; }
};

// In each run of END threads, merges those that lie multiples of STEP apart into the first STEP. Both are powers of
// two, END is the block's size if it is over 32, and every thread of the block must call it.
template <int STEP, int END, class Accumulator>
SCALAR_FUNCTION Accumulator merge_threads(Accumulator own) {
  for (int distance = STEP; distance < END && distance < 32; distance *= 2) own.merge(own.above(distance));
  constexpr int APART = STEP > 32 ? STEP : 32;
  if constexpr (END > APART) {
    __shared__ Accumulator posted[END];
    __syncthreads();  // an earlier call may still be reading
    posted[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x < STEP)
      for (int distance = APART; distance < END; distance += APART) own.merge(posted[threadIdx.x + distance]);
  }
  return own;
}

// Room for a pack of accumulators from each thread. All the merges of a kernel use the same.
template <int THREADS>
SCALAR_FUNCTION void* notice_board() {
  __shared__ Moments board[THREADS * 16 / sizeof(real)];
  return board;
}

// Thread t has gathered the WIDTH columns from t % LANES * WIDTH on. For each of the block's first `columns`, one
// thread calls deliver(column, merged). Threads past the last whole round of LANES are left out, but all must call it.
template <int LANES, int THREADS, class Accumulator, int WIDTH, class Deliver>
SCALAR_FUNCTION void merge_lanes(const Several<Accumulator, WIDTH>& own, Index columns, Deliver deliver) {
  static_assert(LANES * WIDTH <= THREADS, "each column needs a thread");
  constexpr int ROWS = THREADS / LANES, SPARE = THREADS / (LANES * WIDTH);
  constexpr int READERS = SPARE >= 32 ? 32 : SPARE >= 16 ? 16 : SPARE >= 8 ? 8 : SPARE >= 4 ? 4 : SPARE >= 2 ? 2 : 1;
  Accumulator* const posted = static_cast<Accumulator*>(notice_board<THREADS>());
  __syncthreads();  // an earlier merge may still be reading
#pragma unroll
  for (int n = 0; n < WIDTH; n++) posted[n * THREADS + threadIdx.x] = own.each[n];
  __syncthreads();
  const int lane = threadIdx.x / READERS % LANES, n = threadIdx.x / READERS / LANES, column = lane * WIDTH + n;
  Accumulator merged = Accumulator::empty();
  for (int row = threadIdx.x % READERS; row < ROWS && n < WIDTH; row += READERS)
    merged.merge(posted[n * THREADS + row * LANES + lane]);
  merged = merge_threads<1, READERS>(merged);
  if (threadIdx.x % READERS == 0 && n < WIDTH && column < columns) deliver(column, merged);
}

template <int LANES, int THREADS, class Accumulator, class Deliver>
SCALAR_FUNCTION void merge_lanes(const Accumulator& own, Index columns, Deliver deliver) {
  merge_lanes<LANES, THREADS>(Several<Accumulator, 1>{{ "{{own}}" }}, columns, deliver);
}

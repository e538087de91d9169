// ---- How blocks and threads divide a matrix of pixels by channels ----

// A block takes ROWS rows of LANES neighbouring vectors in each of its ITERATIONS. Each worker keeps to one vector of
// the COLUMNS. With `repeats`, that many blocks get the same `part` of the rows, each for other results.
template <int THREADS, Index COLUMNS, int width, int LANES, int ROWS, int iterations, class split = Workers<>>
struct Partition {
  using Split = split;
  static constexpr int WIDTH = width, ITERATIONS = iterations, COLUMN_TILES = ceil_div(COLUMNS, LANES * WIDTH);
  Index first_column, column, part;
  int repeat;
  bool is_active;

  SCALAR_FUNCTION Partition(unsigned block, unsigned repeats = 1) {
    first_column = Index(block % COLUMN_TILES) * (LANES * WIDTH);
    column = first_column + unsigned(Split::worker()) % LANES * WIDTH;
    repeat = block / COLUMN_TILES % repeats, part = block / COLUMN_TILES / repeats;
    is_active = Split::worker() < ROWS * LANES && column < COLUMNS;
    if (COLUMNS % (LANES * WIDTH) && column >= COLUMNS) column = 0;  // so that any thread may load for its column
  }

  static SCALAR_FUNCTION Count row(Count part, int iteration) {
    return (part * ITERATIONS + iteration) * ROWS + unsigned(Split::worker()) / LANES;
  }

  // Visits this thread's share of the rows up to `end`.
  template <int UNROLLED, class Visit>
  SCALAR_FUNCTION void each_row(Index end, Visit visit) const {
    #pragma unroll UNROLLED
    for (int iteration = 0; iteration < ITERATIONS && is_active; iteration++)
      if (const Index own = row(part, iteration); own < end) visit(own);
  }

  // Likewise, where each sample of so many PIXELS has parts of its own.
  template <int UNROLLED, Index PIXELS, class Visit>
  SCALAR_FUNCTION void each_row_of_sample(Visit visit) const {
    constexpr Count PARTS = ceil_div(PIXELS, ROWS * ITERATIONS);
    #pragma unroll UNROLLED
    for (int iteration = 0; iteration < ITERATIONS && is_active; iteration++)
      if (const Index own = row(part % PARTS, iteration); own < PIXELS) visit(part / PARTS * PIXELS + own);
  }

  // Merges the threads' accumulators, and calls emit(at, merged) for each column of this row of the results.
  template <class Accumulator, class Emit>
  SCALAR_FUNCTION void merge(const Accumulator& own, Emit emit, Index result_row) const {
    const Index first = result_row * COLUMNS + first_column;
    merge_lanes<LANES, THREADS, ROWS, Split>(own, first, COLUMNS - first_column, emit);
  }

  template <class Accumulator, class Emit>
  SCALAR_FUNCTION void merge(const Accumulator& own, Emit emit) const { merge(own, emit, part); }
};

// Joins the `parts` of a split reduction, always in the same order. A block takes LANES vectors of the COLUMNS of one
// row of results, and each of its threads has up to AT_ONCE loads in flight.
template <int THREADS, Index COLUMNS, int LANES, int AT_ONCE, int WIDTH = 1>
struct Merge {
  static constexpr int COLUMN_TILES = ceil_div(COLUMNS, LANES * WIDTH), STEP = THREADS / LANES;
  const Index parts, row, column;

  SCALAR_FUNCTION Merge(unsigned block, Index parts)
      : parts(parts), row(block / COLUMN_TILES),
        column((Index(block % COLUMN_TILES) * LANES + threadIdx.x % LANES) * WIDTH) {}

  SCALAR_FUNCTION bool has_result() const { return threadIdx.x < LANES && column < COLUMNS; }
  SCALAR_FUNCTION Index at() const { return row * COLUMNS + column; }

  // Every thread of the block must call it.
  template <class Part>
  SCALAR_FUNCTION auto join(const Part* partial) const {
    const auto part_at = [&](Index part) {
      const Part* const first = partial + (row * parts + part) * COLUMNS + column;
      if constexpr (WIDTH == 1) {
        return *first;
      } else {
        const Vector<WIDTH> vector = load<WIDTH>(&first->total);
        Accumulators<Part, WIDTH> sums;
        for (int n = 0; n < WIDTH; n++) sums.each[n].total = vector[n];
        return sums;
      }
    };
    using Accumulator = decltype(part_at(0));
    Accumulator own = Accumulator::empty();
    #pragma unroll 1
    for (Index first = column < COLUMNS ? threadIdx.x / LANES : parts; first < parts; first += STEP * AT_ONCE) {
      Accumulator loaded[AT_ONCE];
      #pragma unroll
      for (int n = 0; n < AT_ONCE; n++)
        loaded[n] = first + n * STEP < parts ? part_at(first + n * STEP) : Accumulator::empty();
      #pragma unroll
      for (int n = 0; n < AT_ONCE; n++) own.merge(loaded[n]);
    }
    return merge_threads<LANES, THREADS>(own);
  }
};

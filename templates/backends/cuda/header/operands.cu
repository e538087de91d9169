// ---- The operands of a matrix product ----

// An operand of a matrix product is a set of lines, all equally deep: the rows of the left one, or the columns of the
// right one. Neighbours in memory lie either along a line or across the lines.
enum Contiguous { IN_DEPTH, ACROSS };

// An element's offset in its tensor, and its cell in the image, are each the sum of two parts: one for its line and one
// for its depth. So a convolution never builds its matrix of windows, and works out the lines' parts only once.
struct Spot { Index at; int y, x; };

// Tells whether a window's tap reads a cell of the image, or the zeros around it. A size of zero stands for an axis on
// which no tap falls outside. No tap lies further than REACH from the window's first.
template <int HEIGHT = 0, int WIDTH = 0, int REACH = 0, bool = (REACH < 15)>
struct Image {
  // A bit for each distance down, and one for each along. A window sets those that lie outside, and a tap its own.
  // Whatever is past the end of the depth sets the last bit, which every line has.
  using Mark = unsigned;
  template <int SIZE>
  static SCALAR_FUNCTION Mark outside(int first) {
    return SIZE ? (~(~0u << min(max(-first, 0), 15)) | ~0u << min(max(SIZE - first, 0), 15)) & 0x7fff : 0;
  }
  static SCALAR_FUNCTION Mark window(Spot spot) { return outside<HEIGHT>(spot.y) | outside<WIDTH>(spot.x) << 15; }
  static SCALAR_FUNCTION Mark tap(Spot spot) {
    return (HEIGHT ? 1u << spot.y % 16u : 0) | (WIDTH ? 1u << 15 << spot.x % 16u : 0);
  }
  static SCALAR_FUNCTION Mark kept(Mark line) { return HEIGHT || WIDTH ? settled(line | 1u << 31) : 0; }
  static SCALAR_FUNCTION bool has(Mark line, Mark depth, bool exists) {
    return HEIGHT || WIDTH ? !(line & (exists ? depth : 1u << 31)) : exists;
  }
};

template <int HEIGHT, int WIDTH, int REACH>
struct Image<HEIGHT, WIDTH, REACH, false> {
  using Mark = Spot;
  static SCALAR_FUNCTION Mark window(Spot spot) { return spot; }
  static SCALAR_FUNCTION Mark tap(Spot spot) { return spot; }
  static SCALAR_FUNCTION Mark kept(Mark line) { return line; }
  static SCALAR_FUNCTION bool has(Mark line, Mark depth, bool exists) {
    return exists & (!HEIGHT || unsigned(line.y + depth.y) < HEIGHT) & (!WIDTH || unsigned(line.x + depth.x) < WIDTH);
  }
};

// A block takes the lines from `first` on, of `count`. `line(i)` and `depth(start, k)` give the parts of a Spot, where
// `start` is the same for the whole block. RUN neighbours are copied at once.
template <Contiguous way, int run, bool reused, class Cells, class Factor, class Line, class Depth>
struct Operand {
  static constexpr Contiguous WAY = way;
  static constexpr int RUN = run;
  static constexpr bool REUSED = reused;
  using Bounds = Cells;
  const Factor* values;
  Index first, count;
  Line line;
  Depth depth;
};

// How a layer's operand is copied: RUN neighbours at once, through the L1 cache if they are REUSED.
template <int RUN, bool REUSED = false, class Cells = Image<>>
struct InRuns {
  template <class Layer, Contiguous WAY, class Factor, class Line, class Depth>
  static SCALAR_FUNCTION auto of(const Factor* values, Index first, Index count, Line line, Depth depth) {
    return Operand<WAY, RUN, REUSED, Cells, Factor, Line, Depth>{values, first, count, line, depth};
  }
};

// DEPTH of each of an operand's LINES in shared memory, in rows that run the way that the operand does.
// Each row has its pieces of UNIT bytes in another order, so that neighbouring rows have a piece in different banks.
template <class Factor, Contiguous WAY, int LINES, int DEPTH, int UNIT>
struct Slab {
  static constexpr int ROWS = WAY == IN_DEPTH ? LINES : DEPTH, BYTES = LINES * DEPTH * sizeof(Factor);
  static constexpr int PITCH = BYTES / ROWS, SPAN = PITCH < 128 ? PITCH : 128;

  static SCALAR_FUNCTION unsigned twist(unsigned row) {
    return (row % 2 * 64 | row / 2 % 2 * 32 | row / 4 % 2 * 16) & (SPAN - UNIT);
  }

  // The place of a thread's own `row` and `byte`, moved on by constants that have no bits in common with them.
  static SCALAR_FUNCTION int at(unsigned row, unsigned byte, int more_rows, int more_bytes) {
    const unsigned own = row * PITCH + (byte ^ twist(row));
    return int(own ^ twist(more_rows) ^ more_bytes % SPAN) + more_rows * PITCH + more_bytes / SPAN * SPAN;
  }
};

// Brings one side of a Product to its warps, through a slab in each stage. A thread copies a few runs from each of a
// few rows, and neighbouring threads take neighbouring runs.
template <class Product, class Source, bool LEFT>
struct Supply {
  using Factor = typename Product::Factor;
  static constexpr Contiguous WAY = Source::WAY;
  static constexpr int UNIT = Product::Unit::template UNIT<WAY>;
  static constexpr int NEIGHBOURS = LEFT ? Product::ROWS : Product::COLUMNS;  // lines that lie evenly spaced
  using Layout = Slab<Factor, WAY, NEIGHBOURS, Product::DEPTH, UNIT>;
  static constexpr int THREADS = Product::THREADS, STAGE_BYTES = Layout::BYTES;
  struct alignas(Source::RUN * sizeof(Factor)) Run { Factor each[Source::RUN]; };
  static constexpr bool BY_LINE = WAY == IN_DEPTH;  // each row is a line
  static constexpr int ROW_RUNS = Layout::PITCH / sizeof(Run);
  // Lanes cover enough of a row to use whole cache lines and all the banks. But finding a window is dear, so where each
  // row is one, a thread keeps to as few as it can.
  static constexpr int COVERING = larger(Layout::SPAN / 16, UNIT / sizeof(Run));
  static constexpr bool IN_WINDOWS = !BY_LINE && Source::REUSED && sizeof(Run) == 16;
  static constexpr int WANTED = larger(IN_WINDOWS ? 1 : COVERING, THREADS / Layout::ROWS);
  static constexpr int LANES = WANTED < ROW_RUNS ? WANTED : ROW_RUNS, ROWS_AT_ONCE = THREADS / LANES;
  static constexpr int RUNS = ROW_RUNS / LANES, ROWS = (Layout::ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  static constexpr int LINES = BY_LINE ? ROWS : RUNS, DEPTHS = BY_LINE ? RUNS : ROWS;

  using Bounds = typename Source::Bounds;
  const Source& source;
  Index lines[LINES];
  typename Bounds::Mark marks[LINES];
  int current;  // the slab that is being read

  static SCALAR_FUNCTION int row(int n) { return threadIdx.x / LANES + n * ROWS_AT_ONCE; }
  static SCALAR_FUNCTION int column(int n) { return (threadIdx.x % LANES + n * LANES) * Source::RUN; }

  // A line past the last repeats the last. Its products are never used.
  SCALAR_FUNCTION Supply(const Source& source) : source(source) {
    #pragma unroll
    for (int n = 0; n < LINES; n++) {
      const Index last = source.count - (BY_LINE ? 1 : Source::RUN);
      const Spot line = source.line(smaller(source.first + (BY_LINE ? row(n) : column(n)), last));
      lines[n] = line.at;
      marks[n] = Bounds::kept(BY_LINE ? Bounds::window(line) : Bounds::tap(line));
    }
  }

  SCALAR_FUNCTION void fill(int slab, int start, int depth) const {
    if (ROWS_AT_ONCE > Layout::ROWS && row(0) >= Layout::ROWS) return;
    #pragma unroll
    for (int d = 0; d < DEPTHS; d++) {
      const int k = BY_LINE ? column(d) : row(d);
      const Spot deep = source.depth(start, k);
      const Factor* const base = source.values + deep.at;
      const auto mark = BY_LINE ? Bounds::tap(deep) : Bounds::window(deep);
      #pragma unroll
      for (int n = 0; n < LINES; n++) {
        const int to = Layout::at(row(0), column(0) * sizeof(Factor), (BY_LINE ? n : d) * ROWS_AT_ONCE,
                                  (BY_LINE ? d : n) * LANES * sizeof(Run));
        const bool present = Bounds::has(marks[n], mark, start + k < depth);
        copy_async<Run, Source::REUSED>(slab + to, reinterpret_cast<const Run*>(advanced(base, lines[n])), present);
      }
    }
  }

  SCALAR_FUNCTION void turn_to(int slab, int) { current = slab; }
  SCALAR_FUNCTION int at(unsigned row, unsigned byte, int more_rows, int more_bytes) const {
    return current + Layout::at(row, byte, more_rows, more_bytes);
  }
};

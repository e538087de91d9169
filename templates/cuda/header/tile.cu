{% include "cuda/header/instructions.cu" %}

{% include "cuda/header/operands.cu" %}

{% include "cuda/header/multipliers.cu" %}

// A finished tile in shared memory, from where threads take it channel by channel, whatever the registers' layout was.
// Its SLICES are partial sums, which are always added in the same order.
template <int ROWS, int PITCH, int SLICES>
struct Products {
  template <int WIDTH>
  static SCALAR_FUNCTION Pack<WIDTH>& partial(int slice, int row, int column) {
    return shared_at<Pack<WIDTH>>(((slice * ROWS + row) * PITCH + column) * int(sizeof(real)));
  }
  template <int WIDTH>
  static SCALAR_FUNCTION Pack<WIDTH> read(int row, int column) {
    Pack<WIDTH> total = partial<WIDTH>(0, row, column);
#pragma unroll
    for (int slice = 1; slice < SLICES; slice++) {
      const Pack<WIDTH> more = partial<WIDTH>(slice, row, column);
#pragma unroll
      for (int n = 0; n < WIDTH; n++) total[n] += more[n];
    }
    return total;
  }
};

// A block's ROWS x COLUMNS of a matrix product, worked out DEPTH at a time. Each warp takes WARP_ROWS x WARP_COLUMNS,
// and one of SLICES of the depth. Shared memory is a ring of STAGES: while one is multiplied, the others are filling.
template <class Unit, int rows, int columns, int depth, int WARP_ROWS, int WARP_COLUMNS, int SLICES, int STAGES>
struct Tile {
  using Factor = typename Unit::Factor;
  static constexpr int ROWS = rows, COLUMNS = columns, DEPTH = depth, STEPS = DEPTH / SLICES / Unit::STEP;
  static constexpr int WARPS_DOWN = ROWS / WARP_ROWS, WARPS_ALONG = COLUMNS / WARP_COLUMNS;
  static constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ALONG * SLICES;
  static constexpr int STAGE_BYTES = (ROWS + COLUMNS) * DEPTH * sizeof(Factor);
  // A large tile copies zeros once past the end, since with no branch its copies can mingle with its products.
  static constexpr bool ALWAYS_FILLS = WARP_ROWS * WARP_COLUMNS > 32 * 32;
  static_assert(STEPS % 2 == 0 && STAGES > 2);

  // Sums left(i, k) * right(j, k) over k < length, and gives the Products. Every thread of the block must call it.
  template <class Left, class Right>
  static SCALAR_FUNCTION auto multiply(const Left& left, const Right& right, int length) {
    using LeftSlab = Slab<Factor, Left::WAY, ROWS, DEPTH, Unit::template UNIT<Left::WAY>>;
    using RightSlab = Slab<Factor, Right::WAY, COLUMNS, DEPTH, Unit::template UNIT<Right::WAY>>;
    using LeftFragment = typename Unit::template Fragment<LeftSlab, WARP_ROWS, true>;
    using RightFragment = typename Unit::template Fragment<RightSlab, WARP_COLUMNS, false>;
    const Filler<Factor, Left, LeftSlab, THREADS> left_filler(left);
    const Filler<Factor, Right, RightSlab, THREADS> right_filler(right);
    const auto fill = [&](int stage, int start, bool skippable) {
      if (!skippable || start < length) {
        left_filler.fill(stage, start, length);
        right_filler.fill(stage + LeftSlab::BYTES, start, length);
      }
      commit_copies();
    };
#pragma unroll 1
    for (int n = 0; n < STAGES - 1; n++) fill(n * STAGE_BYTES, n * DEPTH, true);

    const unsigned warp = threadIdx.x / 32;
    const int slice = warp / (WARPS_DOWN * WARPS_ALONG) % SLICES;
    const int top = warp / WARPS_ALONG % WARPS_DOWN * WARP_ROWS, side = warp % WARPS_ALONG * WARP_COLUMNS;
    LeftFragment lefts[2];  // one step is multiplied while the next is read
    RightFragment rights[2];
    const auto read = [&](int stage, int step) {
      lefts[step % 2].read(stage, top, slice * (DEPTH / SLICES), step);
      rights[step % 2].read(stage + LeftSlab::BYTES, side, slice * (DEPTH / SLICES), step);
    };
    real sums[WARP_ROWS / 8][WARP_COLUMNS / 4] = {};
    int reading = 0, spent = (STAGES - 1) * STAGE_BYTES;
    await_copies<STAGES - 2>();
    __syncthreads();
    read(reading, 0);
#pragma unroll 1
    for (int start = 0; start < length; start += DEPTH) {
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        if (step == STEPS - 1) {  // past this barrier the next stage is full, and no warp needs this one
          await_copies<STAGES - 2>();
          __syncthreads();
          spent = reading;
          reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
        }
        read(reading, (step + 1) % STEPS);
        if (step == 0) fill(spent, start + (STAGES - 1) * DEPTH, !ALWAYS_FILLS);
        Unit::multiply(sums, lefts[step % 2], rights[step % 2]);
      }
    }
    await_copies<0>();
    __syncthreads();

    // The rows are padded so that the lanes' stores fall in different banks.
    constexpr int RUN = RightFragment::RUN, WIDTH = RUN < 4 ? RUN : 4;
    const Products<ROWS, COLUMNS + (RUN == 8 ? 4 : 4 * RUN), SLICES> products = {};
#pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++)
#pragma unroll
      for (int j = 0; j < WARP_COLUMNS / 4; j += WIDTH) {
        Pack<WIDTH> pack;
#pragma unroll
        for (int n = 0; n < WIDTH; n++) pack[n] = sums[i][j + n];
        products.template partial<WIDTH>(slice, top + line_of<8, LeftFragment::RUN>(threadIdx.x % 32 / 4, i),
                                         side + line_of<4, RUN>(threadIdx.x % 4, j)) = pack;
      }
    __syncthreads();
    return products;
  }
};

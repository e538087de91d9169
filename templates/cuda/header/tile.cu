// The way that an operand's neighbours in memory run. Neighbouring threads fetch neighbours.
enum Contiguous { IN_DEPTH, ACROSS };

// One thread's share of a WIDTH x DEPTH slab of an operand, on its way from global to shared memory.
template <int WIDTH, int DEPTH, int THREADS, Contiguous WAY>
struct Slab {
  static constexpr int SHARE = WIDTH * DEPTH / THREADS;
  real held[SHARE];

  static SCALAR_FUNCTION int across(int n) {
    return WAY == ACROSS ? threadIdx.x % WIDTH : threadIdx.x / DEPTH + n * (THREADS / DEPTH);
  }
  static SCALAR_FUNCTION int deep(int n) {
    return WAY == ACROSS ? threadIdx.x / WIDTH + n * (THREADS / WIDTH) : threadIdx.x % DEPTH;
  }
  template <class Operand>
  SCALAR_FUNCTION void fetch(Operand operand, int start, int depth) {
#pragma unroll
    for (int n = 0; n < SHARE; n++) held[n] = start + deep(n) < depth ? operand(across(n), start + deep(n)) : 0;
  }
  SCALAR_FUNCTION void stash(real (*shared)[WIDTH + 4]) const {
#pragma unroll
    for (int n = 0; n < SHARE; n++) shared[deep(n)][across(n)] = held[n];
  }
};

// A block's ROWS x COLUMNS tile of a matrix product, in shared memory. The operands are functions, so a convolution
// never builds its matrix of windows.
template <int ROWS, int COLUMNS, int DEPTH, int THREAD_ROWS, int THREAD_COLUMNS>
union alignas(16) Tile {
  static constexpr int THREADS = ROWS / THREAD_ROWS * (COLUMNS / THREAD_COLUMNS);

  // Threads multiply one stage while they fill the other. The extra 4 spread a slab's stores over the banks.
  struct { real left[DEPTH][ROWS + 4], right[DEPTH][COLUMNS + 4]; } stages[2];
  real products[ROWS][COLUMNS];

  // Sets products[i][j] to the sum of left(i, k) * right(j, k) over k < depth. Every thread of the block must call it.
  template <Contiguous LEFT, Contiguous RIGHT, class Left, class Right>
  SCALAR_FUNCTION void multiply(int depth, Left left, Right right) {
    const int top = threadIdx.x / (COLUMNS / THREAD_COLUMNS) * THREAD_ROWS;
    const int side = threadIdx.x % (COLUMNS / THREAD_COLUMNS) * THREAD_COLUMNS;
    real sums[THREAD_ROWS][THREAD_COLUMNS] = {};
    for (int start = 0, filling = 0; start < depth + DEPTH; start += DEPTH, filling ^= 1) {
      Slab<ROWS, DEPTH, THREADS, LEFT> left_slab;
      Slab<COLUMNS, DEPTH, THREADS, RIGHT> right_slab;
      if (start < depth) {  // these loads are in flight during the products
        left_slab.fetch(left, start, depth);
        right_slab.fetch(right, start, depth);
      }
      if (start > 0) {
        const auto& ready = stages[filling ^ 1];
#pragma unroll
        for (int k = 0; k < DEPTH; k++)
#pragma unroll
          for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
            for (int j = 0; j < THREAD_COLUMNS; j++) sums[i][j] += ready.left[k][top + i] * ready.right[k][side + j];
      }
      if (start < depth) {
        left_slab.stash(stages[filling].left);
        right_slab.stash(stages[filling].right);
      }
      __syncthreads();
    }
    // Through shared memory, so that what follows can go channel by channel, whatever the registers' layout.
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; i++)
#pragma unroll
      for (int j = 0; j < THREAD_COLUMNS; j++) products[top + i][side + j] = sums[i][j];
    __syncthreads();
  }
};

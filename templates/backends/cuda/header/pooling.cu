// ---- Pooling and resampling ----

// Each channel's maximum over a window, and its argmax: the number of the tap that has it.
template <int WIDTH>
struct Pooled { Vector<WIDTH> value; Vector<WIDTH, int> index; };

template <class Rows, class Columns, int CHANNELS, int WIDTH, class Source>
SCALAR_FUNCTION Pooled<WIDTH> max_pool(Source source, Index pixel, int channel) {
  using Y = Forwards<Rows>;
  using X = Forwards<Columns>;
  const auto [sample, row, column] = position_of<Y::WINDOWS, X::WINDOWS>(pixel);
  Vector<WIDTH> value = {};
  Vector<WIDTH, int> index = {};
  bool is_first = true;
  for (int tap_row = 0; tap_row < Y::KERNEL; tap_row++)
    for (int tap_column = 0; tap_column < X::KERNEL; tap_column++) {
      const int y = Y::source_of(row, tap_row), x = X::source_of(column, tap_column);
      const bool is_cell = Y::has(y) && X::has(x);
      const Index cell = is_cell ? (sample * Y::SIZE + y) * X::SIZE + x : 0;
      const Vector<WIDTH> candidate = read<WIDTH, CHANNELS>(source, cell, channel);
      #pragma unroll
      for (int n = 0; n < WIDTH; n++) {
        const bool is_larger = is_cell & (is_first | exceeds(candidate[n], value[n]));
        value[n] = choose(is_larger, candidate[n], value[n]);
        index[n] = is_larger ? tap_row * X::KERNEL + tap_column : index[n];
      }
      is_first &= !is_cell;
    }
  return {value, index};
}

// The source's values at a window's argmax indices.
template <class Rows, class Columns, int CHANNELS, int WIDTH, class T, class Tap>
SCALAR_FUNCTION Vector<WIDTH> gather_at_indices(const T* source, const Tap* indices, Index pixel, int channel) {
  using Y = Forwards<Rows>;
  using X = Forwards<Columns>;
  const auto [sample, row, column] = position_of<Y::WINDOWS, X::WINDOWS>(pixel);
  Vector<WIDTH> value;
  #pragma unroll
  for (int n = 0; n < WIDTH; n++) {
    const int tap = indices[pixel * CHANNELS + channel + n];
    const int y = Y::source_of(row, tap / X::KERNEL), x = X::source_of(column, tap % X::KERNEL);
    value[n] = source[((sample * Y::SIZE + y) * X::SIZE + x) * CHANNELS + channel + n];
  }
  return value;
}

// The sum of the source over the windows whose argmax is this pixel.
template <class Rows, class Columns, int CHANNELS, int WIDTH, class T, class Tap>
SCALAR_FUNCTION Vector<WIDTH> max_pool_backward(const T* source, const Tap* indices, Index pixel, int channel) {
  using Y = Backwards<Rows>;
  using X = Backwards<Columns>;
  const auto [sample, row, column] = position_of<Y::SIZE, X::SIZE>(pixel);
  Vector<WIDTH> value = {};
  for (int i = 0; i < Y::TAPS; i++)
    for (int j = 0; j < X::TAPS; j++) {
      const int tap_row = Y::tap_of(row, i), y = Y::source_of(row, tap_row);
      const int tap_column = X::tap_of(column, j), x = X::source_of(column, tap_column);
      const bool is_window = tap_row < Y::KERNEL && tap_column < X::KERNEL && Y::has(y) && X::has(x);
      const int tap = is_window ? tap_row * X::KERNEL + tap_column : -1;
      const Index window = is_window ? (sample * Y::WINDOWS + y) * X::WINDOWS + x : 0;
      const auto index = load<WIDTH, int>(indices + window * CHANNELS + channel);
      const Vector<WIDTH> gradient = read<WIDTH, CHANNELS>(source, window, channel);
      #pragma unroll
      for (int n = 0; n < WIDTH; n++) value[n] += index[n] == tap ? gradient[n] : 0;
    }
  return value;
}

// One row of a banded matrix: the source cells that a result reads, and where their weights start.
struct Band { int start, cells, first_weight; };

template <int size, int results, int WEIGHTS>
struct BandMatrix {
  static constexpr int SIZE = size, RESULTS = results;
  Band bands[RESULTS];
  real weights[WEIGHTS];
};

// Applies a matrix along each axis, outermost first. `outer` numbers the source's sample and the axes before these.
template <int CHANNELS, int WIDTH, class Source, class Matrix, class... Inner>
SCALAR_FUNCTION Vector<WIDTH> resample(Source source, Index outer, Count pixel, int channel, const Matrix& matrix,
                                       const Inner&... inner) {
  const Band band = matrix.bands[pixel / (Count(1) * ... * Inner::RESULTS) % Matrix::RESULTS];
  const Index first = outer * Matrix::SIZE + band.start;
  Vector<WIDTH> value = {};
  for (int n = 0; n < band.cells; n++) {
    const real weight = matrix.weights[band.first_weight + n];
    if constexpr (sizeof...(Inner) == 0) add_scaled(value, weight, read<WIDTH, CHANNELS>(source, first + n, channel));
    else add_scaled(value, weight, resample<CHANNELS, WIDTH>(source, first + n, pixel, channel, inner...));
  }
  return value;
}

// Grid sampling, at a coordinate for each axis. `outer` is as for `resample`.
template <int CHANNELS, int WIDTH, bool INTERPOLATES, int SIZE, int... INNER, class T, class... Coordinates>
SCALAR_FUNCTION Vector<WIDTH> grid_sample(const T* source, Index outer, int channel, real coordinate,
                                          Coordinates... inner) {
  const auto value_at = [=](int cell) {
    if constexpr (sizeof...(INNER) == 0) return read<WIDTH, CHANNELS>(source, outer * SIZE + cell, channel);
    else return grid_sample<CHANNELS, WIDTH, INTERPOLATES, INNER...>(source, outer * SIZE + cell, channel, inner...);
  };
  const real x = clamp_max(clamp_min(coordinate, 0), SIZE - 1);
  Vector<WIDTH> value = value_at(INTERPOLATES ? x : x + real(0.5));
  if constexpr (INTERPOLATES) {
    const real fraction = x - floor_of(x);
    const Vector<WIDTH> next = value_at(int(x) + (fraction > 0));
    for (int n = 0; n < WIDTH; n++) value[n] += fraction * (next[n] - value[n]);
  }
  return value;
}

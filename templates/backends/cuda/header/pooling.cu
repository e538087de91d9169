// ---- Pooling and resampling ----

// The largest in a window of each channel, and the tap that it lies at.
template <int WIDTH>
struct Pooled { Vector<WIDTH> value, index; };

template <class Rows, class Columns, int CHANNELS, int WIDTH, class Source>
SCALAR_FUNCTION Pooled<WIDTH> max_pool(Source source, Index pixel, int channel) {
  using Down = Forwards<Rows>;
  using Along = Forwards<Columns>;
  const auto [sample, row, column] = position_of<Rows::WINDOWS, Columns::WINDOWS>(pixel);
  Vector<WIDTH> value = {}, index = {};
  bool is_first = true;
  for (int tap_row = 0; tap_row < Rows::KERNEL; tap_row++)
    for (int tap_column = 0; tap_column < Columns::KERNEL; tap_column++) {
      const int y = Down::source_of(row, tap_row), x = Along::source_of(column, tap_column);
      const bool is_cell = Down::has(y) && Along::has(x);
      const Index cell = is_cell ? (sample * Rows::SIZE + y) * Columns::SIZE + x : 0;
      const Vector<WIDTH> candidate = read<WIDTH, CHANNELS>(source, cell, channel);
      #pragma unroll
      for (int n = 0; n < WIDTH; n++) {
        const bool wins = is_cell & (is_first | exceeds(candidate[n], value[n]));
        value[n] = choose(wins, candidate[n], value[n]);
        index[n] = choose(wins, tap_row * Columns::KERNEL + tap_column, index[n]);
      }
      is_first &= !is_cell;
    }
  return {value, index};
}

// What the source has at a window's indices.
template <class Rows, class Columns, int CHANNELS, int WIDTH>
SCALAR_FUNCTION Vector<WIDTH> gather_at_indices(const real* source, const real* indices, Index pixel, int channel) {
  const auto [sample, row, column] = position_of<Rows::WINDOWS, Columns::WINDOWS>(pixel);
  Vector<WIDTH> value;
  #pragma unroll
  for (int n = 0; n < WIDTH; n++) {
    const int tap = indices[pixel * CHANNELS + channel + n];
    const int y = Forwards<Rows>::source_of(row, tap / Columns::KERNEL);
    const int x = Forwards<Columns>::source_of(column, tap % Columns::KERNEL);
    value[n] = source[((sample * Rows::SIZE + y) * Columns::SIZE + x) * CHANNELS + channel + n];
  }
  return value;
}

// The sum of the source over the windows that a cell has won.
template <class Rows, class Columns, int CHANNELS, int WIDTH>
SCALAR_FUNCTION Vector<WIDTH> max_pool_backward(const real* source, const real* indices, Index pixel, int channel) {
  using Down = Backwards<Rows>;
  using Along = Backwards<Columns>;
  const auto [sample, row, column] = position_of<Rows::SIZE, Columns::SIZE>(pixel);
  Vector<WIDTH> value = {};
  for (int down = 0; down < Down::TAPS; down++)
    for (int along = 0; along < Along::TAPS; along++) {
      const int tap_row = Down::tap_of(row, down), y = Down::source_of(row, tap_row);
      const int tap_column = Along::tap_of(column, along), x = Along::source_of(column, tap_column);
      const bool is_window = tap_row < Rows::KERNEL && tap_column < Columns::KERNEL && Down::has(y) && Along::has(x);
      const int tap = is_window ? tap_row * Columns::KERNEL + tap_column : -1;
      const Index window = is_window ? (sample * Rows::WINDOWS + y) * Columns::WINDOWS + x : 0;
      const Vector<WIDTH> index = read<WIDTH, CHANNELS>(indices, window, channel);
      const Vector<WIDTH> share = read<WIDTH, CHANNELS>(source, window, channel);
      #pragma unroll
      for (int n = 0; n < WIDTH; n++) value[n] += index[n] == tap ? share[n] : 0;
    }
  return value;
}

// The cells that one result of a resampling blends along an axis, and where their weights start.
struct Band { int start, cells, first_weight; };

template <int size, int results, int WEIGHTS>
struct BandMatrix {
  static constexpr int SIZE = size, RESULTS = results;
  Band bands[RESULTS];
  real weights[WEIGHTS];
};

template <int CHANNELS, int WIDTH, class Rows, class Columns, class Source>
SCALAR_FUNCTION Vector<WIDTH> resample(const Rows& rows, const Columns& columns, Source source, Index pixel,
                                     int channel) {
  const auto [sample, row, column] = position_of<Rows::RESULTS, Columns::RESULTS>(pixel);
  const Band down = rows.bands[row], along = columns.bands[column];
  Vector<WIDTH> value = {};
  for (int y = 0; y < down.cells; y++) {
    const Index cell = (sample * Rows::SIZE + down.start + y) * Columns::SIZE + along.start;
    Vector<WIDTH> line = {};
    for (int x = 0; x < along.cells; x++)
      add_scaled(line, columns.weights[along.first_weight + x], read<WIDTH, CHANNELS>(source, cell + x, channel));
    add_scaled(value, rows.weights[down.first_weight + y], line);
  }
  return value;
}

{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.position("Columns::WINDOWS") }}
const int y = Rows::cell_of(row, winners[at] / Columns::KERNEL);
const int x = Columns::cell_of(column, winners[at] % Columns::KERNEL);
const real value = source[((sample * Rows::SIZE + y) * Columns::SIZE + x) * CHANNELS + channel];

{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.position("Columns::WINDOWS") }}
const int tap = winners[at];
const int y = Rows::cell_of(row, tap / Columns::KERNEL), x = Columns::cell_of(column, tap % Columns::KERNEL);
const real value = source[((sample * Rows::SIZE + y) * Columns::SIZE + x) * CHANNELS + channel];

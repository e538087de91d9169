{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.position("Columns::WINDOWS") }}
Pack<{{ width }}> value;
#pragma unroll
for (int n = 0; n < {{ width }}; n++) {
  const int tap = winners[at + n];
  const int y = Rows::cell_of(row, tap / Columns::KERNEL), x = Columns::cell_of(column, tap % Columns::KERNEL);
  value[n] = source[((sample * Rows::SIZE + y) * Columns::SIZE + x) * CHANNELS + channel + n];
}

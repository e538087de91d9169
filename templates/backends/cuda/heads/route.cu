{% import "backends/cuda/shapes.cu" as s %}
{{ s.axes(values.op.window) }}
const auto value = {{ "collect_winnings" if values.op.transposed else "take_winners" }}<Rows, Columns, CHANNELS, /*width*/ {{
  width }}>(source, winners, pixel, channel);

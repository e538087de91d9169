{{ s.axes(values.op.window) }}
const auto value = {{ "max_pool_backward" if values.op.transposed else "gather_at_indices" }}<Rows, Columns, CHANNELS, /*width*/ {{
  width }}>(source, indices, pixel, channel);

  const Index at = (Index(blockIdx.x) * THREADS + threadIdx.x) * 8;
  if (at >= {{ "Index(samples) * " if shape.batched else "" }}{{ shape.size }}) return;
  const auto low = load<4>(source + at), high = load<4>(source + at + 4);  // tensors are padded to 16 elements
  struct alignas(16) Pairs { unsigned each[4]; };
  *reinterpret_cast<Pairs*>(rounded + at) = {to_bfloat16(low[0], low[1]), to_bfloat16(low[2], low[3]),
                                             to_bfloat16(high[0], high[1]), to_bfloat16(high[2], high[3])};

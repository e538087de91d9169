const Index at = thread_number<THREADS>(blockIdx.x) * {{ width }};
if (at < {{ elements }}) store_rounded(rounded + at, load<{{ width }}>(source + at));  // tensors are padded to 16 elements

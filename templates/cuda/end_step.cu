  // Files this step's loss and other metrics, and moves on to the next batch.
  constexpr int METRICS = {{ count }};
  if (threadIdx.x > 0) return;
  for (int n = 0; n < METRICS; n++) metrics[*step * METRICS + n] = state[n];
  ++*step;

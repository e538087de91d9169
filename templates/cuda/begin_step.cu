  // Puts this step's learning rate and other controls where the kernels read them.
  constexpr int CONTROLS = {{ count }};
  for (int n = threadIdx.x; n < CONTROLS; n += THREADS) state[n] = controls[*step * CONTROLS + n];

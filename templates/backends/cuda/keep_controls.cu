if (threadIdx.x < CONTROLS) controls[threadIdx.x] = feed->controls[threadIdx.x];

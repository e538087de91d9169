  if (threadIdx.x > 0) return;
  for (int n = 0; n < METRICS; n++) feed->metrics[n] = metrics[n];
  feed->order += BATCH, feed->controls += CONTROLS, feed->metrics += METRICS;

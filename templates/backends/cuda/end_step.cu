if (threadIdx.x > 0) return;
for (int n = 0; n < METRICS; n++) feed->metrics[n] = metrics[n];
feed->order += BATCH, feed->metrics += METRICS{{ ", feed->controls += CONTROLS" if trains else "" }};

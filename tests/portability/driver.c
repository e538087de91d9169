// Runs a model without Python. It reads the state, a step's controls, and SAMPLES inputs and class labels.
// It writes their predictions, then the state after a training step on them.
#include "model.c"

#include <stdio.h>
#include <stdlib.h>

static void *zeros(size_t bytes) {
  bytes = (bytes + 127) / 128 * 128;
  return memset(aligned_alloc(128, bytes), 0, bytes);
}

static void *take(size_t count, size_t size) {
  void *values = zeros(count * size);
  if (fread(values, size, count, stdin) != count) exit(2);
  return values;
}

int main(void) {
  real *state = take(STATE_SIZE, sizeof(real)), *controls = take(CONTROLS, sizeof(real));
  float *inputs = take(SAMPLES * INPUT_SIZE, sizeof(float));
  int64_t *labels = take(SAMPLES, sizeof(int64_t));
  const Samples samples = {{{inputs, FLOAT32}, {labels, INT64}}, SAMPLES};
  real predictions[SAMPLES * OUTPUT_SIZE], metrics[METRICS];

  Model *model = zeros(sizeof(Model));
  convgen_open(model, state, zeros(WORKSPACE_SIZE));
  if (convgen_predict(model, &samples, predictions, 0)) return 3;
  if (convgen_run(model, &samples, NULL, SAMPLES, controls, metrics)) return 4;
  convgen_close(model);
  fwrite(predictions, sizeof predictions, 1, stdout);
  fwrite(state, sizeof(real), STATE_SIZE, stdout);
  return 0;
}

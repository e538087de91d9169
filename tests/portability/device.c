// Runs the export named `net` on the SAMPLES inputs and class labels in the file `given`. The file `results` gets their
// predictions, and with a training step also its loss and the weights after it. Not every board has a heap for stdio.
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "net.h"

#define MOVE(call, file, from, bytes) \
  if ((size_t)call(file, from, bytes) != bytes) exit(2)

static net_arena arena;
static float inputs[SAMPLES * NET_INPUT_SIZE], outputs[SAMPLES * NET_OUTPUT_SIZE];

int main(void) {
  const int given = open("given", O_RDONLY), results = open("results", O_WRONLY | O_CREAT | O_TRUNC, 0644);
  MOVE(read, given, inputs, sizeof inputs);
#ifdef NET_BATCH
  net_init(&arena, net_weights);
#endif
  net_predict(&arena, inputs, SAMPLES, outputs);
  MOVE(write, results, outputs, sizeof outputs);
#ifdef NET_BATCH
  static int64_t labels[SAMPLES];
  MOVE(read, given, labels, sizeof labels);
  const float loss = net_train(&arena, inputs, labels, SAMPLES, NET_RATE);
  MOVE(write, results, &loss, sizeof loss);
  MOVE(write, results, net_current_weights(&arena), sizeof net_weights);
#endif
  return close(results);
}

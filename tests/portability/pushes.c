// Pushes the readings in the file `given` to the export named `net`, one by one and then all at once after a reset.
#include <stdio.h>

#include "net.h"

#if defined NET_OUTPUT_SCALE || defined NET_SAMPLE_RATE
#define net_push net_push_reals
#endif

static net_arena arena;
static float readings[READINGS][NET_INPUT_SIZE], results[2 * NET_MOST_RESULTS(READINGS)][NET_OUTPUT_SIZE];

int main(void) {
  FILE *file = fopen("given", "rb");
  if (!file || fread(readings, sizeof readings, 1, file) != 1) return 1;
  fclose(file);
  size_t count = 0;
  for (int i = 0; i < READINGS; i++) count += net_push(&arena, readings[i], 1, results[count]);
  net_reset(&arena);
  count += net_push(&arena, &readings[0][0], READINGS, results[count]);
  file = fopen("results", "wb");
  return !file || fwrite(results, sizeof *results, count, file) != count || fclose(file);
}

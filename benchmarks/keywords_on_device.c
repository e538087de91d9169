// Runs the export named `net` on each input of 16-bit samples in the file `given`. `results` gets their int8 outputs.
#include <fcntl.h>
#include <unistd.h>

#include "net.h"

static net_arena arena;

int main(void) {
  const int given = open("given", O_RDONLY), results = open("results", O_WRONLY | O_CREAT | O_TRUNC, 0644);
  const int bytes = NET_INPUT_SIZE * sizeof(int16_t);
  while (read(given, net_input(&arena), bytes) == bytes) write(results, net_run(&arena), NET_OUTPUT_SIZE);
  return close(results);
}

// Runs the export named `net` on 32-bit ARM with no C library: a sample's bytes in, and its outputs out.
#include "net.h"

enum { EXIT = 1, READ = 3, WRITE = 4 };

static void linux_call(int number, int file, void *buffer, size_t size) {
  __asm__ volatile("mov r0, %1; mov r1, %2; mov r2, %3; push {r7}; mov r7, %0; svc 0; pop {r7}"
                   :
                   : "r"(number), "r"(file), "r"(buffer), "r"(size)
                   : "r0", "r1", "r2", "memory");
}

// Compilers call these of their own accord.
void *memset(void *to, int value, size_t size) {
  while (size--) ((volatile char *)to)[size] = (char)value;
  return to;
}

void *memcpy(void *to, const void *from, size_t size) {
  while (size--) ((volatile char *)to)[size] = ((const char *)from)[size];
  return to;
}

void _start(void) {
  static net_arena arena;
  static uint8_t inputs[NET_INPUT_SIZE];
  static float outputs[NET_OUTPUT_SIZE];
  linux_call(READ, 0, inputs, sizeof inputs);
  net_predict_bytes(&arena, inputs, 1, outputs);
  linux_call(WRITE, 1, outputs, sizeof outputs);
  linux_call(EXIT, 0, NULL, 0);
}

// Runs the export named `net` once, or takes a step of its stream, and prints the instructions and the stack's bytes.
// Under qemu's -icount, time passes by instructions, so SysTick counts them. A loop of known length gives its rate.
#include <stdio.h>

#include "net.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
enum { TURNS = 1000000, STACK_WORDS = 4096, UNTOUCHED = 0x5AA55AA5, TICK_MASK = 0xFFFFFF };

static net_arena arena;

#ifdef NET_HOP
#ifdef NET_OUTPUT_SCALE
typedef int8_t Number;
#else
typedef float Number;
#endif
enum { RUNS = 64 };  // their mean, as rings wrap in only some steps
static Number reading[NET_INPUT_SIZE], result[NET_OUTPUT_SIZE];

static void push(int count) {
  for (int i = 0; i < count; i++) net_push(&arena, reading, 1, result);
}

static void prepare(void) {
  for (int i = 0; i < NET_INPUT_SIZE; i++) reading[i] = (i * i) % 101;
  push(NET_FIRST_RESULT);
}

static void run(void) { push(RUNS * NET_HOP); }
#else
enum { RUNS = 1 };

static void prepare(void) {
  for (int i = 0; i < NET_INPUT_SIZE; i++) net_input(&arena)[i] = (i * i) % 101;
}

static void run(void) { net_run(&arena); }
#endif

static uint32_t now(void) { return REGISTER(0xE000E018); }

int main(void) {
  REGISTER(0xE000E014) = TICK_MASK;
  REGISTER(0xE000E018) = 0;
  REGISTER(0xE000E010) = 5;
  uint32_t turns = TURNS, start = now();
  __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(turns) : : "cc");
  const uint32_t ticks_of_loop = (start - now()) & TICK_MASK;

  prepare();
  volatile uint32_t *top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int i = 1; i <= STACK_WORDS; i++) top[-i] = UNTOUCHED;
  start = now();
  run();
  const uint32_t ticks = (start - now()) & TICK_MASK;
  int words = STACK_WORDS;
  while (words && top[-words] == UNTOUCHED) words--;
  printf("%lu %d\n", (unsigned long)((uint64_t)ticks * 2 * TURNS / ticks_of_loop / RUNS), 4 * words);
  return 0;
}

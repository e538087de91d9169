// Runs the export named `net` once, or a step of its stream or of its training. Prints instructions and stack bytes.
// Under qemu's -icount, time passes by instructions, so SysTick counts them. A loop of known length gives its rate.
#include <stdio.h>

#include "net.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CONTROL REGISTER(0xE000E010)
#define RELOAD REGISTER(0xE000E014)
#define NOW REGISTER(0xE000E018)
enum { SLOW_CLOCK = 1, FAST_CLOCK = 5, HAS_WRAPPED = 1 << 16 };
enum { TURNS = 1000000, STACK_WORDS = 4096, UNTOUCHED = 0x5AA55AA5, TICK_MASK = 0xFFFFFF };

static net_arena arena;

#ifdef NET_HOP
#ifdef NET_OUTPUT_SCALE
typedef int8_t Number;
#else
typedef float Number;
#endif
enum { RUNS = 64 };  // their mean, as rings wrap in only some steps
#ifdef NET_SAMPLE_RATE
static int16_t reading[NET_INPUT_SIZE];
#else
static Number reading[NET_INPUT_SIZE];
#endif
static Number result[NET_OUTPUT_SIZE];

static void push(int count) {
  for (int i = 0; i < count; i++) net_push(&arena, reading, 1, result);
}

static void prepare(void) {
  for (int i = 0; i < NET_INPUT_SIZE; i++) reading[i] = (i * i) % 101;
  push(NET_FIRST_RESULT);
}

static void run(void) { push(RUNS * NET_HOP); }
#elif defined(NET_BATCH)
enum { RUNS = 1 };
static float inputs[NET_BATCH * NET_INPUT_SIZE];
static const int64_t zeros[NET_BATCH * NET_TARGET_SIZE];  // as classes or as reals

static void prepare(void) {
  for (int i = 0; i < NET_BATCH * NET_INPUT_SIZE; i++) inputs[i] = i % 101 * (i % 101) % 101;
  net_init(&arena, net_weights);
}

static void run(void) { net_train(&arena, inputs, (const void *)zeros, NET_BATCH, NET_RATE); }
#else
enum { RUNS = 1 };

static void prepare(void) {
  for (int i = 0; i < NET_INPUT_SIZE; i++) net_input(&arena)[i] = (i * i) % 101;
}

static void run(void) { net_run(&arena); }
#endif

// Gives 0 if the run was too long for this clock.
static int count(uint32_t clock) {
  RELOAD = TICK_MASK, NOW = 0, CONTROL = clock;
  uint32_t turns = TURNS, start = NOW;
  __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(turns) : : "cc");
  const uint32_t ticks_of_loop = (start - NOW) & TICK_MASK;

  prepare();
  volatile uint32_t *top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int i = 1; i <= STACK_WORDS; i++) top[-i] = UNTOUCHED;
  (void)CONTROL;  // reading it clears HAS_WRAPPED
  start = NOW;
  run();
  const uint32_t ticks = (start - NOW) & TICK_MASK;
  if (CONTROL & HAS_WRAPPED) return 0;
  int words = STACK_WORDS;
  while (words && top[-words] == UNTOUCHED) words--;
  printf("%llu %d\n", (unsigned long long)ticks * 2 * TURNS / ticks_of_loop / RUNS, 4 * words);
  return 1;
}

int main(void) { return !(count(FAST_CLOCK) || count(SLOW_CLOCK)); }

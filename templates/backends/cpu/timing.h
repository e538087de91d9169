// For `convgen profile`: each thread adds up the time that it spends in each call.
#include <time.h>

double convgen_seconds[THREADS][TIMED_CALLS];

static inline double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

#define TIMED(number, call)                                           \
  do {                                                                \
    const double started = now();                                     \
    call;                                                             \
    convgen_seconds[context->thread.index][number] += now() - started;\
  } while (0)

// A pool of TASKS - 1 threads; the caller is task 0. All that they share is one barrier.
#if TASKS > 1
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

// A wait spins, as most are very short. Then it yields, in case the task that it waits for needs this
// core, or while yielding is suspended, spins a little longer. Then it sleeps.
enum { SPINS = 256 };
enum { YIELDING = 1000, SPINNING = 20, TIME_SLICE = 500, LONGEST_SUSPENSION = 200000 };  // microseconds

typedef struct Pool Pool;
typedef struct {
  Pool *pool;
  pthread_t thread;
  int task;
} Worker;

struct Pool {
  _Alignas(128) atomic_int arrived;
  _Alignas(128) atomic_uint round;
  atomic_int sleepers;
  _Atomic int64_t yields_from, suspension;
  _Alignas(128) void (*job)(const void *request, int task);  // NULL ends the workers
  const void *request;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  pid_t process;  // that the workers run in, or 0: a forked child has none of them
  int started;
  Worker workers[TASKS];
};

static int64_t microseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

// A busy stranger keeps a core that is yielded to it for a whole time slice, and a step has hundreds of barriers.
// So such a loss suspends yielding, for ever longer if it happens again at once.
static void suspend_yielding(Pool *pool, int64_t now, int64_t lost) {
  const int is_again = now - lost < pool->yields_from + lost;
  pool->suspension = is_again ? imin(4 * pool->suspension + lost, LONGEST_SUSPENSION) : 0;
  pool->yields_from = now + pool->suspension;
}

// Whether the round ends before it is time to sleep.
static int ends_soon(Pool *pool, unsigned round) {
  for (int tries = 0; tries < SPINS; tries++) {
    if (atomic_load(&pool->round) != round) return 1;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  const int64_t start = microseconds();
  const int yields = start >= pool->yields_from;
  for (int64_t now = start; now - start < (yields ? YIELDING : SPINNING);) {
    if (atomic_load(&pool->round) != round) return 1;
    const int64_t before = now;
    if (yields) sched_yield();
    now = microseconds();
    if (yields && now - before > TIME_SLICE) suspend_yielding(pool, now, now - before);
  }
  return 0;
}

static void arrive(Pool *pool, int tasks) {
  const unsigned round = atomic_load(&pool->round);
  if (atomic_fetch_add(&pool->arrived, tasks) + tasks == TASKS) {
    atomic_store_explicit(&pool->arrived, 0, memory_order_relaxed);
    atomic_store(&pool->round, round + 1);
    if (atomic_load(&pool->sleepers)) {
      pthread_mutex_lock(&pool->lock);
      pthread_cond_broadcast(&pool->wake);
      pthread_mutex_unlock(&pool->lock);
    }
    return;
  }
  if (ends_soon(pool, round)) return;
  pthread_mutex_lock(&pool->lock);
  atomic_fetch_add(&pool->sleepers, 1);
  while (atomic_load(&pool->round) == round) pthread_cond_wait(&pool->wake, &pool->lock);
  atomic_fetch_sub(&pool->sleepers, 1);
  pthread_mutex_unlock(&pool->lock);
}

static void barrier(Pool *pool) { arrive(pool, 1); }

static void *serve(void *argument) {
  const Worker *worker = argument;
  Pool *pool = worker->pool;
  for (barrier(pool); pool->job; barrier(pool)) {
    pool->job(pool->request, worker->task);
    barrier(pool);
  }
  return NULL;
}

static void stop_workers(Pool *pool) {
  if (pool->process != getpid()) return;
  pool->job = NULL;
  arrive(pool, TASKS - pool->started);
  for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
  pool->process = 0;
}

static int start_workers(Pool *pool) {
  *pool = (Pool){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER, .process = getpid()};
  for (; pool->started < TASKS - 1; pool->started++) {
    Worker *worker = &pool->workers[pool->started];
    *worker = (Worker){.pool = pool, .task = pool->started + 1};
    const int error = pthread_create(&worker->thread, NULL, serve, worker);
    if (error) {
      stop_workers(pool);
      return error;
    }
  }
  return 0;
}

// Gives 0, or the error number if threads cannot be started.
static int run_on_all(Pool *pool, void (*job)(const void *, int), const void *request) {
  const int error = pool->process == getpid() ? 0 : start_workers(pool);
  if (error) return error;
  pool->job = job;
  pool->request = request;
  barrier(pool);
  job(request, 0);
  barrier(pool);
  return 0;
}
#else
typedef char Pool;
INLINE void barrier(Pool *pool) { (void)pool; }
static void stop_workers(Pool *pool) { (void)pool; }
static int run_on_all(Pool *pool, void (*job)(const void *, int), const void *request) {
  (void)pool;
  job(request, 0);
  return 0;
}
#endif

// What one task needs to play its part in a program.
typedef struct {
  Pool *pool;
  Thread thread;
  char *state;    // weights, gradients and the rest that outlives a step
  char *arena;    // temporary tensors that all tasks see
  char *scratch;  // this task's own: tensors that live for one chunk of samples
} Task;

// A pool of THREADS - 1 threads; the caller is thread 0. They synchronise through one barrier.
#if THREADS > 1
#include <stdatomic.h>

// A waiting thread first spins, as most waits are very short. Then it yields, in case another thread needs this
// core (or spins a little longer, while yielding is suspended). Then it sleeps.
enum { SPINS = 256 };
enum { YIELDING = 1000, SPINNING = 20, TIME_SLICE = 500, LONGEST_SUSPENSION = 200000 };  // microseconds

typedef struct Pool Pool;
typedef struct {
  Pool *pool;
  ThreadHandle thread;
  int index;
} Worker;

// A thread's shares that others may steal. Both counts run on from one loop over shares to the next.
typedef struct {
  _Alignas(128) atomic_uint claimed;
  unsigned start;  // `claimed` at the start of the loop that the thread is in
} Queue;

struct Pool {
  _Alignas(128) atomic_int arrived;
  _Alignas(128) atomic_uint generation;
  atomic_int sleepers;
  _Atomic int64_t yields_from, suspension;
  _Alignas(128) void (*job)(const void *request, int index);  // NULL ends the workers
  const void *request;
  Mutex lock;
  Condition wake;
  int process;  // that has the workers, or 0; a forked child must start its own
  int started;
  Worker workers[THREADS];
  Queue queues[THREADS];
};

static int64_t microseconds(void) { return nanoseconds() / 1000; }

// A yield can lose a whole time slice to another process, and a step has hundreds of barriers.
// Such a loss suspends yielding, with exponential backoff.
static void suspend_yielding(Pool *pool, int64_t now, int64_t lost) {
  const int is_repeated = now - lost < pool->yields_from + lost;
  pool->suspension = is_repeated ? imin(4 * pool->suspension + lost, LONGEST_SUSPENSION) : 0;
  pool->yields_from = now + pool->suspension;
}

// Returns whether the barrier opened before it was time to sleep.
static int spin_wait(Pool *pool, unsigned generation) {
  for (int tries = 0; tries < SPINS; tries++) {
    if (atomic_load(&pool->generation) != generation) return 1;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  const int64_t start = microseconds();
  const int yields = start >= pool->yields_from;
  for (int64_t now = start; now - start < (yields ? YIELDING : SPINNING);) {
    if (atomic_load(&pool->generation) != generation) return 1;
    const int64_t before = now;
    if (yields) yield_thread();
    now = microseconds();
    if (yields && now - before > TIME_SLICE) suspend_yielding(pool, now, now - before);
  }
  return 0;
}

static void arrive(Pool *pool, int threads) {
  const unsigned generation = atomic_load(&pool->generation);
  if (atomic_fetch_add(&pool->arrived, threads) + threads == THREADS) {
    atomic_store_explicit(&pool->arrived, 0, memory_order_relaxed);
    atomic_store(&pool->generation, generation + 1);
    if (atomic_load(&pool->sleepers)) {
      lock_mutex(&pool->lock);
      wake_all(&pool->wake);
      unlock_mutex(&pool->lock);
    }
    return;
  }
  if (spin_wait(pool, generation)) return;
  lock_mutex(&pool->lock);
  atomic_fetch_add(&pool->sleepers, 1);
  while (atomic_load(&pool->generation) == generation) wait_for(&pool->wake, &pool->lock);
  atomic_fetch_sub(&pool->sleepers, 1);
  unlock_mutex(&pool->lock);
}

static void barrier(Pool *pool) { arrive(pool, 1); }

static ThreadResult worker_loop(void *argument) {
  const Worker *worker = argument;
  Pool *pool = worker->pool;
  for (barrier(pool); pool->job; barrier(pool)) {
    pool->job(pool->request, worker->index);
    barrier(pool);
  }
  return 0;
}

static void stop_workers(Pool *pool) {
  if (pool->process != process_id()) return;
  pool->job = NULL;
  arrive(pool, THREADS - pool->started);
  for (int i = 0; i < pool->started; i++) join_thread(pool->workers[i].thread);
  pool->process = 0;
}

static int start_workers(Pool *pool) {
  *pool = (Pool){.lock = MUTEX_INITIALIZER, .wake = CONDITION_INITIALIZER, .process = process_id()};
  for (; pool->started < THREADS - 1; pool->started++) {
    Worker *worker = &pool->workers[pool->started];
    *worker = (Worker){.pool = pool, .index = pool->started + 1};
    const int error = start_thread(&worker->thread, worker_loop, worker);
    if (error) {
      stop_workers(pool);
      return error;
    }
  }
  return 0;
}

// Gives 0, or the error number if threads cannot be started.
static int run_on_all(Pool *pool, void (*job)(const void *, int), const void *request) {
  const int error = pool->process == process_id() ? 0 : start_workers(pool);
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

// One thread's arguments to a program.
typedef struct {
  Pool *pool;
  Share thread;  // its share, where each thread has one
  void *state, *arena, *scratch;  // the scratch is this thread's own
  void *first_scratch;            // thread 0's, for a sample that threads work on together
} Context;

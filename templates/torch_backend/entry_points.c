
// PyTorch's OpenMP threads spin long after their work, and would take the cores from any others. So they do this work.
typedef struct {
  void (*parallel)(void (*job)(void *), void *argument, unsigned threads, unsigned flags);  // NULL without OpenMP
  int (*thread_number)(void), (*team_size)(void);
  int64_t threads;  // asking for another number would make OpenMP end or start threads
} OpenMP;

// What stays the same from one call of a segment to the next. It starts zeroed, apart from the first three fields.
typedef struct {
  OpenMP openmp;
  char *workspace;
  char *last_weights;  // for inference: PyTorch's weights at the last call, each where the state has it; or NULL
  int has_run;
  Model on_openmp, on_own_threads;
} Host;
const int64_t convgen_host_sizes[] = {sizeof(Host), STATE_SIZE, WORKSPACE_SIZE};

typedef struct {
  char *state;
  int64_t program, samples;
  const InputArray *inputs;
  real *const *outputs;
  Weights read, written;
  Weights watched;     // those that the backward pass multiplies by, which may have changed since the forward one
  uint64_t *checksum;  // of `watched`. With `verifies`, nothing runs unless they still have it
  int64_t verifies;
} Request;

typedef struct {
  Host *host;
  const Request *request;
  Sequence *sequence;
  _Atomic int weights_are_new;
  _Atomic uint64_t checksum;
  int was_run;
} Job;

static int update_last_weights(const Weights *all, char *last, int thread) {
  int differ = 0;
  for (int64_t number = 0; number < all->count; number++) {
    const Weight *weight = &all->weights[number];
    const int64_t size = weight->filters * weight->channels * weight->taps * (int64_t)sizeof(real);
    const int64_t begin = size * thread / THREADS, length = size * (thread + 1) / THREADS - begin;
    const char *now = (const char *)all->addresses[number] + begin;
    if (memcmp(last + weight->at + begin, now, (size_t)length)) {
      memcpy(last + weight->at + begin, now, (size_t)length);
      differ = 1;
    }
  }
  return differ;
}

static void run_job(const void *argument, int thread) {
  Job *job = (Job *)argument;
  const Request *request = job->request;
  Pool *pool = &job->sequence->model->pool;
  if (request->watched.count) job->checksum += checksum(&request->watched, thread, THREADS);
  if (request->verifies) {
    barrier(pool);
    if (job->checksum != *request->checksum) return;
  }
  if (job->host->last_weights) {
    if (update_last_weights(&request->read, job->host->last_weights, thread)) job->weights_are_new = 1;
    barrier(pool);
  }
  if (job->weights_are_new) {
    copy_weights(&request->read, request->state, 1, thread, THREADS);
    barrier(pool);
  }
  const Batch batch = {.inputs = request->inputs, .outputs = request->outputs, .count = request->samples,
                       .weights_are_prepared = !job->weights_are_new};
  run_steps(&(Call){.sequence = job->sequence, .all = batch}, thread);
  copy_weights(&request->written, request->state, 0, thread, THREADS);
}

static void run_in_team(void *argument) {
  Job *job = argument;
  const int thread = job->host->openmp.thread_number();
  if (job->host->openmp.team_size() < THREADS || thread >= THREADS) return;
  run_job(job, thread);
  if (thread == 0) job->was_run = 1;
}

enum { WEIGHTS_CHANGED = -1 };

// Reads the weights, runs one program, and writes gradients or statistics back. Returns 0, that, or an error number.
int convgen_call(Host *host, const Request *request) {
  union {
    Sequence sequence;
    char room[sizeof(Sequence) + sizeof(int64_t)];
  } one = {.sequence = {.model = &host->on_openmp, .length = 1}};
  one.sequence.programs[0] = request->program;
  Job job = {host, request, &one.sequence, !host->last_weights || !host->has_run, 0, 0};
#if THREADS > 1
  if (!host->has_run) host->on_openmp.pool = (Pool){.lock = MUTEX_INITIALIZER, .wake = CONDITION_INITIALIZER};
#endif
  host->has_run = 1;
  convgen_open(&host->on_openmp, request->state, host->workspace);
  if (THREADS > 1 && host->openmp.parallel) host->openmp.parallel(run_in_team, &job, (unsigned)host->openmp.threads, 0);
  if (!job.was_run) {
    one.sequence.model = &host->on_own_threads;
    convgen_open(&host->on_own_threads, request->state, host->workspace);
    const int error = run_on_all(&host->on_own_threads.pool, run_job, &job);
    if (error) return error;
  }
  if (request->verifies) return job.checksum == *request->checksum ? 0 : WEIGHTS_CHANGED;
  *request->checksum = job.checksum;
  return 0;
}

void convgen_close_host(Host *host) { convgen_close(&host->on_own_threads); }

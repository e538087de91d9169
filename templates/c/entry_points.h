// The library's entry points. Each gives 0, or an error number. The caller provides all memory: the
// state, a workspace, and a zeroed Model of `convgen_model_bytes`, all aligned to 128 bytes.
typedef struct {
  real *state, *workspace;
  Pool pool;
} Model;

enum { PREDICT = 1, EVALUATE = 2, GRADIENTS = 4, UPDATE = 8 };
typedef struct {
  Model *model;
  int programs;
  Batch all;             // every sample of the call
  const real *controls;  // a row for each step
  real *metrics;         // likewise
} Request;

static void serve_request(const void *argument, int index) {
  const Request *request = argument;
  Model *model = request->model;
  real *const state = model->state, *const arena = model->workspace;
  const Task task = {&model->pool, {index, TASKS}, state, arena, arena + ARENA_SIZE + index * SCRATCH_SIZE};
  const unsigned long callers_mode = float_mode();
  set_float_mode(callers_mode | FLUSH_DENORMALS);

  Batch batch = request->all;
  for (long step = 0; step == 0 || step * BATCH < request->all.count; step++) {
    batch.start = step * BATCH;
    batch.count = smaller(BATCH, request->all.count - batch.start);
    if (request->controls) {
      if (index == 0) memcpy(state + CONTROLS_AT, request->controls + step * CONTROLS, CONTROLS * sizeof(real));
      barrier(task.pool);
    }
    if (request->programs & PREDICT) predict(&task, &batch);
    if (request->programs & EVALUATE) evaluate(&task, &batch);
    if (request->programs & GRADIENTS) gradients(&task, &batch);
    if (request->metrics && index == 0)
      memcpy(request->metrics + step * METRICS, state + METRICS_AT, METRICS * sizeof(real));
    if (request->programs & UPDATE) update(&task, &batch);
  }
  set_float_mode(callers_mode);
}

static int submit(Request request) { return run_on_all(&request.model->pool, serve_request, &request); }

const long convgen_model_bytes = sizeof(Model);
const long convgen_state_size = STATE_SIZE, convgen_workspace_size = WORKSPACE_SIZE;
const long convgen_metrics = METRICS;

void convgen_open(Model *model, real *state, real *workspace) {
  model->state = state;
  model->workspace = workspace;
}

void convgen_close(Model *model) { stop_workers(&model->pool); }

int convgen_predict(Model *model, const Samples *samples, real *results) {
  return submit((Request){model, PREDICT, {samples, NULL, 0, samples->count, results}, NULL, NULL});
}

int convgen_evaluate(Model *model, const Samples *samples, real *metrics) {
  return submit((Request){model, EVALUATE, {samples, NULL, 0, samples->count, NULL}, NULL, metrics});
}

// Takes one batch at most.
int convgen_gradients(Model *model, const Samples *samples, const real *controls, real *metrics) {
  return submit((Request){model, GRADIENTS, {samples, NULL, 0, samples->count, NULL}, controls, metrics});
}

int convgen_update(Model *model, const real *controls) {
  return submit((Request){model, UPDATE, {NULL, NULL, 0, 0, NULL}, controls, NULL});
}

// A training step for each batch of the `count` samples in `order`.
int convgen_run(Model *model, const Samples *samples, const int64_t *order, long count, const real *controls,
                real *metrics) {
  return submit((Request){model, GRADIENTS | UPDATE, {samples, order, 0, count, NULL}, controls, metrics});
}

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
    if (request->controls && index == 0)
      memcpy(state + CONTROLS_AT, request->controls + step * CONTROLS, CONTROLS * sizeof(real));
    if (request->controls || step > 0) barrier(task.pool);  // the controls are in, and the last metrics are out
    if (request->programs & PREDICT) predict(&task, &batch);
    if (request->programs & EVALUATE) evaluate(&task, &batch);
    if (request->programs & GRADIENTS) gradients(&task, &batch);
    if (request->metrics && index == 0)
      memcpy(request->metrics + step * METRICS, state + METRICS_AT, METRICS * sizeof(real));
    if (request->programs & UPDATE) update(&task, &batch);
    batch.weights_are_prepared = 1;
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

// With `again` the caller promises that its last call was the same one, and that the state has not changed.
int convgen_predict(Model *model, const Samples *samples, real *results, int again) {
  const Batch all = {.samples = samples, .count = samples->count, .results = results, .weights_are_prepared = again};
  return submit((Request){model, PREDICT, all, NULL, NULL});
}

int convgen_evaluate(Model *model, const Samples *samples, real *metrics, int again) {
  const Batch all = {.samples = samples, .count = samples->count, .weights_are_prepared = again};
  return submit((Request){model, EVALUATE, all, NULL, metrics});
}

// Takes one batch at most.
int convgen_gradients(Model *model, const Samples *samples, const real *controls, real *metrics) {
  return submit((Request){model, GRADIENTS, {.samples = samples, .count = samples->count}, controls, metrics});
}

int convgen_update(Model *model, const real *controls) {
  return submit((Request){model, UPDATE, {.count = 0}, controls, NULL});
}

// A training step for each batch of the `count` samples in `order`.
int convgen_run(Model *model, const Samples *samples, const int64_t *order, long count, const real *controls,
                real *metrics) {
  const Batch all = {.samples = samples, .order = order, .count = count};
  return submit((Request){model, GRADIENTS | UPDATE, all, controls, metrics});
}

enum Control { {{ layout.control_names | map("upper") | join(", ") }}, CONTROLS };
constexpr int METRICS = {{ layout.metrics.stop - layout.metrics.start }};

// Where the current step finds its samples and controls, and leaves its metrics. Each step moves it on, so all steps
// are the same launches with the same arguments, and a graph of them serves any data.
struct Feed {
  const void *inputs, *targets;
  long long inputs_type, targets_type;
  const long long* order;
  const real* controls;
  real* metrics;
};

// In a kernel whose blocks each carry one sample: its place in the batch.
SCALAR_FUNCTION Index carried_sample() { return blockIdx.x; }

// Whether `block` is one of the next `count` of its launch. If not, it counts on from those.
SCALAR_FUNCTION bool is_among(unsigned& block, Index count) {
  if (block < count) return true;
  block -= count;
  return false;
}

// ---- Samples ----

enum Control { {{ controls | map("upper") | join(", ") }}, CONTROLS };
constexpr int METRICS = {{ metric_count }};

// Where the current step finds its samples and controls, and leaves its metrics. Each step moves it on, so all steps
// are the same launches with the same arguments, and a graph of them serves any data.
struct Feed {
  const void *inputs, *targets;
  long long inputs_type, targets_type;
  const long long* order;
  const real* controls;
  real* metrics;
};

// The data set stays on the device in the type that it came in.
SCALAR_FUNCTION real data_value(const void* data, int type, long long at) {
  switch (type) {
    case 0: return real(static_cast<const unsigned char*>(data)[at]);
    case 1: return real(static_cast<const long long*>(data)[at]);
    case 2: return real(static_cast<const float*>(data)[at]);
    default: return real(static_cast<const double*>(data)[at]);
  }
}

// ---- Inputs and outputs ----

enum InputNumber { {% for name in inputs %}{{ name | upper }}_ARRAY, {% endfor %}INPUT_ARRAYS };
constexpr int STEP_INPUTS = {{ step_inputs }};  // such as the learning rate, padded to 16 bytes

// A per-sample input stays on the device in the type that it came in.
struct InputArray {
  const void* values;
  long long type;
};

// Where the current step finds its inputs and leaves its outputs. Each step advances it, so all steps are the same
// launches with the same arguments, and one graph of them serves any data.
struct Feed {
  real step_inputs[STEP_INPUTS];
  real ended_step_inputs[STEP_INPUTS];  // for programs that run after the feed has advanced
  const real* next_step_inputs;
  const long long* order;
  const real* outputs_in_state;
  real* step_outputs;
  long long output_count;
  InputArray inputs[{{ "INPUT_ARRAYS" if inputs else 1 }}];
};

SCALAR_FUNCTION real input_value(InputArray input, long long at) {
  switch (int(input.type)) {
    case 0: return real(static_cast<const unsigned char*>(input.values)[at]);
    case 1: return real(static_cast<const long long*>(input.values)[at]);
    case 2: return real(static_cast<const float*>(input.values)[at]);
    default: return real(static_cast<const double*>(input.values)[at]);
  }
}

{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.groups(values.op, values.op.source.shape, domain) }}
{{ m.position("Columns::SIZE") }}
const int group = channel / OUTPUTS;
real value = 0;
{% call m.each_window() %}
const real* window_inputs = &source[(window * GROUPS + group) * INPUTS];
const real* tap_weights = &weights[((Index(tap) * OUTPUTS + channel % OUTPUTS) * GROUPS + group) * INPUTS];
for (int n = 0; n < INPUTS; n++) value += window_inputs[n] * tap_weights[n];
{% endcall %}


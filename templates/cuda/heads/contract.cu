{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.groups(values.op, values.op.source.shape, domain) }}
{{ m.position("Columns::WINDOWS") }}
real value = 0;
{% call m.each_cell() %}
const real* cell_inputs = &source[(cell * GROUPS + channel / OUTPUTS) * INPUTS];
for (int n = 0; n < INPUTS; n++) value += cell_inputs[n] * weights[(Index(tap) * INPUTS + n) * CHANNELS + channel];
{% endcall %}


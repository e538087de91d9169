{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.position("Columns::SIZE") }}
Pack<{{ width }}> value = {};
{% call m.each_window() %}
const auto winner = load<{{ width }}>(winners + window * CHANNELS + channel);
const auto share = load<{{ width }}>(source + window * CHANNELS + channel);
#pragma unroll
for (int n = 0; n < {{ width }}; n++) value[n] += winner[n] == tap ? share[n] : 0;
{% endcall %}


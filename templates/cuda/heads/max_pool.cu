{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.position("Columns::WINDOWS") }}
{{ m.on_load(values.source, width) -}}
Pack<{{ width }}> value = {}, winner = {};
bool is_first = true;
{% call m.each_cell() %}
const auto rival = {{ m.read(values.source, "cell", width) }};
#pragma unroll
for (int n = 0; n < {{ width }}; n++)  // the first wins a tie, and a NaN wins
  if (is_first || rival[n] > value[n] || (rival[n] != rival[n] && value[n] == value[n]))
    value[n] = rival[n], winner[n] = tap;
is_first = false;
{% endcall %}

{% if values.keeps_winners %}
store(winners + at, winner);
{% endif %}

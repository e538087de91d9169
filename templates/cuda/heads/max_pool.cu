{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.position("Columns::WINDOWS") }}
{{ m.on_load(values.source, width) -}}
Pack<{{ width }}> value = {}, winner = {};
bool is_first = true;
{% call m.each_cell(values.op.window) %}
const auto rival = {{ m.read(values.source, "cell", width) }};
#pragma unroll
for (int n = 0; n < {{ width }}; n++) {
  const bool wins = is_cell & (is_first | beats(rival[n], value[n]));
  value[n] = choose(wins, rival[n], value[n]), winner[n] = choose(wins, tap, winner[n]);
}
is_first &= !is_cell;
{% endcall %}

{% if values.keeps_winners %}
store(winners + at, winner);
{% endif %}

{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.position("Columns::WINDOWS") }}
real value = -INFINITY;
int winner = -1;
{% call m.each_cell() %}
const real rival = source[cell * CHANNELS + channel];
if (winner < 0 || rival > value || (rival != rival && value == value)) {  // the first wins a tie, and a NaN wins
  value = rival;
  winner = tap;
}
{% endcall %}

{% if values.keeps_winners %}
winners[at] = winner;
{% endif %}

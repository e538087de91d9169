{% import "cuda/macros.cu" as m %}
{{ m.axes(values.op.window) }}
{{ m.position("Columns::SIZE") }}
real value = 0;
{% call m.each_window() %}
if (winners[window * CHANNELS + channel] == tap) value += source[window * CHANNELS + channel];
{% endcall %}


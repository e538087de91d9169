const long long number = feed->order[{{ values.sample }}];
const real value = data_value(feed->{{ values.op.field }}, feed->{{ values.op.field }}_type, {{ values.place }});

const long long number = feed->order[{{ values.sample }}];
const real value = input_value(feed->inputs[{{ values.array }}], {{ values.index }});

const long long number = order[*step * BATCH + pixel / PIXELS];
const real value = data_value({{ values.field }}, {{ values.field }}_type, (number * CHANNELS + channel) * PIXELS + pixel % PIXELS);

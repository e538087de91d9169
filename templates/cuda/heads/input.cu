const long long number = feed->order[{{ values.sample }}], place = channel * PIXELS + pixel % PIXELS;
const real value = data_value(feed->{{ values.op.field }}, feed->{{ values.op.field }}_type, number * PIXELS * CHANNELS + place);

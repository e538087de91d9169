{% set shape = values.op.source.shape %}
constexpr int SOURCE_HEIGHT = {{ shape.height }}, SOURCE_WIDTH = {{ shape.width }};
const real y = clamp_max(clamp_min(rows[pixel], 0), SOURCE_HEIGHT - 1);
const real x = clamp_max(clamp_min(columns[pixel], 0), SOURCE_WIDTH - 1);
{% if values.op.interpolates %}
const real* const corner = source + ((pixel / PIXELS * SOURCE_HEIGHT + int(y)) * SOURCE_WIDTH + int(x)) * CHANNELS + channel;
const real down = y - floor_of(y), across = x - floor_of(x);
const Index right = across > 0 ? CHANNELS : 0, below = down > 0 ? SOURCE_WIDTH * CHANNELS : 0;
Vector<{{ width }}> value;
#pragma unroll
for (int n = 0; n < {{ width }}; n++) {
  const real upper = corner[n] + across * (corner[right + n] - corner[n]);
  const real lower = corner[below + n] + across * (corner[below + right + n] - corner[below + n]);
  value[n] = upper + down * (lower - upper);
}
{% else %}
const Index nearest = (pixel / PIXELS * SOURCE_HEIGHT + int(y + real(0.5))) * SOURCE_WIDTH + int(x + real(0.5));
const auto value = load<{{ width }}>(source + nearest * CHANNELS + channel);
{% endif %}

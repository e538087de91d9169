const auto value = grid_sample<CHANNELS, /*width*/ {{ width }}, /*interpolates*/ {{ values.op.interpolates | lower }}, /*sizes*/ {{
  values.op.source.shape.spatial_in(values.coordinates | length) | join(", ") }}>(source, {{ values.sample }}, channel
{%- for pointer in values.coordinates %}, {{ pointer }}[pixel]{% endfor %});

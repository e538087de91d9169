const Index place = at % (PIXELS * CHANNELS);
const real value = source[at - place
{%- for stride, size, source_stride in values.moves %} + place{{ " / %d" % stride if stride > 1 else "" }} % {{ size }}{{
  " * %d" % source_stride if source_stride > 1 else "" }}{% endfor %}];

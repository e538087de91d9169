const Index element = at % (PIXELS * CHANNELS);
const real value = source[at - element
{%- for stride, size, source_stride in values.moves %} + element{{ " / %d" % stride if stride > 1 else "" }} % {{ size }}{{
  " * %d" % source_stride if source_stride > 1 else "" }}{% endfor %}];

const auto value = load<{{ width }}>(
{% for end, pointer, channels, shift in values.parts %}
    {{ "" if loop.last else "channel < %d ? " % end }}&{{ pointer }}[pixel * {{ channels }} + channel{{
      " %s %d" % ("+" if shift > 0 else "-", shift | abs) if shift else "" }}]{{ ");" if loop.last else " :" }}
{% endfor %}

{# Parts of one type share a load, so that threads do not diverge. #}
{% set load = "load<%d>(" % width %}
const auto value = {{ load if values.has_one_type else "(" }}
{% for end, pointer, channels, shift in values.parts %}
{% set shifted = " %s %d" % ("+" if shift > 0 else "-", shift | abs) if shift else "" %}
{% set address = "&%s[pixel * %d + channel%s]" % (pointer, channels, shifted) %}
    {{ "" if loop.last else "channel < %d ? " % end }}{{ address if values.has_one_type else load ~ address ~ ")" }}{{
      ");" if loop.last else " :" }}
{% endfor %}

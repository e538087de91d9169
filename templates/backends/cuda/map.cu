{{ s.sizes(domain, uses) -}}
const Index at = thread_number</*threads*/ {{ threads }}>({{ block }}){{ " * %d" % epilogue.width if epilogue.width > 1 }};
if (at >= {{ elements }}) return;
{% if "pixel" in uses %}
const Index pixel = at{{ " / CHANNELS" if domain.channels > 1 }};
{% endif %}
{% if "channel" in uses %}
const int channel = {{ "at % CHANNELS" if domain.channels > 1 else 0 }};
{% endif %}
{{ m.gathered(gather, epilogue.width) }}{{ m.finish(epilogue) }}

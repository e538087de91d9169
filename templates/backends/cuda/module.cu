{{ header_text }}
{% for program, texts in functions.items() %}
// ---- Kernels for {{ program }} ----

{{ texts | join("\n") }}
{% endfor %}
// ---- The launches for a full batch. A training step is gradients and then update ----
{% for program, calls in launches.items() %}
//
// {{ program }}:
{% for call, names in calls %}
//   {{ ("%s<<<%d, %d%s>>>(%s)" % (call.function, call.blocks(options.batch), call.threads,
        ", %d" % call.shared_bytes if call.shared_bytes else "", names | join(", ")))
     | wordwrap(110, false, "\n//       ") }}
{% endfor %}
{% endfor %}

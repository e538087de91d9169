{{ header_text }}
{{ functions | join("\n") }}
// The launches for a full batch. A training step is gradients and then update.
// `state` holds weights, gradients and all else that outlives a step, and `arena` the temporary tensors.
{% for program, calls in launches.items() %}
//
// {{ program }}:
{% for call in calls %}
{% set arguments %}
{% for argument in call.arguments %}
{{ argument.name }}{{ "+%d" % argument.offset if argument.offset else "" }}{{ "" if loop.last else ", " }}
{%- endfor %}
{% endset %}
//   {{ ("%s<<<%d, %d%s>>>(%s)" % (call.function, call.blocks(options.batch), call.threads,
        ", %d" % call.shared_bytes if call.shared_bytes else "", arguments))
     | wordwrap(110, false, "\n//       ") }}
{% endfor %}
{% endfor %}

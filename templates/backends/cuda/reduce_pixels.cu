{{ s.sizes(domain, uses) -}}
{{ s.partition(work, threads, "CHANNELS", epilogue.width) }}
const Work work({{ block }});
{% if "channel" in uses or epilogue.uses_at or gather and gather.uses_at %}
const int channel = work.column;
{% endif %}
{{ m.accumulators(epilogue.reductions, epilogue.width) -}}
{% if not pixels %}
work.each_row_of_sample</*unrolled*/ {{ unrolled }}, PIXELS>([&](Index pixel) {
{% else %}
work.each_row</*unrolled*/ {{ unrolled }}>({{ pixels }}, [&](Index pixel) {
{% endif %}
  {{ m.element(epilogue, gather) | trim | indent(2) }}
});
{{ m.merges("work", epilogue.reductions) }}

{# What kernels do with each element. Each macro prints whole lines with no indent; callers add theirs.
   A kernel may declare more constants than it needs: `convgen/cuda/pruning.py` takes out the rest. #}

{% macro gather_value(head, width, domain) %}
{% set values = head.values %}
{% include "backends/cuda/gathers/" ~ head.template ~ ".cu" %}
{% endmacro %}

{% macro element(head, epilogue, domain) %}
{% if head %}
{{ gather_value(head, epilogue.width, domain) -}}
{% endif %}
{{ finish(epilogue) }}
{% endmacro %}

{# Defines the function that stands for a source which is never stored. #}
{% macro on_load(source, width) %}
{% if source.maps %}
{{ loads(source.maps.loads_at("channel"), width) -}}
const auto {{ source.name }} = [&](Index pixel) {
{% filter indent(2, first=true) %}
const Index at = pixel * CHANNELS + channel;
{% if source.head %}
{{ gather_value(source.head, width, source.domain) -}}
{% endif %}
{{ loads(source.maps.loads_at("at"), width) -}}
{% if source.maps.assignments %}
Vector<{{ width }}> made;
#pragma unroll
for (int n = 0; n < {{ width }}; n++) {
  {{ formulas(source.maps) | trim | indent(2) }}
  made[n] = {{ source.result }};
}
return made;
{% else %}
return value;
{% endif %}
{% endfilter %}
};
{% endif %}
{% endmacro %}

{% macro formulas(epilogue) %}
{% if epilogue.draws_noise %}
const unsigned element = at % (PIXELS * CHANNELS){{ " + n" if epilogue.width > 1 }};
{% endif %}
{% for name, formula in epilogue.assignments %}
const real {{ name }} = {{ formula }};
{% endfor %}
{% endmacro %}

{% macro loads(vectors, width) %}
{% for vector in vectors %}
const auto {{ vector.name }} = load<{{ width }}>({{ vector.pointer }} + {{ vector.offset }});
{% endfor %}
{% endmacro %}

{# A wide epilogue gathers each channel of a vector in an accumulator of its own, unless `together`. #}
{% macro finish(epilogue, together=false) %}
{% if epilogue.width == 1 %}
{{ formulas(epilogue) -}}
{% for store in epilogue.stores %}
{{ store.pointer }}[at] = {{ store.value }};
{% endfor %}
{% for reduction in epilogue.reductions %}
{{ reduction.name }}.add({{ reduction.term }});
{% endfor %}
{% else %}
{% set made = epilogue.stores | rejectattr("vector", "eq", "value") | list %}
{{ loads(epilogue.loads, epilogue.width) -}}
{% if made %}
Vector<{{ epilogue.width }}> {{ made | map(attribute="vector") | join(", ") }};
{% endif %}
{% if made or epilogue.reductions %}
#pragma unroll
for (int n = 0; n < {{ epilogue.width }}; n++) {
{% filter indent(2, first=true) %}
{{ formulas(epilogue) -}}
{% for store in made %}
{{ store.vector }}[n] = {{ store.value }};
{% endfor %}
{% for reduction in epilogue.reductions %}
{{ reduction.name }}{{ "" if together else ".each[n]" }}.add({{ reduction.term }});
{% endfor %}
{% endfilter %}
}
{% endif %}
{% for store in epilogue.stores %}
{% if store.pointer %}
store({{ store.pointer }} + at, {{ store.vector }});
{% endif %}
{% if store.rounded %}
store_rounded({{ store.rounded }} + at, {{ store.vector }});
{% endif %}
{% endfor %}
{% endif %}
{% endmacro %}

{% macro accumulators(reductions, width=1) %}
{% for reduction in reductions %}
auto {{ reduction.name }} = {{ "Accumulators<%s, %d>" % (reduction.type, width) if width > 1 else reduction.type }}::empty();
{% endfor %}
{% endmacro %}

{# Stores what a block's threads have gathered. `sharing` is the object that shared the work out among them. #}
{% macro merges(sharing, reductions) %}
{% for reduction in reductions %}
{{ sharing }}.merge({{ reduction.name }}, [&](Index at, {{ reduction.type }} merged) {
{%- for pointer, member in reduction.stores %} {{ pointer }}[at] = merged{{ member }};{% endfor %} });
{% endfor %}
{% endmacro %}

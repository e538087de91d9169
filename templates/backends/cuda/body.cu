{% import "backends/cuda/epilogue.cu" as m %}
{% import "backends/cuda/shapes.cu" as s %}
{% include "backends/cuda/" ~ template ~ ".cu" %}

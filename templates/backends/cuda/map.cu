{% import "backends/cuda/epilogue.cu" as m %}
{% import "backends/cuda/shapes.cu" as s %}
{{ s.sizes(domain) }}
const Index at = thread_number<THREADS>(blockIdx.x){{ " * %d" % epilogue.width if epilogue.width > 1 }};
if (at >= {{ elements }}) return;
const Index pixel = at{{ " / CHANNELS" if domain.channels > 1 }};
const int channel = at % CHANNELS;
{{ m.element(head, epilogue, domain) }}

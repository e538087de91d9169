"""Compiles a build request to the `CudaModule` that the engine runs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.common.templates import render
from convgen.backends.cuda.emit.source import render_source
from convgen.backends.cuda.kernels.plan import CudaOptions, LaunchPlan
from convgen.backends.cuda.schedule.programs import Schedule, schedule
from convgen.graph.primitives import Output
from convgen.runtime.cuda.feed import step_input_count
from convgen.runtime.cuda.module import CudaModule

FIRST_WITH_TF32 = 80  # those of sm_75 take neither tf32 nor bfloat16


def schedule_module(
    request: BuildRequest, architecture: int, chooser: Callable[[Sequence[LaunchPlan]], LaunchPlan] | None = None
) -> Schedule:
    options = CudaOptions(**asdict(request.options), architecture=architecture)
    if architecture < FIRST_WITH_TF32 or options.precision == "float64":
        options = replace(options, products="exact")
    return schedule(request.programs(), options, chooser)


def render_module(request: BuildRequest, scheduled: Schedule) -> CudaModule:
    interface = request.interface
    feed = render("backends/cuda/header/feed.cu", inputs=interface.inputs, step_inputs=step_input_count(interface))
    source = render_source(scheduled, request.module.name, feed, interface.state_bytes)
    output_offsets = {
        program.name: {
            kernel.head.op.name: scheduled.output_offsets[kernel.head]
            for kernel in program.kernels
            if kernel.head and isinstance(kernel.head.op, Output)
        }
        for program in request.programs()
    }
    products, arena_bytes = scheduled.options.products, scheduled.arena_size
    return CudaModule(source.text, source.header, source.units, source.launches, products, arena_bytes, output_offsets)

"""Compiles programs to the `Module` that the CUDA engine runs."""

from convgen.backends.common.templates import render
from convgen.backends.cuda.emit.source import render_source
from convgen.backends.cuda.schedule.programs import Schedule
from convgen.graph.programs import Programs
from convgen.runtime.cuda.module import Module


def render_module(programs: Programs, schedule: Schedule) -> Module:
    layout, options = programs.layout, schedule.options
    metric_count, state_size = layout.metrics.stop - layout.metrics.start, layout.size * layout.itemsize
    feed = render("backends/cuda/header/feed.cu", controls=layout.control_names, metric_count=metric_count)
    source = render_source(schedule, programs.name, feed, state_size)
    return Module(
        source.text,
        source.header,
        source.pieces,
        source.launches,
        options.precision,
        options.products,
        options.batch,
        state_size=state_size,
        arena_size=schedule.arena_size,
        output_size=programs.output.size,
        result_offset=next(iter(schedule.output_offsets.values()), None),
        controls_offset=layout.controls.start,
        metrics_offset=layout.metrics.start,
        metric_count=metric_count,
    )

"""Prints a schedule as CUDA source, and lists the launches for the engine."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain

from convgen.backends.common.names import comment
from convgen.backends.common.templates import render
from convgen.backends.cuda.emit.functions import Function, functions_of
from convgen.backends.cuda.emit.units import translation_units
from convgen.backends.cuda.kernels.grids import batch_total
from convgen.backends.cuda.schedule.programs import Schedule
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda.module import Launch, TranslationUnit

_MOST_NARROW_ELEMENTS = 1 << 30  # for 32-bit offsets; half their range, since tiles reach past a tensor's end


@dataclass(frozen=True)
class Source:
    text: str  # the kernels and launches, for the reader
    header: str
    units: tuple[TranslationUnit, ...]
    launches: dict[str, tuple[Launch, ...]]


def render_source(schedule: Schedule, title: str, feed: str, state_size: int) -> Source:
    """`feed` is the CUDA that declares the `Feed`."""
    options, functions = schedule.options, functions_of(schedule.launches)
    texts = {function: function.text() for function in set(functions.values())}
    definitions: dict[str, dict[str, str]] = {}
    by_program: defaultdict[str, dict[Function, str]] = defaultdict(dict)
    listing: dict[str, list[tuple[Launch, list[str]]]] = {program: [] for program in schedule.launches}
    for program, launches in schedule.launches.items():
        for placed in launches:
            call, kernel = placed.job.call, functions[placed.job]
            needed = [*(functions[callee] for callee in call.callees), kernel]
            definitions[kernel.name] = {function.name: texts[function] for function in needed}
            by_program[program] |= {function: texts[function] for function in needed if function.program == program}
            grids = call.fused_grids or (call.grid,)
            launch = Launch(kernel.name, grids, call.threads, placed.arguments, call.shared_bytes)
            listing[program].append((launch, [parameter.buffer_name() for parameter in call.parameters]))
    launched = {program: tuple(launch for launch, _ in calls) for program, calls in listing.items()}
    wide = _most_elements(schedule, state_size) > _MOST_NARROW_ELEMENTS
    values = {"name": comment(title), "options": options}
    header = render("backends/cuda/header.cu", feed=feed, wide=wide, **values)
    text = render("backends/cuda/module.cu", functions=by_program, launches=listing, **values)
    return Source(text, header, translation_units(definitions, launched), launched)


def _most_elements(schedule: Schedule, state_size: int) -> int:
    """A bound for any offset that a kernel computes."""
    options, launches = schedule.options, chain(*schedule.launches.values())
    buffers = {parameter.buffer for placed in launches for parameter in placed.job.call.parameters}
    sizes = (batch_total(b.shape, b.shape.size, options.batch) for b in buffers if isinstance(b, Tensor))
    return max(state_size // options.real_bytes, schedule.arena_size // options.real_bytes, *sizes)

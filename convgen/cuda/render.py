"""Prints a schedule as one CUDA source file, and lists the launches for the engine."""

from collections import Counter
from dataclasses import dataclass, field

from convgen.codegen.names import Namer, comment
from convgen.codegen.templates import render
from convgen.cuda.schedule import Placed, Schedule
from convgen.runtime.cuda_module import Launch, Module

_MOST_NARROW_ELEMENTS = 1 << 30  # for 32-bit offsets; half their range, since tiles reach past a tensor's end


@dataclass(frozen=True)
class _Function:
    name: str
    comments: list[str]
    threads: int
    resident: int
    parameters: tuple[str, ...]
    body: str
    users: dict[str, None] = field(default_factory=dict)  # other kernels that have the same text


def render_module(schedule: Schedule) -> Module:
    programs, options = schedule.programs, schedule.options
    namer = Namer()
    functions: dict[object, _Function] = {}

    def launch(placed: Placed) -> Launch:
        call = placed.call
        body = render(f"cuda/{call.template}.cu", **call.values).rstrip()
        text = call.threads, call.resident, _declarations(placed), body
        if text not in functions:
            comments = [*placed.summary, call.note] if call.note else placed.summary
            functions[text] = _Function(namer.fresh(placed.name), comments, *text)
        functions[text].users[comment(placed.name)] = None
        return Launch(functions[text].name, call.grid, call.threads, placed.arguments, call.shared_bytes)

    # Training goes first, so that its kernels get the plain names.
    names = sorted(schedule.launches, key=lambda name: name not in ("gradients", "update"))
    launches = {name: tuple(map(launch, schedule.launches[name])) for name in names}
    largest = max(programs.layout.size, schedule.arena_size, options.batch * programs.output.size)
    source = render(
        "cuda/module.cu",
        name=comment(programs.name),
        options=options,
        wide=largest > _MOST_NARROW_ELEMENTS,
        functions=functions.values(),
        launches=launches,
    )
    metrics = programs.layout.metrics
    return Module(
        source,
        launches,
        options.precision,
        options.batch,
        state_size=programs.layout.size,
        arena_size=schedule.arena_size,
        output_size=programs.output.size,
        metric_count=metrics.stop - metrics.start,
    )


def _declarations(placed: Placed) -> tuple[str, ...]:
    """Pointers promise not to overlap, unless the kernel overwrites something that it reads."""
    parameters = placed.call.parameters
    uses = Counter(placed.arguments)
    in_place = any(p.is_written and uses[a] > 1 for p, a in zip(parameters, placed.arguments, strict=True))
    promise = "" if in_place else " __restrict__"
    return tuple(f"{p.type}{promise if p.type.endswith('*') else ''} {p.name}" for p in parameters)

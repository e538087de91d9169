"""Prints a schedule as CUDA source, and lists the launches for the engine."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from textwrap import TextWrapper

from convgen.codegen.names import Namer, comment
from convgen.codegen.templates import render
from convgen.cuda.pieces import cut
from convgen.cuda.plan import Call, Job
from convgen.cuda.schedule import Placed, Schedule
from convgen.runtime.cuda_module import Launch, Module

_MOST_NARROW_ELEMENTS = 1 << 30  # for 32-bit offsets; half their range, since tiles reach past a tensor's end
_LINE = 120
_SHORTEST_PIECE = 20
_GAP = re.compile(r"(,|[=+?:]|\)(?= \w)|&&|\|\|) ")


@dataclass(frozen=True)
class _Function:
    name: str
    comments: list[str]
    threads: int
    resident: int | None  # none for a function that is no launch of its own
    parameters: str
    body: str
    callees: tuple[str, ...]
    users: dict[str, None] = field(default_factory=dict)  # other kernels that have the same text


class _Functions:
    """Kernels with the same text share one function."""

    def __init__(self) -> None:
        self.all: dict[object, _Function] = {}
        self._namer = Namer()

    def kernel(self, placed: Placed) -> str:
        callees: list[str] = []

        def invocation(job: Job, arguments: list[str], indent: int) -> str:
            callees.append(self._callee(job))
            return _listed(f"{callees[-1]}(", arguments, indent, indent + 4) + ");"

        body = _body(placed.job.call, invocation=invocation)
        return self._named(placed.job, placed.job.call.resident, _declarations(placed), body, *callees)

    def _callee(self, job: Job) -> str:
        """A job's kernel as a function for another one, which says what block it is."""
        declarations = ["unsigned block", *(f"{parameter.type} {parameter.name}" for parameter in job.call.parameters)]
        return self._named(job, None, declarations, _body(job.call).replace("blockIdx.x", "block"))

    def _named(self, job: Job, resident: int | None, declarations: list[str], body: str, *callees: str) -> str:
        text = job.call.threads, resident, _listed("", declarations, 4, 4), body, callees
        key = job.call.threads, resident, _anonymous(" ".join([*declarations, body]), job.call.layer_names)
        if key not in self.all:
            comments = [*job.summary, job.call.note] if job.call.note else job.summary
            self.all[key] = _Function(self._namer.fresh(job.name), comments, *text)
        self.all[key].users[comment(job.name)] = None
        return self.all[key].name


def render_module(schedule: Schedule) -> Module:
    programs, options, layout = schedule.programs, schedule.options, schedule.programs.layout
    functions = _Functions()

    def launch(placed: Placed) -> Launch:
        call = placed.job.call
        grids = call.side_grids or (call.grid,)
        return Launch(functions.kernel(placed), grids, call.threads, placed.arguments, call.shared_bytes)

    # Training goes first, so that its kernels get the plain names.
    names = sorted(schedule.launches, key=lambda name: name not in ("gradients", "update"))
    launches = {name: tuple(map(launch, schedule.launches[name])) for name in names}
    header = render(
        "cuda/header.cu",
        name=comment(programs.name),
        options=options,
        layout=layout,
        wide=max(layout.size, schedule.arena_size) > _MOST_NARROW_ELEMENTS,
        bodies="".join(function.body for function in functions.all.values()),
    )
    texts = {function.name: render("cuda/function.cu", function=function) for function in functions.all.values()}
    definitions = {
        function.name: {name: texts[name] for name in (*function.callees, function.name)}
        for function in functions.all.values()
        if function.resident
    }
    return Module(
        render("cuda/module.cu", header_text=header, functions=texts.values(), options=options, launches=launches),
        header,
        cut(definitions, launches),
        launches,
        options.precision,
        options.products,
        options.batch,
        state_size=layout.size,
        arena_size=schedule.arena_size,
        output_size=programs.output.size,
        result_offset=schedule.result_offset,
        controls_offset=layout.controls.start,
        metrics_offset=layout.metrics.start,
        metric_count=layout.metrics.stop - layout.metrics.start,
    )


def _body(call: Call, **more: object) -> str:
    return _tidied(render(f"cuda/{call.template}.cu", **call.values, **more).rstrip())


def _declarations(placed: Placed) -> list[str]:
    """Pointers promise not to overlap, unless the kernel overwrites something that it reads.

    What a chain writes its other threads may read after a barrier, so those pointers make no promise either.
    """
    call = placed.job.call
    uses = Counter(placed.arguments)
    in_place = any(p.is_written and uses[a] > 1 for p, a in zip(call.parameters, placed.arguments, strict=True))
    return [
        f"{p.type} {p.name}"
        if in_place or not p.type.endswith("*") or (p.is_written and call.template == "chain")
        else f"{p.type} __restrict__ {p.name}"
        for p in call.parameters
    ]


def _anonymous(text: str, names: Sequence[str]) -> str:
    """What is left of a function's text without these names, and the line breaks that their lengths cause."""
    numbers = {name: f"${number}" for number, name in enumerate(names)}
    return " ".join(re.sub(r"\w+", lambda word: numbers.get(word[0], word[0]), text).split()) if names else text


def _tidied(body: str) -> str:
    """Pragmas take the indent of their loops, and long statements go on over several lines."""
    lines = re.sub(r"(?m)^ *(#pragma.*)\n( *)", r"\2\1\n\2", body).splitlines()
    return "\n".join(map(_broken, lines))


def _broken(line: str) -> str:
    """At the last of the outermost gaps, and rather after a comma or a bracket than after an operator."""
    indent = len(line) - len(line.lstrip())
    ends = [gap.end() for gap in _GAP.finditer(line[:_LINE]) if gap.end() > indent + _SHORTEST_PIECE]
    if len(line) <= _LINE or "//" in line or not ends:
        return line

    def awkwardness(end: int) -> tuple[int, bool]:
        depth = sum(map(line[:end].count, "([")) - sum(map(line[:end].count, ")]"))
        return depth, line[end - 2] not in ",)"

    end = min(reversed(ends), key=awkwardness)
    return f"{line[:end].rstrip()}\n{_broken(' ' * (indent + 4) + line[end:])}"


def _listed(opening: str, items: list[str], indent: int, hanging: int) -> str:
    """Lines that break only between items."""
    unbroken = opening + ", ".join(item.replace(" ", "\0") for item in items)
    wrapper = TextWrapper(_LINE - len(") {"), " " * indent, " " * hanging, break_long_words=False)
    return wrapper.fill(unbroken).replace("\0", " ")

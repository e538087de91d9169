"""Prints a schedule as CUDA source, and lists the launches for the engine."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from convgen.backends.common.names import Namer, comment
from convgen.backends.common.templates import render
from convgen.backends.cuda.emit.line_breaking import function_text
from convgen.backends.cuda.emit.pruning import without_dead_definitions, without_dead_locals, words
from convgen.backends.cuda.emit.units import cut
from convgen.backends.cuda.kernels.plan import Call, Job
from convgen.backends.cuda.schedule.programs import Placed, Schedule
from convgen.runtime.cuda.module import Launch, Piece

_MOST_NARROW_ELEMENTS = 1 << 30  # for 32-bit offsets; half their range, since tiles reach past a tensor's end


@dataclass(frozen=True)
class Source:
    text: str  # all of it, for the reader
    header: str
    pieces: tuple[Piece, ...]
    launches: dict[str, tuple[Launch, ...]]


@dataclass(frozen=True)
class _Function:
    name: str
    program: str  # the first that needs it
    comments: list[str]
    text: str
    callees: tuple[str, ...] | None  # none for a function that is no launch of its own
    users: dict[str, None] = field(default_factory=dict)  # other kernels that have the same text


class _Functions:
    """Kernels with the same text share one function. It takes only the parameters that it uses."""

    def __init__(self) -> None:
        self.all: dict[object, _Function] = {}
        self._namer = Namer()
        self._programs: dict[str, str] = {}  # for each kernel's name, the first that has it

    def launch(self, placed: Placed, program: str) -> tuple[Launch, list[str]]:
        """Also gives the names of its arguments."""
        call = placed.job.call
        callees: list[str] = []

        def invocation(job: Job, block: str, arguments: list[str]) -> str:
            """A job's kernel as a function for another one, which says what block it is."""
            body = _body(job.call).replace("blockIdx.x", "block")
            declared = ["unsigned block", *(f"{parameter.type} {parameter.name}" for parameter in job.call.parameters)]
            used = _used(declared, body)
            callees.append(self._named(job, program, "SCALAR_FUNCTION void", [declared[n] for n in used], body))
            scope = "::" if callees[-1] in call.layer_names else ""  # a tensor may have the same name
            return f"{scope}{callees[-1]}({', '.join([block, *arguments][n] for n in used)});"

        body, declared = _body(call, invocation=invocation), _declarations(placed)
        used = _used(declared, body)
        # Without a least number of min_blocks blocks, the assembler spills to reach one of its own choosing.
        head = f'extern "C" __global__ void __launch_bounds__({call.threads}, {call.min_blocks})'
        name = self._named(placed.job, program, head, [declared[n] for n in used], body, tuple(callees))
        arguments = tuple(placed.arguments[n] for n in used)
        launch = Launch(name, call.fused_grids or (call.grid,), call.threads, arguments, call.shared_bytes)
        return launch, [call.parameters[n].buffer_name for n in used]

    def _named(
        self, job: Job, program: str, head: str, declared: list[str], body: str, callees: tuple[str, ...] | None = None
    ) -> str:
        key = _anonymous(" ".join([head, *declared, body]), job.call.layer_names)
        if key not in self.all:
            is_variant = self._programs.setdefault(job.name, program) != program
            name = self._namer.fresh(f"{job.name}_in_{program}" if is_variant else job.name)
            comments = [*job.summary, job.call.note] if job.call.note else job.summary
            self.all[key] = _Function(name, program, comments, function_text(f"{head} {name}", declared, body), callees)
        self.all[key].users[comment(job.name)] = None
        return self.all[key].name


def render_source(schedule: Schedule, title: str, feed: str, state_size: int) -> Source:
    """`feed` is the CUDA that declares the `Feed`. The first programs' kernels get the plain names."""
    options = schedule.options
    functions = _Functions()
    listing = {
        name: [functions.launch(placed, name) for placed in schedule.launches[name]] for name in schedule.launches
    }
    launches = {name: tuple(launch for launch, _ in calls) for name, calls in listing.items()}
    texts = {
        function.name: render("backends/cuda/function.cu", function=function) for function in functions.all.values()
    }
    by_program: defaultdict[str, list[str]] = defaultdict(list)
    for function in functions.all.values():
        by_program[function.program].append(texts[function.name])
    definitions = {
        function.name: {name: texts[name] for name in (*function.callees, function.name)}
        for function in functions.all.values()
        if function.callees is not None
    }
    header = render(
        "backends/cuda/header.cu",
        name=comment(title),
        options=options,
        feed=feed,
        wide=max(state_size, schedule.arena_size) // options.real_bytes > _MOST_NARROW_ELEMENTS,
    )
    header = without_dead_definitions(header, "".join(texts.values()))
    return Source(
        render("backends/cuda/module.cu", header_text=header, functions=by_program, options=options, launches=listing),
        header,
        cut(definitions, launches),
        launches,
    )


def _body(call: Call, **more: object) -> str:
    text = render(f"backends/cuda/{call.template}.cu", **call.values, **more).rstrip()
    return without_dead_locals(f"constexpr int THREADS = {call.threads};\n{text}")


def _used(declarations: list[str], body: str) -> list[int]:
    named = words(body)
    return [number for number, declaration in enumerate(declarations) if declaration.split()[-1] in named]


def _declarations(placed: Placed) -> list[str]:
    """Pointers promise not to overlap, unless the kernel overwrites something that it reads.

    What a megakernel writes its other threads may read after a barrier, so those pointers make no promise either.
    """
    call = placed.job.call
    uses = Counter(placed.arguments)
    in_place = any(p.is_written and uses[a] > 1 for p, a in zip(call.parameters, placed.arguments, strict=True))
    return [
        f"{p.type} {p.name}"
        if in_place or not p.type.endswith("*") or (p.is_written and call.template == "megakernel")
        else f"{p.type} __restrict__ {p.name}"
        for p in call.parameters
    ]


def _anonymous(text: str, names: Sequence[str]) -> str:
    """What is left of a function's text without these names."""
    numbers = {name: f"${number}" for number, name in enumerate(names)}
    return re.sub(r"(?:::)?\w+", lambda word: numbers.get(word[0], word[0]), text) if names else text

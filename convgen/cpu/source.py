"""Prints schedules as one C file."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from convgen.codegen.names import Namer, comment, tensor_name
from convgen.codegen.templates import render
from convgen.cpu.job import Job, PerTask
from convgen.cpu.machine import Setup
from convgen.cpu.memory import SLACK, Memory, assign_memory, workspace_sizes
from convgen.cpu.schedule import Pass, Phase, Schedule, schedule_all
from convgen.errors import Error
from convgen.graph.primitives import storage
from convgen.graph.programs import Programs
from convgen.graph.state import METRICS, aligned
from convgen.graph.tensor import Tensor

_LINE_WIDTH = 116
_MOST_STREAMS = 4
# A function gets those of these parameters that its body names.
_CONTEXT = {
    "batch": "const Batch *batch",
    "first": "long first",
    "samples": "long samples",
    "share": "Share share",
    "lookahead": "Lookahead *lookahead",
}
_WHOLE_BATCH = {
    "batch": "batch",
    "first": "0",
    "samples": "batch->count",
    "share": "WHOLE",
    "lookahead": "NO_LOOKAHEAD",
}

Instrument: TypeAlias = Callable[[str, Job, str], str]  # from a program's name, a job and its call to the call's text


@dataclass(frozen=True)
class Function:
    name: str
    comments: list[str]
    signature: str
    body: str
    context: tuple[str, ...]


def generate(programs: Programs, setup: Setup, instrument: Instrument = lambda program, job, call: call) -> str:
    schedules = schedule_all(programs, setup)
    memories = [assign_memory(one, setup) for one in schedules]
    layout = programs.layout
    # The training step comes first, so that its kernels open the file and have the plain names.
    library = _Library()
    pairs = sorted(zip(schedules, memories, strict=True), key=lambda pair: pair[0].program is not programs.gradients)
    narrated = [_Narrator(one, memory, library, setup, instrument).narrate() for one, memory in pairs]
    sizes = workspace_sizes(memories, setup) | {
        "STATE_SIZE": layout.size + SLACK,
        "MOST_STREAMS": _MOST_STREAMS,
        "CONTROLS_AT": layout.controls.start,
        "CONTROLS": len(layout.control_names),
        "METRICS_AT": layout.metrics.start,
        "METRICS": len(METRICS),
    }
    return render(
        "c/model.c.jinja",
        name=comment(programs.name),
        machine=setup.machine.name,
        options=setup.options,
        real_bytes=setup.real_bytes,
        vector_bytes=setup.machine.vector_bytes,
        sizes=sizes,
        support=library.support,
        functions=library.functions.values(),
        programs=narrated,
    )


class _Library:
    """The kernels' functions. Jobs with the same text share one."""

    def __init__(self) -> None:
        self.namer = Namer()
        self.functions: dict[object, Function] = {}
        self.support: dict[str, list[str]] = {}

    def function(self, job: Job) -> Function:
        text = render(f"c/kernels/{job.template}.c.jinja", **job.values)
        key = (text, *job.constants.items(), *job.reads, None, *job.writes)
        if key not in self.functions:
            self.support |= job.support
            code = re.sub(r"//.*", "", text)
            body = _indented(_constants(job, code) + text)
            context = tuple(name for name in _CONTEXT if re.search(rf"(?<![.>\w]){name}\b", code))
            pointers = [f"const real *{name}" for name in job.reads] + [f"real *{name}" for name in job.writes]
            name = self.namer.fresh(job.name)
            signature = _wrapped(f"KERNEL void {name}(", pointers + [_CONTEXT[item] for item in context], ")")
            self.functions[key] = Function(name, job.comments, signature, body, context)
        return self.functions[key]


def _is_minor(job: Job) -> bool:
    """Readers should meet the layers before the jobs that pack weights and combine sums for them."""
    return not any(tensor.shape.batched for tensor in job.tensors)


def _constants(job: Job, code: str) -> str:
    """Those that the code names, itself or through FOR_TILE."""
    words = set(re.findall(r"\w+", code))
    used = {name: value for name, value in job.constants.items() if name in words or name.startswith("TILE_")}
    if any(abs(value) >= 2**31 for value in used.values()):
        raise Error(f"{job.name} is too large: an offset within one sample, padding included, passes 2^31")
    items = [f"{name} = {value}" for name, value in used.items()]
    return "enum {\n" + _wrapped("", items, "", indent=0, width=_LINE_WIDTH - 4) + "\n};\n" if items else ""


def _wrapped(opening: str, items: list[str], closing: str, indent: int = 4, width: int = _LINE_WIDTH) -> str:
    """A list with commas that breaks only between items."""
    text = opening + ", ".join(item.replace(" ", "\0") for item in items) + closing
    lines = textwrap.wrap(text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines).replace("\0", " ")


def _indented(body: str) -> str:
    """Indents by braces, so that templates can nest pieces freely."""
    depth, lines = 1, []
    for line in filter(None, map(str.strip, body.splitlines())):
        lines.append("  " * (depth - line.startswith("}")) + line + "\n")
        depth += line.count("{") - line.count("}")
    return "".join(lines)


class _Narrator:
    """Turns one schedule into pointers and calls."""

    def __init__(self, plan: Schedule, memory: Memory, library: _Library, setup: Setup, instrument: Instrument) -> None:
        self.plan, self.places, self.setup, self.instrument = plan, memory.places, setup, instrument
        # Local names must not hide the functions that the program calls.
        self.functions = {job: library.function(job) for job in sorted(plan.jobs, key=_is_minor)}
        namer = Namer(function.name for function in self.functions.values())
        self.names = {tensor: namer.fresh(tensor_name(tensor)) for tensor in self.places}
        self.declared: set[Tensor] = set()

    def narrate(self) -> dict[str, object]:
        return {
            "name": self.plan.program.name,
            "pointers": self._new_pointers(self.plan.preparation),
            "has_chunks": any(phase.passes for phase in self.plan.phases),
            "has_streams": any(self._streams(one) for phase in self.plan.phases for one in phase.passes),
            "preparation": [self._phase(phase) for phase in self.plan.preparation],
            "phases": [self._phase(phase) for phase in self.plan.phases],
        }

    def _new_pointers(self, phases: list[Phase]) -> list[dict[str, object]]:
        """Each tensor is declared in front of the first phase that uses it."""
        used = dict.fromkeys(storage(tensor) for phase in phases for job in phase.jobs for tensor in job.tensors)
        new = [tensor for tensor in used if tensor not in self.declared]
        self.declared.update(new)
        return [{"name": self.names[tensor], "place": self.places[tensor], "shape": tensor.shape} for tensor in new]

    def _phase(self, phase: Phase) -> dict[str, object]:
        sums = [tensor for job in phase.jobs for tensor in job.writes.values() if isinstance(tensor.op, PerTask)]
        return {
            "pointers": self._new_pointers([phase]),
            "shared": [f"clear({self._own_copy(tensor)}, {aligned(tensor.shape.size)})" for tensor in sums]
            + [self._call(job, {}) for job in phase.each]
            + [self._call(job, {"share": "task->share"}) for job in phase.shared],
            "solo": {thread: [self._call(job, {}) for job in jobs] for thread, jobs in phase.solo.items()},
            "passes": [self._pass(one) for one in phase.passes],
        }

    def _streams(self, one: Pass) -> list[Tensor]:
        """What a pass reads from far away, if it has the arithmetic to hide fetching that a chunk ahead."""
        if not any("lookahead" in self.functions[job].context for job in one.jobs):
            return []
        made = {tensor for job in one.jobs for tensor in job.writes.values()}
        read = dict.fromkeys(storage(tensor) for job in one.jobs for tensor in job.reads.values())
        return [tensor for tensor in read if tensor not in made and self.setup.is_far(tensor.shape)][:_MOST_STREAMS]

    def _pass(self, one: Pass) -> dict[str, object]:
        tensors = self._streams(one)
        most = self.setup.l2_reals // 3 // max(1, len(tensors))  # the chunk at work needs the rest of the cache
        streams = [
            f"{{{self.names[tensor]} + next * {tensor.shape.size}, smaller(coming * {tensor.shape.size}, {most})}}"
            for tensor in tensors
        ]
        context = {"first": "first", "samples": "count"} | ({"lookahead": "&lookahead"} if streams else {})
        return {"chunk": one.chunk, "streams": streams, "calls": [self._call(job, context) for job in one.jobs]}

    def _own_copy(self, tensor: Tensor) -> str:
        return f"{self.names[tensor]} + task->share.index * {aligned(tensor.shape.size)}L"

    def _call(self, job: Job, context: dict[str, str]) -> str:
        """`context` has the arguments that differ from `_WHOLE_BATCH`."""

        def pointer(tensor: Tensor) -> str:
            owner = storage(tensor)
            if isinstance(tensor.op, PerTask) and tensor in job.writes.values():
                return self._own_copy(tensor)
            if "first" in context and tensor.shape.batched and self.places[owner].region != "scratch":
                return f"{self.names[owner]} + first * {tensor.shape.size}".removesuffix(" * 1")
            return self.names[owner]

        function = self.functions[job]
        arguments = [*map(pointer, job.tensors), *((_WHOLE_BATCH | context)[item] for item in function.context)]
        call = _wrapped(f"{function.name}(", arguments, ")", indent=8, width=_LINE_WIDTH - 4)
        return self.instrument(self.plan.program.name, job, call)

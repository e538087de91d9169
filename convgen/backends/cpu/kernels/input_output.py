"""Jobs that read the caller's per-sample inputs and write its per-sample outputs."""

from collections.abc import Iterable

from convgen.backends.common.line_breaking import listed
from convgen.backends.cpu.kernels.elementwise import plan_permute
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Input, Output, Permute, Position
from convgen.graph.programs import Program
from convgen.runtime.engine import SAMPLE_TYPES

_C_TYPES = {"uint8": "uint8_t", "int64": "int64_t", "float32": "float", "float64": "double"}


def array_numbers(programs: Iterable[Program]) -> str:
    """C constants for the index of each array in a `Batch`. The programs are of one module, and so agree on them."""
    groups = ([f"{name.upper()}_ARRAY" for name in names] for names in next(iter(programs)).arrays)
    return "\n".join(listed("enum { ", names, "", "  ") + " };" for names in groups if names)


def plan_input(kernel: Kernel, op: Input, setup: Setup) -> list[Job]:
    name, writes = f"read_{op.name}", {"result": kernel.members[0]}
    if isinstance(op, Position):
        return [Job(name, ["Numbers the samples of a batch."], "positions", {}, {}, writes)]
    constants = {"PIXELS": kernel.domain.pixels, "CHANNELS": kernel.domain.channels}
    types = [dtype.name for dtype in SAMPLE_TYPES if setup.takes(op.name, dtype.name)]
    plan = {"array": f"{op.name.upper()}_ARRAY", "types": [(name.upper(), _C_TYPES[name]) for name in types]}
    comments = [f"Reads the caller's {op.name}, and puts their channels last."]
    return [Job(name, comments, "read_input", constants, {}, writes, {"plan": plan}, prepares=True)]


def plan_output(kernel: Kernel, op: Output, setup: Setup) -> list[Job]:
    """A transpose to channels first, into the caller's memory."""
    transpose = Permute(op.source, (op.source.shape.pixels, op.source.shape.channels), (1, 0))
    destination = f"batch->outputs[{op.name.upper()}_ARRAY] + (batch->start + first + sample) * SIZE"
    return plan_permute(kernel, transpose, setup, destination)

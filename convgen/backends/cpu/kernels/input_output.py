"""Jobs that read the caller's per-sample inputs and write its per-sample outputs."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from convgen.backends.common.line_breaking import listed
from convgen.backends.cpu.kernels.code import Code
from convgen.backends.cpu.kernels.copies import plan_permute
from convgen.backends.cpu.kernels.index import Index
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Input, Output, Permute, Position
from convgen.graph.programs import Program
from convgen.graph.tensor import Shape
from convgen.runtime.engine import SAMPLE_TYPES

_C_TYPES = {"uint8": "uint8_t", "int64": "int64_t", "float32": "float", "float64": "double"}


def array_numbers(programs: Iterable[Program]) -> str:
    """C constants for the index of each array in a `Batch`. The programs are of one module, and so agree on them."""
    groups = ([f"{name.upper()}_ARRAY" for name in names] for names in next(iter(programs)).arrays)
    return "\n".join(listed("enum { ", names, "", "  ") + " };" for names in groups if names)


def plan_input(kernel: Kernel, op: Input, setup: Setup) -> list[Job]:
    name, writes = f"read_{op.name}", {"result": kernel.members[0]}
    if isinstance(op, Position):
        return [Job(name, name, "positions", ["Numbers the samples of a batch."], _number_samples, {}, writes)]
    types = [dtype.name for dtype in SAMPLE_TYPES if setup.takes(op.name, dtype.name)]
    takes_windows = len(kernel.domain.spatial) == 1 and not setup.sample_types
    body = partial(_read_samples, f"{op.name.upper()}_ARRAY", types, takes_windows, kernel.domain)
    comments = [f"Reads the caller's {op.name}, and puts their channels last."]
    return [Job(name, name, "read input", comments, body, {}, writes, runs_late=True)]


def _number_samples(code: Code) -> None:
    for (sample,) in code.parallel(sample=code.samples):
        code.line(f"{code['result'][sample]} = (real){(code['first'] + sample).operand};")


def _read_samples(array: str, types: list[str], takes_windows: bool, shape: Shape, code: Code) -> None:
    batch, sizes = code["batch"], f"{shape.channels}, {shape.pixels}"
    code.line(f"const InputArray input = {batch}->inputs[{array}];")
    for (sample,) in code.parallel(sample=code.samples):
        place, to = code["first"] + sample, code["result"] + sample * shape.size
        code.line(f"const long number = sample_number({batch}, {place}), next = sample_number({batch}, {place + 1});")
        code.line(f"real *restrict to = {to};")
        for name in types:
            for _ in code.block(f"if (input.type == {name.upper()})"):
                code.call("READ_SAMPLE", "to", _C_TYPES[name], "input.values", "number", "next", sizes)
            for _ in code.block(f"if (input.type == IN_PLACE + {name.upper()})") if takes_windows else ():
                code.call("READ_IN_PLACE", "to", _C_TYPES[name], "input.values", "number", "next", shape.size)


def plan_output(kernel: Kernel, op: Output, setup: Setup) -> list[Job]:
    """A transpose to channels first, into the caller's memory."""
    shape = op.source.shape

    def destination(code: Code) -> Index:
        start = Index(f"{code['batch']}->start") + code["first"]
        return Index(f"{code['batch']}->outputs[{code['array']}]") + start * shape.size

    (job,) = plan_permute(kernel, Permute(op.source, (shape.pixels, shape.channels), (1, 0)), setup, destination)
    array = {"array": f"{op.name.upper()}_ARRAY"}  # an argument, so that outputs of one shape share a function
    return [replace(job, name=f"write_{op.name}", operation=f"write_output_{shape}", sizes=array)]

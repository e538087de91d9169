"""What a kernel does with each element once it has its head's `value`.

Every loop shape gives it `pixel`, counted through the whole batch, `channel`, and the element's offset `at`.
With a width over 1 these are of the first element of a vector, and `value` is a `Vector`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from convgen.backends.common.formulas import assignments, uses
from convgen.backends.cuda.emit.pruning import words
from convgen.backends.cuda.kernels.plan import Signature
from convgen.graph.expr import CHANNEL, SAMPLES, Expr
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Output, Reduce
from convgen.graph.tensor import Shape, Tensor
from convgen.runtime.engine import Precision


@dataclass(frozen=True)
class Reduction:
    """One reduction as a template sees it. `stores` pairs a pointer with the accumulator's member that goes there."""

    type: str
    name: str
    term: str
    stores: tuple[tuple[str, str], ...]


class Accumulating(Protocol):
    def gather(self, kind: str, term: str, results: Sequence[Tensor]) -> Reduction: ...


class Load(NamedTuple):
    """Of a vector."""

    name: str
    pointer: str
    offset: str


@dataclass(frozen=True)
class Store:
    pointer: str  # empty if only the rounded copy is stored
    vector: str  # collects the values of a wide epilogue, unless it is the head's own "value"
    value: str
    rounded: str = ""  # the pointer for a copy in bfloat16


@dataclass(frozen=True)
class Epilogue:
    """All loads come before any store, so a step may overwrite its own operand."""

    width: int
    draws_noise: bool
    loads: list[Load]
    assignments: list[tuple[str, str]]
    stores: list[Store]
    reductions: list[Reduction]

    def loads_at(self, offset: str) -> list[Load]:
        return [load for load in self.loads if load.offset == offset]


def plan_epilogue(
    kernel: Kernel, signature: Signature, reducer: Accumulating, precision: Precision, width: int = 1
) -> Epilogue:
    """`width` must divide the channels."""
    head: dict[Expr, str] = {kernel.head: "value[n]" if width > 1 else "value"} if kernel.head else {}
    maps, names = plan_maps(kernel, head, signature, precision, width)
    reductions = []
    for tensor in kernel.reductions:
        assert isinstance(tensor.op, Reduce)
        results = [tensor, kernel.second_outputs[tensor]] if tensor in kernel.second_outputs else [tensor]
        reductions.append(reducer.gather(tensor.op.kind, names[tensor.op.source], results))
    return replace(maps, reductions=reductions)


def plan_maps(
    kernel: Kernel, in_registers: dict[Expr, str], signature: Signature, precision: Precision, width: int = 1
) -> tuple[Epilogue, dict[Expr, str]]:
    """A kernel's steps and stores, and the text for the value of each tensor. What is `in_registers` needs no load."""
    leaves = {CHANNEL: "real(channel + n)" if width > 1 else "real(channel)", SAMPLES: "real(samples)"} | in_registers
    loads = []
    for operand in kernel.operands:
        if operand in in_registers:
            continue
        pointer, offset = signature.tensor("const real*", operand), _offset(operand.shape, kernel.domain)
        leaves[operand] = f"{pointer}[{offset}]"
        if width > 1 and operand.shape.channels > 1:
            loads.append(Load(signature.namer.fresh(f"{pointer}_vector"), pointer, offset))
            leaves[operand] = f"{loads[-1].name}[n]"
    pairs, names = assignments(kernel.steps, leaves, signature.namer, precision, vectors=False)
    formulas = dict(pairs)
    terms = [names[source] for tensor in kernel.reductions for source in tensor.sources]
    named = words(" ".join([*formulas.values(), *terms]))

    def store(tensor: Tensor) -> Store:
        value = names[tensor]
        # What is only stored needs no variable, unless an earlier store could overwrite its operands.
        is_direct = value in formulas and value not in named and (width > 1 or tensor is kernel.stores[0])
        if isinstance(tensor.op, Output):
            pointer = signature.add("real*", "result", tensor)
        elif is_direct:
            pointer, value = signature.add("real*", value, tensor), formulas.pop(value)
        else:
            pointer = signature.tensor("real*", tensor, "saved_" if value in formulas else "")
        is_made = width > 1 and tensor is not kernel.head
        return Store(pointer, signature.namer.fresh(f"{names[tensor]}_vector") if is_made else "value", value)

    stores = list(map(store, kernel.stores))
    return Epilogue(width, "uniform" in uses(kernel.steps), loads, list(formulas.items()), stores, []), names


def _offset(operand: Shape, domain: Shape) -> str:
    """Where an operand, which repeats along the axes that it lacks, has the value for this element."""
    if not operand.batched and operand.size == 1 and (domain.batched or domain.size > 1):
        return "0"
    if (operand.pixels, operand.batched) == (domain.pixels, domain.batched):
        return "at" if operand.channels == domain.channels else "pixel"
    if not operand.batched and operand.pixels == 1:
        return "channel"
    row = "pixel / PIXELS" if operand.batched else "pixel % PIXELS"
    return f"{row} * CHANNELS + channel" if operand.channels > 1 else row

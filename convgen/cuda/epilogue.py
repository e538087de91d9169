"""What a kernel does with each element once it has its head's `value`.

Every loop shape gives it `pixel`, counted through the whole batch, `channel`, and the element's offset `at`.
With a width over 1 these are of the first element of a pack, and `value` is a `Pack`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from convgen.codegen.formulas import assignments, uses
from convgen.codegen.names import local_name
from convgen.cuda.plan import Signature
from convgen.cuda.reductions import Gathered, Reducer
from convgen.graph.expr import CHANNEL, SAMPLES, Expr
from convgen.graph.fusion import Kernel
from convgen.graph.primitives import Output, Reduce
from convgen.graph.tensor import Shape, Tensor
from convgen.runtime.engine import Precision


@dataclass(frozen=True)
class Store:
    pointer: str
    pack: str  # collects the values, if the epilogue is wide
    value: str


@dataclass(frozen=True)
class Epilogue:
    """All loads come before any store, so a step may overwrite its own operand."""

    width: int
    draws_noise: bool
    loads: list[tuple[str, str]]  # packs, with their addresses
    assignments: list[tuple[str, str]]
    stores: list[Store]
    reductions: list[Gathered]


def plan_epilogue(
    kernel: Kernel, signature: Signature, reducer: Reducer, precision: Precision, width: int = 1
) -> Epilogue:
    """`width` must divide the channels."""
    leaves: dict[Expr, str] = {kernel.head: "value[n]" if width > 1 else "value"} if kernel.head else {}
    formulas, names = plan_formulas(kernel.steps, kernel.operands, kernel.domain, leaves, signature, precision, width)

    def store(tensor: Tensor) -> Store:
        if isinstance(tensor.op, Output):
            pointer = signature.add("real*", "result")
        else:
            pointer = signature.tensor("real*", tensor, "saved_" if tensor in kernel.steps else "")
        return Store(pointer, signature.namer.fresh(f"{local_name(tensor)}_pack") if width > 1 else "", names[tensor])

    stores = [store(tensor) for tensor in kernel.stores]
    reductions = []
    for tensor in kernel.reductions:
        assert isinstance(tensor.op, Reduce)
        results = [tensor, kernel.companions[tensor]] if tensor in kernel.companions else [tensor]
        reductions.append(reducer.gather(tensor.op.kind, names[tensor.op.source], results))
    return replace(formulas, stores=stores, reductions=reductions)


def plan_formulas(
    steps: Sequence[Tensor],
    operands: Iterable[Tensor],
    domain: Shape,
    at_hand: dict[Expr, str],
    signature: Signature,
    precision: Precision,
    width: int = 1,
) -> tuple[Epilogue, dict[Expr, str]]:
    """Some maps with no stores yet, and the text for the value of each."""
    leaves = {CHANNEL: "real(channel + n)" if width > 1 else "real(channel)", SAMPLES: "real(samples)"} | at_hand
    loads = []
    for operand in operands:
        pointer, offset = signature.tensor("const real*", operand), _offset(operand.shape, domain)
        leaves[operand] = f"{pointer}[{offset}]"
        if width > 1 and operand.shape.channels > 1:
            loads.append((signature.namer.fresh(f"{pointer}_pack"), f"{pointer} + {offset}"))
            leaves[operand] = f"{loads[-1][0]}[n]"
    pairs, names = assignments(steps, leaves, signature.namer, precision)
    return Epilogue(width, "uniform" in uses(steps), loads, pairs, [], []), names


def _offset(operand: Shape, domain: Shape) -> str:
    """Where an operand, which repeats along the axes that it lacks, has the value for this element."""
    if (operand.pixels, operand.batched) == (domain.pixels, domain.batched):
        return "at" if operand.channels == domain.channels else "pixel"
    if not operand.batched and operand.pixels == 1:
        return "channel" if operand.channels > 1 else "0"
    row = "pixel / PIXELS" if operand.batched else "pixel % PIXELS"
    return f"{row} * CHANNELS + channel" if operand.channels > 1 else row

"""What a kernel does with each element once it has its head's `value`.

Every loop shape gives it `pixel`, counted through the whole batch, `channel`, and the element's offset `at`.
"""

from dataclasses import dataclass

from convgen.codegen.formulas import assignments, uses
from convgen.cuda.plan import Signature
from convgen.cuda.reductions import Gathered, Reducer
from convgen.graph.expr import CHANNEL, SAMPLES, Expr
from convgen.graph.fusion import Kernel
from convgen.graph.primitives import Output, Reduce
from convgen.graph.tensor import Shape, Tensor
from convgen.runtime.engine import Precision


@dataclass(frozen=True)
class Epilogue:
    """All loads are in `assignments`, and so come before any store: a step may overwrite its own operand."""

    draws_noise: bool
    assignments: list[tuple[str, str]]
    stores: list[tuple[str, str]]
    reductions: list[Gathered]


def plan_epilogue(kernel: Kernel, signature: Signature, reducer: Reducer, precision: Precision) -> Epilogue:
    leaves: dict[Expr, str] = {CHANNEL: "real(channel)", SAMPLES: "real(samples)"}
    if kernel.head:
        leaves[kernel.head] = "value"
    for operand in kernel.operands:
        leaves[operand] = f"{signature.tensor('const real*', operand)}[{_offset(operand.shape, kernel.domain)}]"

    def pointer(tensor: Tensor) -> str:
        if isinstance(tensor.op, Output):
            return signature.add("real*", "result")
        return signature.tensor("real*", tensor, "saved_" if tensor in kernel.steps else "")

    pointers = [pointer(tensor) for tensor in kernel.stores]
    pairs, names = assignments(kernel.steps, leaves, signature.namer, precision)
    reductions = []
    for tensor in kernel.reductions:
        assert isinstance(tensor.op, Reduce)
        results = [tensor, kernel.companions[tensor]] if tensor in kernel.companions else [tensor]
        reductions.append(reducer.gather(tensor.op.kind, names[tensor.op.source], results))
    stores = [(name, names[tensor]) for name, tensor in zip(pointers, kernel.stores, strict=True)]
    return Epilogue("uniform" in uses(kernel.steps), pairs, stores, reductions)


def _offset(operand: Shape, domain: Shape) -> str:
    """Where an operand, which repeats along the axes that it lacks, has the value for this element."""
    if (operand.pixels, operand.batched) == (domain.pixels, domain.batched):
        return "at" if operand.channels == domain.channels else "pixel"
    if not operand.batched and operand.pixels == 1:
        return "channel" if operand.channels > 1 else "0"
    row = "pixel / PIXELS" if operand.batched else "pixel % PIXELS"
    return f"{row} * CHANNELS + channel" if operand.channels > 1 else row

"""Primitives that one thread can work out for one element. Each has a template in heads/ that defines `value`."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from textwrap import fill

from convgen.codegen.formulas import literal
from convgen.cuda.plan import Signature
from convgen.graph.fusion import Kernel
from convgen.graph.geometry import Blend
from convgen.graph.primitives import Contract, Input, MaxPool, Output, Permute, Resample, Route, Splice
from convgen.runtime.engine import Precision


@dataclass(frozen=True)
class Head:
    template: str
    values: dict[str, object]


def plan_head(kernel: Kernel, signature: Signature, precision: Precision) -> Head | None:
    if kernel.head is None:
        return None
    op = kernel.head.op
    if isinstance(op, Contract | MaxPool | Route | Resample | Permute | Output):
        signature.add("const real*", "source", op.source)
    match op:
        case Input("position"):
            return Head("position", {})
        case Input(field):
            signature.add("const void*", field)
            signature.add("int", f"{field}_type")
            signature.add("const long long*", "order")
            signature.add("const long long*", "step")
            return Head("input", {"field": field})
        case Output(source):
            return _permutation((source.shape.pixels, source.shape.channels), (1, 0))
        case Permute(_, axes, order):
            return _permutation(axes, order)
        case Contract():
            signature.add("const real*", "weights", op.weights)
            return Head("contract_transposed" if op.transposed else "contract", {"op": op})
        case MaxPool():
            winners = kernel.companions.get(kernel.head)
            if winners:
                signature.add("real*", "winners", winners)
            return Head("max_pool", {"op": op, "keeps_winners": winners is not None})
        case Route():
            signature.add("const real*", "winners", op.winners)
            return Head("route_transposed" if op.transposed else "route", {"op": op})
        case Resample(_, rows, columns):
            tables = {"ROW": _tables(rows, precision), "COLUMN": _tables(columns, precision)}
            return Head("resample", {"op": op, "tables": tables})
        case Splice():
            return _splice(op, signature)
    raise AssertionError(f"{type(op).__name__} is no head")


def _permutation(axes: tuple[int, ...], order: tuple[int, ...]) -> Head:
    """For each axis: its stride in the result, its size, and its stride in the source."""
    sizes = [axes[axis] for axis in order]
    moves = [(prod(sizes[place + 1 :]), axes[axis], prod(axes[axis + 1 :])) for place, axis in enumerate(order)]
    return Head("permute", {"moves": [move for move in moves if move[1] > 1]})


def _splice(op: Splice, signature: Signature) -> Head:
    """For each part: the result's channel at which it ends, its pointer and width, and the shift to its channels."""
    parts, end = [], 0
    for part, channels in zip(op.parts, op.channels, strict=True):
        shift, end = channels.start - end, end + len(channels)
        parts.append((end, signature.tensor("const real*", part), part.shape.channels, shift))
    return Head("splice", {"parts": parts})


def _tables(blend: Blend, precision: Precision) -> tuple[str, str]:
    """The initialisers of a blend's bands and weights. Results with the same weights share them."""
    first_weight: dict[tuple[float, ...], int] = {}
    weights: list[float] = []
    for band in dict.fromkeys(blend.weights):
        first_weight[band] = len(weights)
        weights += band
    bands = zip(blend.starts, blend.weights, strict=True)
    return (
        _listing(f"{{{start},{len(band)},{first_weight[band]}}}" for start, band in bands),
        _listing(literal(weight, precision) for weight in weights or [0]),
    )


def _listing(items: Iterable[str]) -> str:
    return fill(", ".join(items), 100, subsequent_indent="    ", break_on_hyphens=False)

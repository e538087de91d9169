"""Primitives that one thread can work out for one pack. Each has a template in heads/ that defines `value`."""

from dataclasses import dataclass, replace
from math import gcd, prod

from convgen.backends.common.formulas import literal
from convgen.backends.cuda.feed import input_head
from convgen.backends.cuda.kernels.epilogue import Epilogue, plan_maps
from convgen.backends.cuda.kernels.plan import Signature, pack_width, per_axis
from convgen.backends.cuda.schedule.inlining import Unit
from convgen.graph.expr import Expr
from convgen.graph.geometry import BandMatrix
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Concat, GridSample, Input, MaxPool, Output, Permute, PoolGather, Resample
from convgen.graph.tensor import Shape, Tensor
from convgen.runtime.engine import Precision


@dataclass(frozen=True)
class Head:
    template: str
    values: dict[str, object]


@dataclass(frozen=True)
class Source:
    """A head's operand: a pointer or, with `maps`, a function of the pixel that works `result` out from others."""

    name: str
    maps: Epilogue | None = None
    result: str = ""
    head: Head | None = None  # of the maps
    domain: Shape | None = None


@dataclass(frozen=True)
class _Table:
    """See `BandMatrix` in the generated header."""

    size: int
    bands: list[tuple[int, int, int]]
    weights: list[str]


def plan_source(
    name: str, tensor: Tensor, unit: Unit, signature: Signature, precision: Precision, width: int
) -> Source:
    if tensor not in unit.on_load:
        return Source(signature.add("const real*", name, tensor))
    producer = unit.on_load[tensor]
    head = plan_head(Unit(producer, producer), signature, precision, width)
    at_hand: dict[Expr, str] = {producer.head: "value[n]"} if producer.head else {}
    maps, names = plan_maps(replace(producer, stores=()), at_hand, signature, precision, width)
    return Source(f"{name}_at", maps, names[tensor], head, producer.domain)


def head_width(kernel: Kernel, precision: Precision) -> int:
    """How many neighbouring channels a thread can take at once."""
    match kernel.head and kernel.head.op:
        case Input() | Output() | Permute():
            return 1
        case Concat(parts, channels):
            edges = [*(part.shape.channels for part in parts), *(c.start for c in channels), *map(len, channels)]
            return pack_width(gcd(*edges), precision)
    return pack_width(kernel.domain.channels, precision)


def plan_head(unit: Unit, signature: Signature, precision: Precision, width: int) -> Head | None:
    kernel = unit.kernel
    if kernel.head is None:
        return None
    op = kernel.head.op
    sample = "carried_sample()" if unit.carried else "pixel / PIXELS" if kernel.domain.pixels > 1 else "pixel"
    values: dict[str, object] = {"op": op, "sample": "carried_sample()" if unit.carried else sample}
    if isinstance(op, MaxPool | PoolGather | Resample | Permute | Output | GridSample):
        values["source"] = plan_source("source", op.source, unit, signature, precision, width)
    match op:
        case Input():
            template, more = input_head(op, kernel.domain, signature)
            return Head(template, values | more)
        case Output(source):
            return _permutation((source.shape.pixels, source.shape.channels), (1, 0))
        case Permute(_, axes, order):
            return _permutation(axes, order)
        case MaxPool():
            winners = kernel.second_outputs.get(kernel.head)
            if winners:
                signature.add("real*", "winners", winners)
            return Head("max_pool", values | {"keeps_winners": winners is not None})
        case PoolGather():
            signature.add("const real*", "winners", op.indices)
            return Head("route", values)
        case Resample(rows=rows, columns=columns):
            blends, names = per_axis("blend", _table(rows, precision), _table(columns, precision))
            return Head("resample", values | {"blends": blends, "names": names})
        case GridSample():
            signature.add("const real*", "rows", op.rows)
            signature.add("const real*", "columns", op.columns)
            return Head("warp", values)
        case Concat():
            return _splice(op, signature)
    raise AssertionError(f"{type(op).__name__} is no head")


def _permutation(axes: tuple[int, ...], order: tuple[int, ...]) -> Head:
    """For each axis: its stride in the result, its size, and its stride in the source."""
    sizes = [axes[axis] for axis in order]
    moves = [(prod(sizes[place + 1 :]), axes[axis], prod(axes[axis + 1 :])) for place, axis in enumerate(order)]
    return Head("permute", {"moves": [move for move in moves if move[1] > 1]})


def _splice(op: Concat, signature: Signature) -> Head:
    """For each part: the result's channel at which it ends, its pointer and width, and the shift to its channels."""
    parts, end = [], 0
    for part, channels in zip(op.parts, op.channels, strict=True):
        shift, end = channels.start - end, end + len(channels)
        parts.append((end, signature.tensor("const real*", part), part.shape.channels, shift))
    return Head("splice", {"parts": parts})


def _table(blend: BandMatrix, precision: Precision) -> _Table:
    """Results with the same weights share them."""
    first_weight: dict[tuple[float, ...], int] = {}
    weights: list[float] = []
    for band in dict.fromkeys(blend.weights):
        first_weight[band] = len(weights)
        weights += band
    bands = [(start, len(band), first_weight[band]) for start, band in zip(blend.starts, blend.weights, strict=True)]
    return _Table(blend.size, bands, [literal(weight, precision) for weight in weights or [0]])

"""Primitives that one thread can work out for one vector. Each has a template in gathers/ that defines `value`."""

from dataclasses import dataclass, replace
from math import gcd, prod

from convgen.backends.common.formulas import literal
from convgen.backends.cuda.feed import input_head
from convgen.backends.cuda.kernels.epilogue import Epilogue, plan_maps
from convgen.backends.cuda.kernels.plan import Signature, per_axis, vector_width
from convgen.backends.cuda.schedule.inlining import Node
from convgen.graph.expr import Expr
from convgen.graph.geometry import BandMatrix
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Concat, GridSample, Input, MaxPool, Output, Permute, PoolGather, Resample
from convgen.graph.tensor import Shape, Tensor
from convgen.runtime.engine import Precision


@dataclass(frozen=True)
class Gather:
    template: str
    values: dict[str, object]


@dataclass(frozen=True)
class Source:
    """A head's operand: a pointer or, with `maps`, a function of the pixel that works `result` out from others."""

    name: str
    maps: Epilogue | None = None
    result: str = ""
    head: Gather | None = None  # of the maps
    domain: Shape | None = None


@dataclass(frozen=True)
class _Table:
    """See `BandMatrix` in the generated header."""

    size: int
    bands: list[tuple[int, int, int]]
    weights: list[str]


def plan_source(
    name: str, tensor: Tensor, node: Node, signature: Signature, precision: Precision, width: int
) -> Source:
    if tensor not in node.on_load:
        return Source(signature.add("const real*", name, tensor))
    producer = node.on_load[tensor]
    head = plan_gather(Node(producer, producer), signature, precision, width)
    in_registers: dict[Expr, str] = {producer.head: "value[n]"} if producer.head else {}
    maps, names = plan_maps(replace(producer, stores=()), in_registers, signature, precision, width)
    return Source(f"{name}_at", maps, names[tensor], head, producer.domain)


def gather_width(kernel: Kernel, precision: Precision) -> int:
    """How many neighbouring channels a thread can take at once."""
    match kernel.head and kernel.head.op:
        case Input() | Output() | Permute():
            return 1
        case Concat(parts, channels):
            edges = [*(part.shape.channels for part in parts), *(c.start for c in channels), *map(len, channels)]
            return vector_width(gcd(*edges), precision)
    return vector_width(kernel.domain.channels, precision)


def plan_gather(node: Node, signature: Signature, precision: Precision, width: int) -> Gather | None:
    kernel = node.kernel
    if kernel.head is None:
        return None
    op = kernel.head.op
    sample = "block_sample()" if node.in_megakernel else "pixel / PIXELS" if kernel.domain.pixels > 1 else "pixel"
    values: dict[str, object] = {"op": op, "sample": "block_sample()" if node.in_megakernel else sample}
    if isinstance(op, MaxPool | PoolGather | Resample | Permute | Output | GridSample):
        values["source"] = plan_source("source", op.source, node, signature, precision, width)
    match op:
        case Input():
            template, more = input_head(op, kernel.domain, signature)
            return Gather(template, values | more)
        case Output(source):
            return _permutation((source.shape.pixels, source.shape.channels), (1, 0))
        case Permute(_, axes, order):
            return _permutation(axes, order)
        case MaxPool():
            indices = kernel.second_outputs.get(kernel.head)
            if indices:
                signature.add("real*", "indices", indices)
            return Gather("max_pool", values | {"keeps_indices": indices is not None})
        case PoolGather():
            signature.add("const real*", "indices", op.indices)
            return Gather("pool_gather", values)
        case Resample(rows=rows, columns=columns):
            matrices, names = per_axis("matrix", _table(rows, precision), _table(columns, precision))
            return Gather("resample", values | {"matrices": matrices, "names": names})
        case GridSample():
            signature.add("const real*", "rows", op.rows)
            signature.add("const real*", "columns", op.columns)
            return Gather("grid_sample", values)
        case Concat():
            return _concat(op, signature)
    raise AssertionError(f"{type(op).__name__} is no head")


def _permutation(axes: tuple[int, ...], order: tuple[int, ...]) -> Gather:
    """For each axis: its stride in the result, its size, and its stride in the source."""
    sizes = [axes[axis] for axis in order]
    moves = [(prod(sizes[place + 1 :]), axes[axis], prod(axes[axis + 1 :])) for place, axis in enumerate(order)]
    return Gather("permute", {"moves": [move for move in moves if move[1] > 1]})


def _concat(op: Concat, signature: Signature) -> Gather:
    """For each part: the result's channel at which it ends, its pointer and width, and the shift to its channels."""
    parts, end = [], 0
    for part, channels in zip(op.parts, op.channels, strict=True):
        shift, end = channels.start - end, end + len(channels)
        parts.append((end, signature.tensor("const real*", part), part.shape.channels, shift))
    return Gather("concat", {"parts": parts})


def _table(matrix: BandMatrix, precision: Precision) -> _Table:
    """Results with the same weights share them."""
    first_weight: dict[tuple[float, ...], int] = {}
    weights: list[float] = []
    for band in dict.fromkeys(matrix.weights):
        first_weight[band] = len(weights)
        weights += band
    bands = [(start, len(band), first_weight[band]) for start, band in zip(matrix.starts, matrix.weights, strict=True)]
    return _Table(matrix.size, bands, [literal(weight, precision) for weight in weights or [0]])

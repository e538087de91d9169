"""Splits a pool over a whole window into pools of two columns, so that a step's work grows only with its logarithm."""

from dataclasses import replace
from typing import TypeVar, cast

from convgen.graph import primitives, quantized
from convgen.graph.builder import Builder
from convgen.graph.geometry import Axis, Window, selection
from convgen.graph.quantized import QuantizedGraph, QuantizedTensor
from convgen.graph.tensor import Shape, Tensor, rewrite
from convgen.streaming.timeline import Node, Timeline

_Node = TypeVar("_Node", Tensor, QuantizedTensor)
_FEW = 8  # so many columns are pooled at once


def with_short_pools(output: Tensor, timeline: Timeline) -> Tensor:
    """Sums are split too. Unlike a running sum, they neither drift nor keep a NaN."""

    def split(old: Tensor, pool: Tensor) -> Tensor:
        if _is_long_maximum(old, timeline):
            return _maxima(pool, timeline.slidings[old].at)[-1]
        if isinstance(op := old.op, primitives.Reduce) and op.over is primitives.Over.PIXELS:
            time = timeline.times.get(op.source)
            if time and time.columns == op.source.shape.width > _FEW and time.rows == op.source.shape.height:
                return _sum(pool)
        return pool

    return rewrite([output], split)[output]


def with_short_int8_pools(graph: QuantizedGraph, timeline: Timeline) -> QuantizedGraph:
    new: dict[QuantizedTensor, QuantizedTensor] = {}
    tensors = []
    for old in graph.tensors:
        copy = replace(old, sources=tuple(new[each] for each in old.sources))
        tensors += _maxima(copy, timeline.slidings[old].at) if _is_long_maximum(old, timeline) else [copy]
        new[old] = tensors[-1]
    return replace(graph, tensors=tuple(tensors), outputs={name: new[each] for name, each in graph.outputs.items()})


def _is_long_maximum(tensor: Node, timeline: Timeline) -> bool:
    is_pool = isinstance(tensor.op, primitives.MaxPool | quantized.MaxPool) and tensor in timeline.slidings
    axis = timeline.slidings[tensor].axis if is_pool else Axis()
    return axis.windows == axis.dilation == 1 and not axis.before and _FEW < axis.kernel <= axis.size


def _maxima(pool: _Node, at: int) -> list[_Node]:
    """Each doubles the columns that a result covers. The first also pools the other axes, and the last may overlap."""
    axes: tuple[Axis, ...] = cast(primitives.MaxPool | quantized.MaxPool, pool.op).window.axes
    source, covered, made = pool.sources[0], 1, []
    size, kernel = axes[at].size, axes[at].kernel
    while covered < kernel:
        dilation = min(covered, kernel - covered)
        covered += dilation
        own = Axis(size, 1 if covered == kernel else size - dilation, 2, 1, dilation)
        window = Window((*axes[:at], own, *axes[at + 1 :]))
        shape = Shape(window.result, pool.shape.channels)
        if isinstance(pool, Tensor):
            source = replace(pool, shape=shape, op=primitives.MaxPool(source, window))
        else:
            source = replace(pool, shape=shape, op=quantized.MaxPool(window), sources=(source,))
        made.append(source)
        axes, size = tuple(Axis(each.windows, each.windows) for each in axes), own.windows
    return made


def _sum(total: Tensor) -> Tensor:
    """Sums of 1, 2, 4 and more neighbouring columns, of which the window's length takes one for each of its bits."""
    build, (sums,) = Builder(total.origin), total.sources
    length, start, parts = sums.shape.width, 0, []

    def columns(first: int, count: int) -> Tensor:
        *outer, size = sums.shape.spatial_in(len(total.sources[0].shape.spatial))
        matrices = [*(selection(each, range(each)) for each in outer), selection(size, range(first, first + count))]
        return build.resample(sums, matrices, "columns")

    for covered in (1 << bit for bit in range(length.bit_length())):
        if covered > 1:
            count = length - covered + 1
            sums = build.map(columns(0, count) + columns(covered // 2, count), "pairs")
        if length & covered:
            parts.append(columns(start, 1) if covered < length else sums)
            start += covered
    return build.sum(sum(parts[1:], parts[0]), primitives.Over.PIXELS)

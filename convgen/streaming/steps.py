"""Makes the graph of one step, which takes a hop of new readings and gives one result.

In a step each tensor has only its new columns. A layer that needs earlier ones reads them from a `History`. Columns are
numbered as in the batch, and step 0 gives result 0. The warm-up steps in front of it fill the histories.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any, Generic, TypeVar, cast

import numpy as np

from convgen.errors import Error
from convgen.graph import primitives, quantized
from convgen.graph.geometry import Axis, BandMatrix, Window
from convgen.graph.history import Ring
from convgen.graph.passes.simplify import simplify
from convgen.graph.quantized import LOWEST, QuantizedGraph, QuantizedTensor
from convgen.graph.tensor import Shape, Tensor, ancestry
from convgen.streaming.pools import with_short_int8_pools, with_short_pools
from convgen.streaming.timeline import (
    MOVES,
    PERMUTES,
    RESAMPLES,
    WINDOWED,
    Node,
    Sliding,
    Time,
    Timeline,
    first_read,
    is_uniform,
    last_read,
)
from convgen.streaming.timing import Timing
from convgen.util.arithmetic import ceil_div

_Node = TypeVar("_Node", Tensor, QuantizedTensor)


def streamed(output: Tensor) -> tuple[Tensor, Timing]:
    """The output of a float graph's step, in evaluation mode."""
    (output,) = simplify([output], training=False)
    output = with_short_pools(output, Timeline.of(ancestry([output]), output))
    step = _Step(ancestry([output]), output)
    return step.output, step.timing


def streamed_int8(graph: QuantizedGraph) -> tuple[QuantizedGraph, Timing]:
    ((name, output),) = graph.outputs.items()
    graph = with_short_int8_pools(graph, Timeline.of(graph.tensors, output))
    step = _Step(graph.tensors, graph.outputs[name], sums_run=not graph.like_litert)
    return replace(graph, tensors=tuple(step.made), outputs={name: step.output}), step.timing


def histories(output: Tensor) -> list[Tensor]:
    """The stored tensors that a float step changes. All are zeros when a stream starts."""
    return [each.op.stored for each in ancestry([output]) if isinstance(each.op, primitives.History)]


class _Step(Generic[_Node]):
    def __init__(self, tensors: Sequence[_Node], output: _Node, sums_run: bool = False) -> None:
        """With `sums_run`, an int8 average over a whole window is a running sum."""
        self._timeline = timeline = Timeline.of(tensors, output)
        self.made: list[_Node] = []
        self._new: dict[Node, _Node] = {}
        self._histories: dict[object, _Node] = {}
        self._hop = timeline.hop
        self._newest = self._newest_columns(tensors, output)
        self._steps = max(ceil_div(self._newest[each] + 1, self._added(each)) for each in timeline.times)
        source, time = next(iter(timeline.times.items()))
        if self._newest[source] < 0:
            raise Error("cannot stream this network: its first results come from padding alone. Use less of it")
        for tensor in tensors:
            self._new[tensor] = (self._running_sum(tensor) if sums_run else None) or self._converted(tensor)
        self.output: _Node = self._new[output]
        output_rows = None
        if (last := timeline.times.get(output)) and last.axis_in(output.shape.spatial) is not None:
            output_rows = last.rows
        elif last:
            raise Error(f"cannot stream {output.origin.name}: the last layer leaves time among the channels")
        self.timing = Timing(self._hop, self._skipped(source), self._steps - 1, time.rows, output_rows)

    def _added(self, tensor: Node) -> int:
        """The columns that each step computes."""
        return self._hop // time.period if (time := self._timeline.times.get(tensor)) else 1

    def _newest_columns(self, tensors: Sequence[_Node], output: _Node) -> dict[Node, int]:
        """Each tensor's last column in step 0. A column is computed only when a reader needs it."""
        newest: dict[Node, int] = {output: 0}
        for tensor in reversed(tensors):
            for source in self._timeline.timed_sources(tensor):
                last = last_read(self._timeline.reads(tensor, source), newest.get(tensor, 0))
                newest[source] = max(last, newest.get(source, last))
        return newest

    def _skipped(self, tensor: Node) -> int:
        """The columns that the warm-up computes in front of column 0."""
        return self._steps * self._added(tensor) - 1 - self._newest[tensor]

    def _converted(self, tensor: _Node) -> _Node:
        timeline, op, columns = self._timeline, tensor.op, self._added(tensor)
        if not tensor.shape.batched:  # weights. Other constants are copied, so that they still follow the input
            return tensor
        time, timed = timeline.times.get(tensor), timeline.timed_sources(tensor)
        shape = time.shape(tensor.shape, columns) if time else tensor.shape
        sources = {source: self._new[source] for source in tensor.sources}
        for source in sources:
            if source in timed:
                window, axis = self._window(tensor, source)
                sources[source] = window
            elif time and is_uniform(source) and source.shape.spatial == tensor.shape.spatial:
                sources[source] = replace(source, shape=replace(source.shape, spatial=shape.spatial))
        if tensor in timeline.slidings and not isinstance(op, WINDOWED + RESAMPLES):  # it only picks or groups columns
            if not isinstance(op, MOVES):
                return window
        elif tensor in timeline.slidings:
            op = _slid(op, timeline.slidings[tensor], axis)
            if _is_copy(tensor, op):
                return window
        if time and isinstance(op, PERMUTES):
            op = replace(op, axes=timeline.times[timed[0]].grouped(op.axes).resized(op.axes, columns))
        elif time and isinstance(op, WINDOWED) and tensor not in timeline.slidings:
            op = replace(op, window=_within_columns(op.window, time, columns))
        self.made.append(_rebuilt(tensor, shape, op, sources))
        return self.made[-1]

    def _window(self, reader: _Node, source: _Node) -> tuple[_Node, Axis]:
        """What `reader` needs of `source` in a step, and how it then reads that, with no padding."""
        axis = self._timeline.reads(reader, source)
        results, added, newest = self._added(reader), self._added(source), self._newest.get(reader, 0)
        first, last = first_read(axis, newest - results + 1), last_read(axis, newest)
        span, age = last - first + 1, self._newest[source] - first
        if results * axis.kernel < span:  # dilated, or with gaps between the windows
            gathering = results, axis.stride, axis.kernel, axis.dilation
            own = Axis(results * axis.kernel, results, axis.kernel, axis.kernel)
        else:
            gathering = 1, 1, span, 1
            own = Axis(span, results, axis.kernel, axis.stride, axis.dilation)
        if own.size == span == added == age + 1 and axis.before <= 0:
            return self._new[source], own
        return self._history(reader, source, age, gathering), own

    def _history(self, reader: _Node, source: _Node, age: int, gathering: tuple[int, int, int, int]) -> _Node:
        """`age` is that of the first column that it gives, and `gathering` has the last four fields of its ring."""
        time, added = self._timeline.times[source], self._added(source)
        length, depth = max(age + 1, added), source.shape.size // (time.rows * time.columns)
        ring = Ring(time.rows, depth, length, added, self._skipped(source), length - 1 - age, *gathering)
        if (key := (source, ring, padding := _padding(reader))) not in self._histories:
            shape = time.shape(source.shape, ring.columns)
            self._histories[key] = _history(reader, self._new[source], shape, ring, padding)
            self.made.append(self._histories[key])
        return self._histories[key]

    def _running_sum(self, tensor: _Node) -> _Node | None:
        op, sliding = tensor.op, self._timeline.slidings.get(tensor)
        if not (isinstance(tensor, QuantizedTensor) and isinstance(op, quantized.Resample) and sliding):
            return None
        (source,), length = tensor.sources, sliding.axis.size
        time, added = self._timeline.times[source], self._added(source)
        is_sum = all(each.weights == (each.weights[0][:1] * each.size,) for each in op.matrices)
        if not is_sum or time.rows * length != source.shape.pixels or length <= 2 * added:
            return None
        ends = self._history(tensor, source, self._newest[source] + added, (2, length, added, 1))
        self.made.append(replace(tensor, op=quantized.RunningSum(op, time.rows), sources=(ends,)))
        return self.made[-1]


def _slid(op: Any, sliding: Sliding, axis: Axis) -> Any:
    """A window's or a resampling's operation, with another axis along time."""
    if isinstance(op, RESAMPLES):
        starts = tuple(range(0, axis.windows * axis.stride, axis.stride))
        matrix = BandMatrix(axis.size, starts, (sliding.weights,) * axis.windows)
        return replace(op, matrices=(*op.matrices[: sliding.at], matrix, *op.matrices[sliding.at + 1 :]))
    return replace(op, window=Window((*op.window.axes[: sliding.at], axis, *op.window.axes[sliding.at + 1 :])))


def _within_columns(window: Window, time: Time, columns: int) -> Window:
    """For windows that lie side by side within each column."""
    sizes, results = time.resized(window.source, columns), time.resized(window.result, columns)
    axes = zip(window.axes, sizes, results, strict=True)
    return Window(tuple(replace(axis, size=size, windows=count) for axis, size, count in axes))


def _padding(reader: Node) -> tuple[float, ...]:
    """What the reader takes for a pixel in front of its source: a number for each channel, or one for all."""
    match reader.op:
        case primitives.MaxPool():
            return (-inf,)
        case quantized.MaxPool():
            return (LOWEST,)
        case quantized.Conv() as op:
            return tuple(op.padding.tolist())
    return (reader.sources[0].quantization.zero_point if isinstance(reader, QuantizedTensor) else 0,)


def _history(reader: _Node, source: _Node, shape: Shape, ring: Ring, padding: tuple[float, ...]) -> _Node:
    origin = replace(reader.origin, kind="history")
    if isinstance(source, QuantizedTensor):
        op = quantized.History(ring, np.array(padding[: ring.depth], np.int8))
        return QuantizedTensor(shape, source.quantization, op, (source,), origin)
    stored = Tensor(Shape((), ring.bytes(4) // 4, batched=False), primitives.Stored(), origin, "history")
    return Tensor(shape, primitives.History(source, stored, ring, padding[0]), origin, "window")


def _rebuilt(tensor: _Node, shape: Shape, op: Any, sources: Mapping[_Node, _Node]) -> _Node:
    if isinstance(tensor, Tensor):
        return replace(tensor, shape=shape, op=op.reading(sources.__getitem__))
    if isinstance(op, quantized.Conv) and cast(quantized.Conv, tensor.op).window.axes and not op.window.axes:
        op = replace(op, window=Window((Axis(stride=2),)))  # with no axis it would round as LiteRT's dense layers do
    return replace(tensor, shape=shape, op=op, sources=tuple(sources[each] for each in tensor.sources))


def _is_copy(tensor: Node, op: object) -> bool:
    """A crop or a padding along time leaves nothing to do, once the history has picked its columns."""
    if not isinstance(op, RESAMPLES) or any(each.shift != 0 or each.size != len(each.starts) for each in op.matrices):
        return False
    if not isinstance(tensor, QuantizedTensor):
        return True
    affine = cast(quantized.Resample, op).affine
    is_plain = (affine.gain == 1).all() and not affine.offset.any() and (affine.low, affine.high) == (-inf, inf)
    return bool(is_plain) and tensor.quantization == tensor.sources[0].quantization

"""Finds time in each tensor of a graph, and the columns that each reads. It refuses a network that is not causal."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import lcm, prod
from typing import NoReturn, TypeAlias

from convgen.errors import Error
from convgen.graph import primitives, quantized
from convgen.graph.expr import Constant
from convgen.graph.geometry import Axis, BandMatrix, Window
from convgen.graph.primitives import Over
from convgen.graph.quantized import QuantizedTensor
from convgen.graph.tensor import Shape, Tensor

Node: TypeAlias = Tensor | QuantizedTensor

INPUTS = (primitives.Input, quantized.Input)
WINDOWED = (primitives.Conv, primitives.MaxPool, quantized.Conv, quantized.MaxPool)
RESAMPLES = (primitives.Resample, quantized.Resample)
PERMUTES = (primitives.Permute, quantized.Permute)
MOVES = (primitives.Reshape, quantized.Reshape, *PERMUTES)
_POINTWISE = (
    *(primitives.Map, primitives.Concat),
    *(quantized.Sum, quantized.Product, quantized.Lookup, quantized.Softmax, quantized.Concat),
)


@dataclass(frozen=True)
class Time:
    """A sample's elements lie as [rows][columns][the rest], and a column follows every `period` readings."""

    rows: int
    columns: int
    period: int

    def axis_in(self, sizes: Sequence[int]) -> int | None:
        """The one of a row-major array's axes that holds all of time, perhaps with more."""
        for at, size in enumerate(sizes):
            outer = prod(sizes[:at])
            if self.rows % outer == 0 and outer * size % (self.rows * self.columns) == 0:
                return at
        return None

    def grouped(self, sizes: Sequence[int]) -> "Time":
        """Where these axes cut time in two, a column is one step along the outer of them."""
        for outer in (prod(sizes[:at]) for at in range(len(sizes) + 1)) if self.axis_in(sizes) is None else ():
            if outer > self.rows and outer % self.rows == 0 and self.rows * self.columns % outer == 0:
                return Time(self.rows, outer // self.rows, self.period * self.rows * self.columns // outer)
        return self

    def resized(self, sizes: Sequence[int], columns: int) -> tuple[int, ...]:
        at = self.axis_in(sizes)
        return tuple(size // self.columns * columns if each == at else size for each, size in enumerate(sizes))

    def shape(self, whole: Shape, columns: int) -> Shape:
        *spatial, channels = self.resized(_sizes(whole), columns)
        return Shape(tuple(spatial), channels)


@dataclass(frozen=True)
class Sliding:
    """How a window or a resampling moves along time, which is its axis number `at`."""

    at: int
    axis: Axis
    weights: tuple[float, ...] = ()  # of a resampling's band


@dataclass
class Timeline:
    """A tensor that depends on the input has a `Time`, or else is part of the head, and has one value for a window."""

    times: dict[Node, Time] = field(default_factory=dict)
    heads: dict[Node, Node] = field(default_factory=dict)  # with the tensor in front of it that removed time
    slidings: dict[Node, Sliding] = field(default_factory=dict)

    @staticmethod
    def of(tensors: Sequence[Node], output: Node) -> "Timeline":
        """`tensors` are in the order in which they are computed."""
        timeline = Timeline()
        for tensor in tensors:
            timeline._add(tensor)
        timeline._check_padding(tensors, output)
        return timeline

    @property
    def hop(self) -> int:
        """The readings from one result to the next."""
        return lcm(*(time.period for time in self.times.values()))

    def timed_sources(self, tensor: Node) -> list[Node]:
        return [source for source in tensor.sources if source in self.times]

    def reads(self, tensor: Node, source: Node) -> Axis:
        """The columns of `source` that each column of `tensor` reads."""
        if tensor in self.slidings:
            return self.slidings[tensor].axis
        columns = self.times[source].columns
        return Axis(columns, columns) if tensor in self.times else Axis(columns, 1, columns)

    def _add(self, tensor: Node) -> None:
        op, timed = tensor.op, self.timed_sources(tensor)
        heads = [self.heads[source] for source in tensor.sources if source in self.heads]
        if isinstance(op, INPUTS):
            self.times[tensor] = _input_time(tensor)
        elif timed and (time := self._time(tensor, timed)):
            if heads:
                hint = ". Write `top_db=none`" * (heads[0].origin.kind in ("melspectrogram", "mfcc"))
                why = f"it takes in the whole window, and {tensor.origin.name} applies that to every column"
                _refuse(heads[0], why + hint)
            self.times[tensor] = time
        elif timed or heads:
            self.heads[tensor] = tensor if timed else heads[0]

    def _time(self, tensor: Node, sources: list[Node]) -> Time | None:
        op, time, shape = tensor.op, self.times[sources[0]], sources[0].shape
        if isinstance(op, MOVES):
            return self._move(tensor, time)
        if isinstance(op, primitives.Concat) and (axis := _flat_padding(op, time, sources[0])):
            self.slidings[tensor] = Sliding(0, axis)
            return replace(time, columns=axis.windows)
        if any(self.times[each].axis_in(each.shape.spatial) is None for each in sources):
            return None  # time is among the channels, as behind `flatten`
        if isinstance(op, WINDOWED + RESAMPLES):
            return self._slide(tensor, time)
        if isinstance(op, primitives.Reduce) and op.over is Over.PIXELS:
            return None
        if not isinstance(op, (*_POINTWISE, primitives.Reduce)):
            _refuse(tensor, "this layer has no streaming form")
        if any(self.times[each] != time for each in sources) or tensor.shape.spatial != shape.spatial:
            _refuse(tensor, "it joins branches whose strides or time axes differ")
        constants = [each for each in tensor.sources if each not in self.times and each not in self.heads]
        if any(each.shape.spatial and not is_uniform(each) for each in constants):
            _refuse(tensor, "it treats each place in the window in its own way")
        return time

    def _move(self, tensor: Node, time: Time) -> Time:
        op = tensor.op
        grouped = time.grouped(op.axes if isinstance(op, PERMUTES) else _sizes(tensor.shape))
        moved = _permuted(grouped, op.axes, op.order) if isinstance(op, PERMUTES) else grouped
        if not moved or moved.axis_in(_sizes(tensor.shape)) is None:
            _refuse(tensor, "it mixes time with another axis")
        if (count := time.columns // grouped.columns) > 1:
            self.slidings[tensor] = Sliding(0, Axis(time.columns, grouped.columns, count, count))
        return moved

    def _slide(self, tensor: Node, time: Time) -> Time | None:
        op = tensor.op
        assert isinstance(op, WINDOWED + RESAMPLES)
        if isinstance(op, primitives.Conv | quantized.Conv) and op.transposed:
            _refuse(tensor, "a transposed convolution has no streaming form")
        sizes = [each.size for each in (op.matrices if isinstance(op, RESAMPLES) else op.window.axes)]
        if (at := time.axis_in(sizes)) is None or sizes[at] != time.columns:
            if isinstance(op, WINDOWED) and at is not None and _stays_in_columns(op.window, at, time):
                return replace(time, rows=prod(op.window.result[:at]))
            _refuse(tensor, "its window mixes time with another axis")
        if not isinstance(op, RESAMPLES):
            sliding, results = Sliding(at, op.window.axes[at]), op.window.result
        elif found := _band_sliding(at, op.matrices[at]):
            sliding, results = found, tuple(len(matrix.starts) for matrix in op.matrices)
        else:
            _refuse(tensor, "it does not treat all columns alike. Zero padding, crops and plain averages do")
        self.slidings[tensor] = sliding
        return Time(prod(results[:at]), results[at], time.period * sliding.axis.stride) if results[at] > 1 else None

    def _check_padding(self, tensors: Sequence[Node], output: Node) -> None:
        """Only columns that reach the output count, so padding on both sides with a crop behind it is causal."""
        needed = {output: (0, self.times[output].columns - 1 if output in self.times else 0)}
        early, late = None, None
        for tensor in reversed(tensors):
            for source in self.timed_sources(tensor):
                axis, (low, high) = self.reads(tensor, source), needed.get(tensor, (0, 0))
                first, last = first_read(axis, low), last_read(axis, high)
                early, late = tensor if first < 0 else early, tensor if last >= axis.size else late
                others = needed.get(source, (axis.size, 0))
                needed[source] = min(max(first, 0), others[0]), max(min(last, axis.size - 1), others[1])
        if late:
            _refuse(late, "it is not causal, as it pads past the newest reading. Use `pad=causal` or `pad=valid`")
        if early and output in self.heads:
            head = self.heads[output].origin.name
            _refuse(
                early,
                f"it pads the start of each window, where a stream has earlier readings, so {head} would not give the "
                f"batch's result. Use `pad=valid`, or drop the padded columns by `crop N at=end` in front of {head}",
            )


def first_read(axis: Axis, column: int) -> int:
    return column * axis.stride - axis.before


def last_read(axis: Axis, column: int) -> int:
    return first_read(axis, column) + (axis.kernel - 1) * axis.dilation


def is_uniform(tensor: Node) -> bool:
    """Whether it is one formula for every pixel, such as the zeros that pad channels."""
    return isinstance(tensor.op, primitives.Map) and not any(each.shape.spatial for each in tensor.sources)


def _sizes(shape: Shape) -> tuple[int, ...]:
    return *shape.spatial, shape.channels


def _input_time(tensor: Node) -> Time:
    """Time is the last axis that is longer than 1."""
    sizes = [size for size in tensor.shape.spatial if size > 1]
    if not sizes:
        _refuse(tensor, "it has no axis of time. A stream needs an input such as CxL")
    return Time(prod(sizes[:-1]), sizes[-1], 1)


def _permuted(time: Time, axes: tuple[int, ...], order: tuple[int, ...]) -> Time | None:
    if (at := time.axis_in(axes)) is None:
        return None
    return replace(time, rows=time.rows // prod(axes[:at]) * prod(axes[each] for each in order[: order.index(at)]))


def _stays_in_columns(window: Window, at: int, time: Time) -> bool:
    axis = window.axes[at]
    is_tiled = axis == Axis(axis.size, axis.size // axis.kernel, axis.kernel, axis.kernel)
    return is_tiled and prod(window.source[:at]) == time.rows and axis.size // time.columns % axis.kernel == 0


def _flat_padding(op: primitives.Concat, time: Time, source: Node) -> Axis | None:
    """Where it puts zeros around single numbers that lie flat, as a spectrogram does with its samples."""
    others = [part for part in op.parts if part is not source]
    are_zeros = all(_is_zero(part) for part in others) and len(others) == len(op.parts) - 1 > 0
    if not (are_zeros and source.shape.channels == source.shape.size == time.columns):
        return None
    at, lengths = [part is source for part in op.parts].index(True), [*map(len, op.channels)]
    return Axis(time.columns, sum(lengths), before=sum(lengths[:at])) if lengths[at] == time.columns else None


def _is_zero(tensor: Tensor) -> bool:
    return isinstance(op := tensor.op, primitives.Map) and isinstance(op.expr, Constant) and op.expr.value == 0


def _band_sliding(at: int, matrix: BandMatrix) -> Sliding | None:
    """The matrix as one band that slides over a source with zero padding, if it is that."""
    weights, starts, count = max(matrix.weights, key=len), matrix.starts, len(matrix.starts)
    full, stride = matrix.weights.index(weights), 1
    if full > 0 and (previous := matrix.weights[full - 1]):
        stride = starts[full] + len(weights) - starts[full - 1] - len(previous)
    elif full + 1 < count and matrix.weights[full + 1]:
        stride = starts[full + 1] - starts[full]
    axis = Axis(matrix.size, count, len(weights), stride, 1, full * stride - starts[full])
    for column, (start, band) in enumerate(zip(starts, matrix.weights, strict=True)):
        first = first_read(axis, column)
        inside = weights[max(-first, 0) : max(matrix.size - first, 0)]
        if stride < 1 or band != inside or (band and start != max(first, 0)):
            return None
    return Sliding(at, axis, weights)


def _refuse(tensor: Node, why: str) -> NoReturn:
    raise Error(f"cannot stream {tensor.origin.name} (line {tensor.origin.line}): {why}")

"""Makes tensors, and works out their shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, prod

from convgen.graph.expr import CHANNEL, SAMPLES, Expr, Operand, as_expr, select
from convgen.graph.geometry import Axis, BandMatrix, Window
from convgen.graph.primitives import (
    ByMode,
    Cast,
    Concat,
    Conv,
    Detached,
    Gradient,
    Map,
    MaxPool,
    Over,
    Permute,
    Reduce,
    Resample,
    Reshape,
    SecondOutput,
    WeightGradient,
)
from convgen.graph.tensor import SCALAR, DType, Origin, Primitive, Shape, Tensor, tensors_in


def broadcast(expr: Expr) -> Shape:
    """The smallest shape that holds every tensor in `expr`."""
    shapes = [SCALAR, *(tensor.shape for tensor in tensors_in(expr))]
    widest = max(shapes, key=lambda shape: shape.pixels)
    channels = max(shape.channels for shape in shapes)
    return Shape(widest.spatial, channels, any(shape.batched for shape in shapes))


def batch_count(shape: Shape) -> Expr:
    """How many elements a reduction over the batch gathers for each channel."""
    return SAMPLES * shape.pixels if shape.batched else as_expr(shape.pixels)


def argmax_indices(pool: Tensor) -> Tensor:
    assert isinstance(pool.op, MaxPool)
    return replace(pool, op=SecondOutput(pool), role="indices", dtype=DType.for_indices(pool.op.window.taps))


def gradient(output: Tensor, leaf: Tensor, seed: Tensor | float = 1) -> Tensor:
    return Tensor(leaf.shape, Gradient(output, leaf, as_expr(seed)), leaf.origin, f"d{leaf.role}")


def _each_pixel(shape: Shape) -> Window:
    return Window(tuple(Axis(size, size) for size in shape.spatial))


def _sliced(tensor: Tensor) -> tuple[Tensor, range]:
    match tensor.op:
        case Concat((source,), (channels,)):
            return source, channels
    return tensor, range(tensor.shape.channels)


@dataclass(frozen=True)
class Builder:
    """Makes the tensors of one layer. A `role` names a tensor in the generated code."""

    origin: Origin

    def tensor(self, shape: Shape, op: Primitive, role: str = "out") -> Tensor:
        return Tensor(shape, op, self.origin, role)

    def map(self, operand: Operand, role: str = "out", shape: Shape | None = None) -> Tensor:
        """An operand has all of the result's pixels or one, and all of its channels or one."""
        expr = as_expr(operand)
        shape = shape or broadcast(expr)
        if isinstance(expr, Tensor) and expr.shape == shape:
            return expr
        return self.tensor(shape, Map(expr), role)

    def cast(self, source: Tensor, dtype: DType) -> Tensor:
        if source.dtype is dtype:
            return source
        return Tensor(source.shape, Cast(source), self.origin, f"{source.role}_{dtype.value}", dtype)

    def sum(self, operand: Operand, over: Over, role: str = "sum", shape: Shape | None = None) -> Tensor:
        """`shape` is that of the terms, where the operand does not tell it."""
        terms = self.map(operand, "term", shape)
        result = over.result(terms.shape)
        return terms if result == terms.shape else self.tensor(result, Reduce(terms, over), role)

    def total(self, operand: Operand, role: str = "total", shape: Shape | None = None) -> Tensor:
        """The sum over every axis."""
        return self.sum(self.sum(operand, Over.BATCH, role, shape), Over.CHANNELS, role)

    def channel_max(self, operand: Operand, role: str = "max", *, is_detached: bool = True) -> Tensor:
        terms = self.map(operand, "term")
        return self.tensor(Over.CHANNELS.result(terms.shape), Reduce(terms, Over.CHANNELS, "max", is_detached), role)

    def first_channel(self, condition: Expr) -> Expr:
        """The first channel in which the condition holds, as for an argmax."""
        return -self.channel_max(select(condition, -CHANNEL, -inf), "negated_argmax")

    def moments(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's mean and biased variance over the batch."""
        mean = self.tensor(Over.BATCH.result(source.shape), Reduce(source, Over.BATCH, "moments"), "mean")
        return mean, self.tensor(mean.shape, SecondOutput(mean), "variance")

    def conv(
        self,
        source: Tensor,
        weights: Tensor,
        window: Window,
        groups: int = 1,
        transposed: bool = False,
        role: str = "out",
    ) -> Tensor:
        channels = weights.shape.width * groups if transposed else weights.shape.channels
        shape = Shape(window.source if transposed else window.result, channels, source.shape.batched)
        return self.tensor(shape, Conv(source, weights, window, groups, transposed), role)

    def matmul(self, left: Tensor, right: Tensor, transposed: bool = False) -> Tensor:
        """Of matrices with a row for each pixel, as an exact 1x1 convolution. `transposed` applies to `right`."""
        weights = self.reshape(right, replace(right.shape, spatial=(right.shape.pixels,)))
        shape = replace(left.shape, channels=right.shape.pixels if transposed else right.shape.channels)
        return self.tensor(shape, Conv(left, weights, _each_pixel(shape), 1, transposed, is_exact=True), "product")

    def column_products(self, matrix: Tensor) -> Tensor:
        """The matrix's transpose times itself."""
        shape = Shape((matrix.shape.channels,), matrix.shape.channels, batched=False)
        return self.tensor(shape, WeightGradient(matrix, matrix, _each_pixel(matrix.shape), is_exact=True), "product")

    def max_pool(self, source: Tensor, window: Window) -> Tensor:
        return self.tensor(replace(source.shape, spatial=window.result), MaxPool(source, window))

    def resample(self, source: Tensor, matrices: Sequence[BandMatrix], role: str = "out") -> Tensor:
        shape = replace(source.shape, spatial=tuple(len(matrix.starts) for matrix in matrices))
        return self.tensor(shape, Resample(source, tuple(matrices)), role)

    def join(self, parts: Sequence[tuple[Tensor, range]], role: str = "out") -> Tensor:
        """A range of channels from each part."""
        tensors, channels = zip(*parts, strict=True)
        shape = replace(tensors[0].shape, channels=sum(map(len, channels)))
        if len(parts) == 1 and shape == parts[0][0].shape:
            return parts[0][0]
        return self.tensor(shape, Concat(tensors, channels), role)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """A part that is a slice is read from the slice's own source."""
        return self.join([_sliced(part) for part in parts])

    def zero_channels(self, like: Shape, count: int) -> list[tuple[Tensor, range]]:
        """The parts that `join` takes for so many channels of zeros."""
        return [(self.map(0, "zeros", replace(like, channels=count)), range(count))] if count else []

    def reshape(self, source: Tensor, shape: Shape) -> Tensor:
        """Keeps the order in memory."""
        assert shape.size == source.shape.size and shape.batched == source.shape.batched
        if shape == source.shape:
            return source
        return Tensor(shape, Reshape(source), self.origin, source.role, source.dtype)

    def detach(self, source: Tensor) -> Tensor:
        return Tensor(source.shape, Detached(source), self.origin, source.role, source.dtype)

    def permute(
        self, source: Tensor, axes: Sequence[int], order: Sequence[int], shape: Shape, role: str = "out"
    ) -> Tensor:
        assert prod(axes) == source.shape.size == shape.size
        moved = [axis for axis in order if axes[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(source, shape)
        return self.tensor(shape, Permute(source, tuple(axes), tuple(order)), role)

    def by_mode(self, *, training: Tensor, evaluation: Tensor) -> Tensor:
        assert training.shape == evaluation.shape
        return self.tensor(training.shape, ByMode(training, evaluation), training.role)

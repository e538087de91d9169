"""Makes tensors, and works out their shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from convgen.graph.expr import SAMPLES, Expr, Operand, as_expr
from convgen.graph.geometry import Blend, Window
from convgen.graph.primitives import (
    ByMode,
    Companion,
    Contract,
    Detached,
    Map,
    MaxPool,
    Over,
    Permute,
    Reduce,
    Resample,
    Reshape,
    Splice,
)
from convgen.graph.tensor import SCALAR, Origin, Primitive, Shape, Tensor, tensors_in


def broadcast(expr: Expr) -> Shape:
    """The smallest shape that holds every tensor in `expr`."""
    shapes = [SCALAR, *(tensor.shape for tensor in tensors_in(expr))]
    widest = max(shapes, key=lambda shape: shape.pixels)
    channels = max(shape.channels for shape in shapes)
    return Shape(widest.height, widest.width, channels, any(shape.batched for shape in shapes))


def batch_count(shape: Shape) -> Expr:
    """How many elements a reduction over the batch gathers for each channel."""
    return SAMPLES * shape.pixels if shape.batched else as_expr(shape.pixels)


def _window_result(source: Tensor, window: Window, channels: int, transposed: bool) -> Shape:
    rows, columns = window.rows, window.columns
    height, width = (rows.size, columns.size) if transposed else (rows.windows, columns.windows)
    return Shape(height, width, channels, source.shape.batched)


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

    def sum(self, operand: Operand, over: Over, role: str = "sum", shape: Shape | None = None) -> Tensor:
        """`shape` is that of the terms, where the operand does not tell it."""
        terms = self.map(operand, "term", shape)
        result = over.result(terms.shape)
        return terms if result == terms.shape else self.tensor(result, Reduce(terms, over), role)

    def total(self, operand: Operand, role: str = "total", shape: Shape | None = None) -> Tensor:
        """The sum over every axis."""
        return self.sum(self.sum(operand, Over.BATCH, role, shape), Over.CHANNELS, role)

    def channel_max(self, operand: Operand, role: str = "peak") -> Tensor:
        terms = self.map(operand, "term")
        return self.tensor(Over.CHANNELS.result(terms.shape), Reduce(terms, Over.CHANNELS, "max"), role)

    def moments(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's mean and biased variance over the batch."""
        mean = self.tensor(Over.BATCH.result(source.shape), Reduce(source, Over.BATCH, "moments"), "mean")
        return mean, self.tensor(mean.shape, Companion(mean), "variance")

    def contract(
        self,
        source: Tensor,
        weights: Tensor,
        window: Window,
        groups: int = 1,
        transposed: bool = False,
        role: str = "out",
    ) -> Tensor:
        channels = weights.shape.width * groups if transposed else weights.shape.channels
        shape = _window_result(source, window, channels, transposed)
        return self.tensor(shape, Contract(source, weights, window, groups, transposed), role)

    def max_pool(self, source: Tensor, window: Window) -> Tensor:
        shape = _window_result(source, window, source.shape.channels, transposed=False)
        return self.tensor(shape, MaxPool(source, window))

    def resample(self, source: Tensor, rows: Blend, columns: Blend, role: str = "out") -> Tensor:
        shape = replace(source.shape, height=len(rows.starts), width=len(columns.starts))
        return self.tensor(shape, Resample(source, rows, columns), role)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        channels = tuple(range(part.shape.channels) for part in parts)
        shape = replace(parts[0].shape, channels=sum(map(len, channels)))
        return self.tensor(shape, Splice(tuple(parts), channels))

    def reshape(self, source: Tensor, shape: Shape) -> Tensor:
        """Keeps the order in memory."""
        assert shape.size == source.shape.size and shape.batched == source.shape.batched
        return source if shape == source.shape else self.tensor(shape, Reshape(source), source.role)

    def detach(self, source: Tensor) -> Tensor:
        return self.tensor(source.shape, Detached(source), source.role)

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

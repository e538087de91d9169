"""Layers that join branches. The current output is the first operand."""

from collections.abc import Callable, Sequence
from functools import reduce

from convgen.graph.expr import Expr
from convgen.layers.arguments import StatementError, format_shape
from convgen.layers.context import LAYERS, Label, LayerContext, Value


def _mismatch(verb: str, x: Value, other: Value, rule: str) -> StatementError:
    if x.spatial == other.spatial or not (x.spatial and other.spatial):
        remedy = "a 1x1 `conv` or a `dense` changes the channels"
    else:
        remedy = "`pad=same`, `crop like=` or `upsample like=` makes sizes match"
    shapes = f"{format_shape(x.shape)} (from {x.name}) and {format_shape(other.shape)} (from {other.name})"
    return StatementError(f"cannot {verb} {shapes}", f"{rule}; {remedy}", about_shape=True)


def _elementwise(ctx: LayerContext, values: Sequence[Value], verb: str, combine: Callable[[Expr, Expr], Expr]) -> Value:
    widest = max(values, key=lambda value: len(value.shape))
    for value in values:
        if value.shape not in (widest.shape, (widest.channels,)):
            first, second = sorted((widest, value), key=values.index)
            raise _mismatch(verb, first, second, "shapes must be equal, or one flat with a value for each channel")
    operands: list[Expr] = [value.tensor for value in values]
    return ctx.map(widest, reduce(combine, operands))


@LAYERS
def add(ctx: LayerContext, x: Value, *labels: Label) -> Value:
    """Adds labelled outputs. A flat operand, on either side, applies to each channel."""
    return _elementwise(ctx, (x, *labels), "add", Expr.__add__)


@LAYERS
def mul(ctx: LayerContext, x: Value, *labels: Label) -> Value:
    """Multiplies by labelled outputs. A flat operand, on either side, applies to each channel."""
    return _elementwise(ctx, (x, *labels), "multiply", Expr.__mul__)


@LAYERS
def concat(ctx: LayerContext, x: Value, *labels: Label) -> Value:
    """Appends the channels of labelled outputs."""
    for other in labels:
        if other.spatial != x.spatial:
            raise _mismatch("concatenate", x, other, "shapes may differ in their channels only")
    return x.wrap(ctx.build.concat([value.tensor for value in (x, *labels)]))

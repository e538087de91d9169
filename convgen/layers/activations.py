"""Elementwise layers, and softmax."""

from dataclasses import replace
from functools import wraps
from math import pi, sqrt
from typing import Any, Literal

from convgen.graph import expr
from convgen.graph.expr import Expr, clamp_max, clamp_min, erf, exp, log, select
from convgen.graph.primitives import Over
from convgen.graph.tensor import Shape
from convgen.layers.arguments import Fraction, Number, Positive, StatementError
from convgen.layers.context import LAYERS, LayerContext, Value
from convgen.layers.initializers import Weights
from convgen.layers.normalization import channel_weight
from convgen.layers.signature import Function


def activation(formula: Function) -> Function:
    """Makes a layer from an elementwise formula. Its derivative and its code for each target are derived."""

    def layer(ctx: LayerContext, x: Value, **arguments: Any) -> Value:
        return ctx.map(x, formula(x.tensor, **arguments))

    LAYERS(wraps(formula)(layer))
    return formula


@activation
def relu(x: Expr) -> Expr:
    """`max(x, 0)`."""
    return clamp_min(x, 0)


@activation
def relu6(x: Expr) -> Expr:
    """`min(max(x, 0), 6)`."""
    return clamp_max(relu(x), 6)


@activation
def clamp(x: Expr, low: Number | None = None, high: Number | None = None) -> Expr:
    """`min(max(x, low), high)`. Either bound may be left out."""
    x = x if low is None else clamp_min(x, low)
    return x if high is None else clamp_max(x, high)


@activation
def elu(x: Expr, alpha: Number = 1.0) -> Expr:
    """`x` above zero, and `alpha * (exp(x) - 1)` below."""
    return select(x > 0, x, (exp(select(x > 0, 0, x)) - 1) * alpha)  # a clamp would pass no gradient at zero


@activation
def leaky_relu(x: Expr, slope: Number = 0.01) -> Expr:
    """`x` above zero, and `slope * x` below."""
    return select(x > 0, x, x * slope)


@LAYERS
def prelu(ctx: LayerContext, x: Value, *, per_channel: bool = False, weights: Weights) -> Value:
    """`leaky_relu` with a learnt slope that starts at 0.25: one in all, or one for each channel."""
    slope = channel_weight(ctx, x.channels if per_channel else 1, weights, default=0.25)
    return ctx.map(x, select(x.tensor > 0, x.tensor, x.tensor * slope))


@LAYERS
def sigmoid(ctx: LayerContext, x: Value) -> Value:
    """`1 / (1 + exp(-x))`."""
    return replace(ctx.map(x, expr.sigmoid(x.tensor)), activation="sigmoid", pre_activation=x)


@activation
def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent."""
    return expr.tanh(x)


@activation
def gelu(x: Expr, *, approximate: Literal["none", "tanh"] = "none") -> Expr:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with `approximate=tanh` the usual cubic in a `tanh`."""
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * sqrt(2 / pi)))
    return x * 0.5 * (1 + erf(x * sqrt(0.5)))


@activation
def silu(x: Expr) -> Expr:
    """`x * sigmoid(x)`."""
    return x * expr.sigmoid(x)


@activation
def hardswish(x: Expr) -> Expr:
    """`x * hardsigmoid(x)`."""
    return x * hardsigmoid(x)


@activation
def hardsigmoid(x: Expr) -> Expr:
    """`relu6(x + 3) / 6`."""
    return relu6(x + 3) * (1 / 6)


@activation
def softplus(x: Expr, beta: Positive = 1.0) -> Expr:
    """`log(1 + exp(beta * x)) / beta`."""
    return expr.softplus(x * beta) * (1 / beta)


@activation
def mish(x: Expr) -> Expr:
    """`x * tanh(softplus(x))`."""
    return x * tanh(softplus(x))


@LAYERS
def softmax(ctx: LayerContext, x: Value) -> Value:
    """Over channels, so for each pixel of a map."""
    exps = ctx.build.map(exp(x.tensor - ctx.build.channel_max(x.tensor)), "exp")
    reciprocal = ctx.build.map(1 / ctx.build.sum(exps, Over.CHANNELS), "reciprocal")
    return replace(ctx.map(x, exps * reciprocal), activation="softmax", pre_activation=x)


@LAYERS
def log_softmax(ctx: LayerContext, x: Value) -> Value:
    """The logarithm of `softmax`. `cross_entropy` takes it as it takes logits."""
    shifted = x.tensor - ctx.build.channel_max(x.tensor)
    return ctx.map(x, shifted - ctx.build.map(log(ctx.build.sum(exp(shifted), Over.CHANNELS)), "log_sum"))


def _dropped(ctx: LayerContext, x: Value, rate: float, draws: Shape) -> Value:
    if rate == 0:
        return x
    is_dropped, gain = ctx.noise() < rate, 1 / (1 - rate) if rate < 1 else 0
    if draws == x.tensor.shape:
        training = select(is_dropped, 0, x.tensor * gain)
    else:
        training = x.tensor * ctx.build.map(select(is_dropped, 0, gain), "mask", draws)
    return x.wrap(ctx.build.by_mode(training=ctx.build.map(training), evaluation=x.tensor))


@LAYERS
def dropout(ctx: LayerContext, x: Value, rate: Fraction, *, per_channel: bool = False) -> Value:
    """In training, zeroes each element, or each of a sample's channels, with probability `rate`. The rest scale up."""
    return _dropped(ctx, x, rate, Shape((), x.channels) if per_channel else x.tensor.shape)


@LAYERS
def droppath(ctx: LayerContext, x: Value, rate: Fraction) -> Value:
    """Stochastic depth: `dropout` of whole samples, at the end of a residual branch."""
    return _dropped(ctx, x, rate, Shape((), 1))


@LAYERS
def scale(ctx: LayerContext, x: Value, factor: Number, *, learn: bool = False, weights: Weights) -> Value:
    """Multiplies by `factor`. With `learn`, each channel has a weight that starts there."""
    if not learn and (weights.init or weights.std):
        raise StatementError("a fixed `scale` has no weights to initialise", "add `learn=true`", "init")
    return ctx.map(x, x.tensor * (channel_weight(ctx, x.channels, weights, factor) if learn else factor))


@LAYERS
def identity(ctx: LayerContext, x: Value) -> Value:
    """Changes nothing: a place for a label, or a layer that a `let` switches off."""
    return x

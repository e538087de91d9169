"""Layers that centre and scale by statistics."""

from collections.abc import Callable
from dataclasses import replace

from convgen.graph.builder import batch_count
from convgen.graph.expr import Expr, as_expr, clamp_min, select, sqrt
from convgen.graph.network import Kind
from convgen.graph.primitives import Over
from convgen.graph.tensor import Shape, Tensor
from convgen.layers.arguments import Count, Fraction, NotNegative, StatementError, format_shape
from convgen.layers.context import LAYERS, LayerContext, Value, filled
from convgen.layers.initializers import Weights

_SHORT_SUM = 1024  # terms, whose mean is as exact as PyTorch's with no correction


def gain(ctx: LayerContext, length: int, weights: Weights, usual: float = 1.0) -> Tensor:
    """A weight for each channel. The model's `init` setting is for kernels, and does not reach it."""
    own = weights.initializer
    return ctx.channel_variable("weight", length, weights.kind, lambda generator: own.gain(generator, length, usual))


def _affine(ctx: LayerContext, x: Value, weights: Weights) -> tuple[Tensor, Tensor]:
    weight = gain(ctx, x.channels, weights)
    return weight, ctx.channel_variable("bias", x.channels, weights.kind, filled(x.channels, 0))


@LAYERS
def batchnorm(
    ctx: LayerContext, x: Value, *, momentum: Fraction = 0.1, eps: NotNegative = 1e-5, weights: Weights
) -> Value:
    """Normalises each channel by the batch's statistics in training, and otherwise by running ones."""
    build = ctx.build
    weight, bias = _affine(ctx, x, weights)
    kind = Kind.FIXED if weights.frozen else Kind.STATISTIC
    mean = running_mean = ctx.channel_variable("running_mean", x.channels, kind, filled(x.channels, 0))
    variance = running_var = ctx.channel_variable("running_var", x.channels, kind, filled(x.channels, 1))
    if not weights.frozen:
        mean, variance = build.moments(x.tensor)
        count = batch_count(x.tensor.shape)
        unbiased = variance * (count / clamp_min(count - 1, 1))
        successors = (
            build.map(running_mean * (1 - momentum) + mean * momentum, "next_mean"),
            # One value says nothing of the variance.
            build.map(select(count > 1, running_var * (1 - momentum) + unbiased * momentum, running_var), "next_var"),
        )
        ctx.variables[-2:] = [
            replace(variable, successor=successor)
            for variable, successor in zip(ctx.variables[-2:], successors, strict=True)
        ]
        mean = build.by_mode(training=mean, evaluation=running_mean)
        variance = build.by_mode(training=variance, evaluation=running_var)
    scale = build.map(weight / sqrt(variance + eps), "scale")
    return ctx.map(x, (x.tensor - mean) * scale + bias)


def _standardized(
    ctx: LayerContext, x: Value, mean_of: Callable[[Expr, str], Tensor], count: int, eps: float
) -> tuple[Expr, Tensor]:
    """The centred values and their scale. Centring comes first, as a large mean would cancel the variance.

    The distances from a long sum's mean also tell its rounding error: the corrected two-pass algorithm.
    """
    build, mean = ctx.build, mean_of(x.tensor, "mean")
    distance = x.tensor - build.detach(mean)  # distances sum to zero, and so would the mean's gradient from here
    if count <= _SHORT_SUM:
        centred, variance = x.tensor - mean, as_expr(mean_of(distance * distance, "variance"))
    else:
        error, square = mean_of(distance, "mean_error"), mean_of(distance * distance, "mean_square")
        centred, variance = distance - error, clamp_min(square - error * error, 0)
    return centred, build.map(1 / sqrt(variance + eps), "scale")


@LAYERS
def groupnorm(ctx: LayerContext, x: Value, groups: Count, *, eps: NotNegative = 1e-5, weights: Weights) -> Value:
    """Normalises each sample's groups of channels, over all their pixels."""
    if x.channels % groups:
        message = f"{groups} groups do not divide the {x.channels} channels of the {format_shape(x.shape)} input"
        raise StatementError(message, "`groupnorm 1` and `groupnorm channels` always fit", "groups", about_shape=True)
    build = ctx.build
    grouped, count = Shape((groups,), x.channels // groups), x.tensor.shape.size // groups

    def mean_of(terms: Expr, role: str) -> Tensor:
        by_channel = build.sum(terms, Over.PIXELS, "channel_sum")
        by_group = build.sum(build.reshape(by_channel, grouped), Over.CHANNELS, "group_sum")
        return build.reshape(build.map(by_group / count, role, grouped), by_channel.shape)

    weight, bias = _affine(ctx, x, weights)
    centred, scale = _standardized(ctx, x, mean_of, count, eps)
    # With one gain and one offset for each sample and channel, the backward pass needs only sums over the pixels.
    gains = build.map(scale * weight, "gain")
    return ctx.map(x, centred * gains + build.map(bias, "offset", gains.shape))


@LAYERS
def layernorm(ctx: LayerContext, x: Value, *, eps: NotNegative = 1e-5, weights: Weights) -> Value:
    """Normalises each pixel over its channels."""

    def mean_of(terms: Expr, role: str) -> Tensor:
        return ctx.build.map(ctx.build.sum(terms, Over.CHANNELS) / x.channels, role)

    weight, bias = _affine(ctx, x, weights)
    centred, scale = _standardized(ctx, x, mean_of, x.channels, eps)
    return ctx.map(x, centred * scale * weight + bias)

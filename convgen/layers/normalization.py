"""Normalisation over the batch, over pixels, and over channels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from convgen.graph.builder import batch_count
from convgen.graph.expr import Expr, as_expr, clamp_min, select, sqrt
from convgen.graph.network import Kind
from convgen.graph.primitives import Over
from convgen.graph.tensor import Shape, Tensor
from convgen.layers.arguments import Count, Fraction, NotNegative, Positive, StatementError, format_shape
from convgen.layers.context import LAYERS, LayerContext, Value, filled
from convgen.layers.formulas import power
from convgen.layers.initializers import Weights
from convgen.layers.windows import require_spatial

_WIDEST_LRN = 31  # each channel of its window is a pass over the map
_SHORT_SUM = 1024  # up to this many terms, an uncorrected mean is as accurate as PyTorch's


def channel_weight(ctx: LayerContext, length: int, weights: Weights, default: float = 1.0) -> Tensor:
    """A per-channel weight. The model's `init` setting applies to kernels only."""
    initialize = partial(weights.initializer.per_channel, length=length, default=default)
    return ctx.channel_variable("weight", length, weights.kind("weight"), initialize)


def _affine(ctx: LayerContext, x: Value, weights: Weights) -> tuple[Tensor, Tensor]:
    weight = channel_weight(ctx, x.channels, weights)
    return weight, ctx.channel_variable("bias", x.channels, weights.kind("bias"), filled(x.channels, 0))


@LAYERS
def batchnorm(
    ctx: LayerContext, x: Value, *, momentum: Fraction = 0.1, eps: NotNegative = 1e-5, weights: Weights
) -> Value:
    """Normalises each channel by the batch's statistics in training, and otherwise by running ones."""
    build = ctx.build
    weight, bias = _affine(ctx, x, weights)
    kind = weights.kind("statistics")
    mean = running_mean = ctx.channel_variable("running_mean", x.channels, kind, filled(x.channels, 0))
    variance = running_var = ctx.channel_variable("running_var", x.channels, kind, filled(x.channels, 1))
    if kind is Kind.STATISTIC:
        mean, variance = build.moments(x.tensor)
        count = batch_count(x.tensor.shape)
        unbiased = variance * (count / clamp_min(count - 1, 1))
        # In a shared block, each use moves the statistics on from where the last one left them.
        last_mean, last_var = (each.next_value or each.tensor for each in ctx.variables[-2:])
        next_mean = build.map(last_mean * (1 - momentum) + mean * momentum, "next_mean")
        # A single value has no unbiased variance.
        next_var = select(count > 1, last_var * (1 - momentum) + unbiased * momentum, last_var)
        ctx.variables[-2] = replace(ctx.variables[-2], next_value=next_mean)
        ctx.variables[-1] = replace(ctx.variables[-1], next_value=build.map(next_var, "next_var"))
        mean = build.by_mode(training=mean, evaluation=running_mean)
        variance = build.by_mode(training=variance, evaluation=running_var)
    scale = build.map(weight / sqrt(variance + eps), "scale")
    return ctx.map(x, (x.tensor - mean) * scale + bias)


def _standardized(
    ctx: LayerContext, x: Value, mean_of: Callable[[Expr, str], Tensor], count: int, eps: float
) -> tuple[Expr, Tensor]:
    """The centred values and 1 / std, in two passes, as E[x^2] - E[x]^2 cancels where the mean is large.

    For long sums, the second pass also corrects the mean's rounding error (the corrected two-pass algorithm).
    """
    build, mean = ctx.build, mean_of(x.tensor, "mean")
    deviation = x.tensor - build.detach(mean)  # deviations sum to zero, so the mean gets no gradient here
    if count <= _SHORT_SUM:
        centred, variance = x.tensor - mean, as_expr(mean_of(deviation * deviation, "variance"))
    else:
        error, square = mean_of(deviation, "mean_error"), mean_of(deviation * deviation, "mean_square")
        centred, variance = deviation - error, clamp_min(square - error * error, 0)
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
    # With one scale and one shift per sample and channel, the backward pass needs only sums over the pixels.
    gains = build.map(scale * weight, "gain")
    return ctx.map(x, centred * gains + build.map(bias, "offset", gains.shape))


@LAYERS
def instancenorm(
    ctx: LayerContext, x: Value, *, eps: NotNegative = 1e-5, affine: bool = False, weights: Weights
) -> Value:
    """Normalises each channel of each sample over its pixels. With `affine`, it has a weight and a bias."""
    require_spatial(x)
    if affine:
        return groupnorm(ctx, x, x.channels, eps=eps, weights=weights)
    if weights.init or weights.std:
        raise StatementError("this `instancenorm` has no weights to initialise", "add `affine=true`", "init")
    pixels = x.tensor.shape.pixels

    def mean_of(terms: Expr, role: str) -> Tensor:
        return ctx.build.map(ctx.build.sum(terms, Over.PIXELS) / pixels, role)

    centred, scale = _standardized(ctx, x, mean_of, pixels, eps)
    return ctx.map(x, centred * scale)


@LAYERS
def layernorm(ctx: LayerContext, x: Value, *, eps: NotNegative = 1e-5, weights: Weights) -> Value:
    """Normalises each pixel over its channels."""

    def mean_of(terms: Expr, role: str) -> Tensor:
        return ctx.build.map(ctx.build.sum(terms, Over.CHANNELS) / x.channels, role)

    weight, bias = _affine(ctx, x, weights)
    centred, scale = _standardized(ctx, x, mean_of, x.channels, eps)
    return ctx.map(x, centred * scale * weight + bias)


@LAYERS
def l2norm(ctx: LayerContext, x: Value, *, eps: Positive = 1e-12) -> Value:
    """Divides each pixel's channels by their Euclidean length, or by `eps` if that is larger."""
    squares = ctx.build.sum(x.tensor * x.tensor, Over.CHANNELS, "squares")
    return ctx.map(x, x.tensor * ctx.build.map(1 / sqrt(clamp_min(squares, eps * eps)), "scale"))


@LAYERS
def lrn(
    ctx: LayerContext, x: Value, size: Count, *, alpha: NotNegative = 1e-4, beta: Positive = 0.75, k: Positive = 1.0
) -> Value:
    """Local response norm: `x / (k + alpha * m) ** beta`, where `m` is the mean square of `size` nearby channels."""
    if size > _WIDEST_LRN:
        raise StatementError(f"the size is past the limit of {_WIDEST_LRN}", "`l2norm` takes all channels", "size")
    build, shape = ctx.build, x.tensor.shape
    before, after = (build.zero_channels(shape, count) for count in (size // 2, (size - 1) // 2))
    squares = build.join([*before, (build.map(x.tensor * x.tensor, "squares"), range(x.channels)), *after], "padded")
    windows = (build.join([(squares, range(start, start + x.channels))], "shifted") for start in range(size))
    total = reduce(lambda total, window: build.map(total + window, "sum"), windows)
    return ctx.map(x, x.tensor * power(total * (alpha / size) + k, -beta))

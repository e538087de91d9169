"""Linear layers: convolutions of every kind, fixed filters and dense layers."""

from dataclasses import dataclass, replace
from math import prod
from typing import Annotated, TypeAlias

import numpy as np

from convgen.graph.geometry import Window
from convgen.graph.network import Array, Kind
from convgen.graph.tensor import Tensor
from convgen.layers import windows
from convgen.layers.arguments import (
    ArgType,
    Count,
    Margin,
    Positive,
    Size,
    StatementError,
    format_shape,
    list_of,
    number,
    one_or_more,
)
from convgen.layers.context import LAYERS, LayerContext, Value, filled, graph_shape
from convgen.layers.initializers import Weights
from convgen.layers.signature import Options
from convgen.layers.windows import Padding, Sliding, check_convolution, per_axis, sliding_window

_MAX_PATCH = 1024
_FILTERS_2D = {
    "edge": np.array([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]]),
    "sobel_x": np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]),
    "sobel_y": np.array([[-1, -2, -1], [0, 0, 0], [1, 2, 1]]),
    "gaussian": np.array([[1, 2, 1], [2, 4, 2], [1, 2, 1]]) / 16,
    "sharpen": np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]]),
}
_FILTERS_1D = {
    "edge": np.array([[-1, 2, -1]]),
    "sobel_x": np.array([[-1, 0, 1]]),
    "gaussian": np.array([[1, 2, 1]]) / 4,
    "sharpen": np.array([[-1, 3, -1]]),
}

_KERNELS = f"{', '.join(_FILTERS_2D)}, or rows of numbers such as [[1, 0], [0, -1]]"
FixedKernel: TypeAlias = Annotated[
    str | tuple[tuple[float, ...], ...], ArgType(_KERNELS, one_or_more(list_of(number())), words=tuple(_FILTERS_2D))
]


@dataclass(frozen=True, kw_only=True)
class Learnt(Options):
    """The options of a layer with a learnt kernel."""

    bias: bool = True
    weights: Weights
    prefix: str = ""  # of the variables' names; no option of the language

    def kernel(self, ctx: LayerContext, shape: tuple[int, ...], groups: int = 1, pixels: int = 1) -> Tensor:
        own = self.weights.initializer

        def initialize(generator: "np.random.Generator") -> Array:
            return own.or_else(ctx.model.init).kernel(generator, shape, groups)

        return ctx.kernel_variable(f"{self.prefix}weight", shape, self.weights.kind("weight"), initialize, pixels)

    def apply(
        self, ctx: LayerContext, x: Tensor, kernel: Tensor, window: Window, groups: int = 1, transposed: bool = False
    ) -> Tensor:
        """The convolution with `kernel`, plus a new bias."""
        out = ctx.build.conv(x, kernel, window, groups, transposed, "sum" if self.bias else "out")
        if not self.bias:
            return out
        own, length, fan_in = self.weights.initializer, out.shape.channels, kernel.shape.pixels

        def initialize(generator: "np.random.Generator") -> Array:
            return own.or_else(ctx.model.init).bias(generator, length, fan_in)

        bias = ctx.channel_variable(f"{self.prefix}bias", length, self.weights.kind("bias"), initialize)
        return ctx.build.map(out + bias)


def _check_groups(x: Value, filters: int, groups: int) -> None:
    if x.channels % groups or filters % groups:
        message = f"{groups} groups must divide both the channels of the {format_shape(x.shape)} input and the "
        raise StatementError(f"{message}{filters} filters", "`depthwise` gives each channel a group", "groups", True)


@LAYERS
def conv(
    ctx: LayerContext, x: Value, filters: Count, kernel: Size, *, sliding: Sliding, groups: Count = 1, learnt: Learnt
) -> Value:
    """Convolution, as in PyTorch: a cross-correlation."""
    _check_groups(x, filters, groups)
    size = per_axis(x, kernel, "kernel")
    window = check_convolution(sliding_window(ctx, x, size, sliding))
    weight = learnt.kernel(ctx, (filters, x.channels // groups, *size), groups)
    return x.wrap(learnt.apply(ctx, x.tensor, weight, window, groups))


@LAYERS
def whiten(
    ctx: LayerContext, x: Value, kernel: Size, *, eps: Positive = 5e-4, pad: Padding = "valid", frozen: bool = False
) -> Value:
    """A first layer whose fixed filters whiten the training data's patches, in both signs. Its bias is learnt."""
    if x.name != "input":
        raise StatementError("`whiten` must follow `input`", "its filters come from the training data's own patches")
    size = per_axis(x, kernel, "kernel")
    if (length := x.channels * prod(size)) > _MAX_PATCH:
        message = f"a patch has {length:,} values, past the limit of {_MAX_PATCH:,}"
        raise StatementError(message, "use a smaller kernel, such as 2", "kernel")
    window, shape = check_convolution(sliding_window(ctx, x, size, Sliding(pad=pad))), (2 * length, x.channels, *size)
    weight = ctx.kernel_variable("weight", shape, Kind.FIXED, lambda _: whitening(np.eye(length), 0).reshape(shape))
    bias = ctx.channel_variable("bias", 2 * length, Kind.FIXED if frozen else Kind.TRAINABLE, filled(2 * length, 0))
    return x.wrap(ctx.build.map(ctx.build.conv(x.tensor, weight, window, role="sum") + bias))


def whitening(moments: Array, eps: float) -> Array:
    """From the mean products of a patch's values: a row for each eigenvector, strongest first, then their negatives."""
    values, vectors = np.linalg.eigh(moments)
    rows = (vectors / np.sqrt(values.clip(0) + eps)).T[::-1]
    return np.concatenate([rows, -rows])


@LAYERS
def depthwise(
    ctx: LayerContext, x: Value, kernel: Size, *, multiplier: Count = 1, sliding: Sliding, learnt: Learnt
) -> Value:
    """A convolution with one group, of `multiplier` filters, for each channel."""
    return conv(ctx, x, x.channels * multiplier, kernel, sliding=sliding, groups=x.channels, learnt=learnt)


@LAYERS
def separable(
    ctx: LayerContext,
    x: Value,
    filters: Count,
    kernel: Size,
    *,
    multiplier: Count = 1,
    sliding: Sliding,
    learnt: Learnt,
) -> Value:
    """`depthwise` with no bias, then a 1x1 convolution. Its weights are under `depthwise.` and `pointwise.`."""
    first, second = replace(learnt, bias=False, prefix="depthwise."), replace(learnt, prefix="pointwise.")
    x = depthwise(ctx, x, kernel, multiplier=multiplier, sliding=sliding, learnt=first)
    return conv(replace(ctx), x, filters, 1, sliding=Sliding(), learnt=second)  # a copy keeps `ctx.geometry`


@LAYERS
def deconv(
    ctx: LayerContext,
    x: Value,
    filters: Count,
    kernel: Size,
    *,
    sliding: Sliding,
    output_pad: Margin = 0,
    groups: Count = 1,
    learnt: Learnt,
) -> Value:
    """Transposed convolution. `pad` cuts pixels from the output, and `output_pad` lengthens its end."""
    _check_groups(x, filters, groups)
    size = per_axis(x, kernel, "kernel")
    window = check_convolution(windows.transposed_window(ctx, x, size, sliding, per_axis(x, output_pad, "output_pad")))
    weight = learnt.kernel(ctx, (x.channels, filters // groups, *size), groups)
    return x.wrap(learnt.apply(ctx, x.tensor, weight, window, groups, transposed=True))


@LAYERS
def filter_(ctx: LayerContext, x: Value, kernel: FixedKernel, *, sliding: Sliding) -> Value:
    """A fixed kernel on each channel: `edge`, `sobel_x`, `sobel_y`, `gaussian`, `sharpen`, or rows of numbers."""
    windows.require_spatial(x)
    if isinstance(kernel, str):
        taps = (_FILTERS_1D if len(x.spatial) == 1 else _FILTERS_2D).get(kernel, _FILTERS_2D[kernel])
    elif len(set(map(len, kernel))) > 1:
        raise StatementError("the kernel's rows differ in length", "fill the short ones with zeros", "kernel")
    else:
        taps = np.array(kernel)
    if len(x.spatial) == 1 and len(taps) > 1:
        message = f"the kernel has {len(taps)} rows, but the {format_shape(x.shape)} input is 1-D"
        raise StatementError(message, "give one row, such as [1, 0, -1]", "kernel", about_shape=True)
    size = (1, *taps.shape)[-len(x.spatial) :]  # a volume is filtered slice by slice
    window = check_convolution(sliding_window(ctx, x, size, sliding))
    shape = (x.channels, 1, *size)
    stored = ctx.kernel_variable("kernel", shape, Kind.CONSTANT, lambda _: np.resize(taps.astype(float), shape))
    return x.wrap(ctx.build.conv(x.tensor, stored, window, groups=x.channels))


@LAYERS
def dense(ctx: LayerContext, x: Value, units: Count, *, learnt: Learnt) -> Value:
    """A fully connected layer. It needs a flat input."""
    if x.spatial:
        message = f"`dense` needs a flat input, but gets {format_shape(x.shape)}"
        raise StatementError(message, "put `flatten` or `global_avgpool` in front of it", about_shape=True)
    # Skips a preceding `flatten`: permuting the weights once is free, but permuting samples takes a kernel each way.
    source = (x.unflattened or x).tensor
    flat = ctx.build.reshape(source, graph_shape(x.shape))
    weight = learnt.kernel(ctx, (units, x.channels), pixels=source.shape.pixels)
    return x.wrap(learnt.apply(ctx, flat, weight, Window()))

"""Layers that sum products: convolutions of every kind, fixed filters and dense layers."""

from dataclasses import dataclass
from math import prod
from typing import Annotated, TypeAlias

import numpy as np

from convgen.graph.geometry import Window
from convgen.graph.network import Kind
from convgen.graph.tensor import Tensor
from convgen.layers.arguments import ArgType, Count, Margin, Size, StatementError, either, format_shape, list_of, number
from convgen.layers.context import LAYERS, LayerContext, Value, graph_shape
from convgen.layers.initializers import Weights
from convgen.layers.windows import Sliding, check_convolution, need_map, per_axis, slide, spread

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

FixedKernel: TypeAlias = Annotated[
    str | tuple[tuple[float, ...], ...],
    ArgType(
        f"{', '.join(_FILTERS_2D)}, or rows of numbers such as [[1, 0], [0, -1]]",
        either(list_of(list_of(number())), lambda row: list_of(list_of(number()))((row,))),
        words=tuple(_FILTERS_2D),
    ),
]


@dataclass(frozen=True)
class _Learnt:
    """A contraction with weights of its own."""

    ctx: LayerContext
    weights: Weights
    bias: bool
    prefix: str = ""

    def __call__(
        self,
        source: Tensor,
        shape: tuple[int, ...],
        window: Window,
        groups: int = 1,
        transposed: bool = False,
        pixels: int = 1,
    ) -> Tensor:
        ctx, kind, own = self.ctx, self.weights.kind, self.weights.initializer
        kernel = ctx.kernel_variable(
            f"{self.prefix}weight",
            shape,
            kind,
            lambda generator: own.over(ctx.shared.init).kernel(generator, shape, groups),
            pixels,
        )
        products = ctx.build.conv(source, kernel, window, groups, transposed, "sum" if self.bias else "out")
        if not self.bias:
            return products
        length = products.shape.channels
        bias = ctx.channel_variable(
            f"{self.prefix}bias",
            length,
            kind,
            lambda generator: own.over(ctx.shared.init).bias(generator, length, fan_in=prod(shape[1:])),
        )
        return ctx.build.map(products + bias)


def _map_like(x: Value, tensor: Tensor) -> Value:
    shape = tensor.shape
    return Value(tensor, (shape.channels, *(shape.height, shape.width)[-len(x.spatial) :]))


def _convolve(learnt: _Learnt, x: Value, filters: int, kernel: Size, sliding: Sliding, groups: int) -> Value:
    size = per_axis(x, kernel, "kernel")
    window = check_convolution(slide(learnt.ctx, x, size, sliding))
    return _map_like(x, learnt(x.tensor, (filters, x.channels // groups, *size), window, groups))


def _check_groups(x: Value, filters: int, groups: int) -> None:
    if x.channels % groups or filters % groups:
        message = f"{groups} groups must divide both the channels of the {format_shape(x.shape)} input and the "
        raise StatementError(f"{message}{filters} filters", "`depthwise` gives each channel a group", "groups", True)


@LAYERS
def conv(
    ctx: LayerContext,
    x: Value,
    filters: Count,
    kernel: Size,
    *,
    sliding: Sliding,
    groups: Count = 1,
    bias: bool = True,
    weights: Weights,
) -> Value:
    """Cross-correlation."""
    _check_groups(x, filters, groups)
    return _convolve(_Learnt(ctx, weights, bias), x, filters, kernel, sliding, groups)


@LAYERS
def depthwise(
    ctx: LayerContext,
    x: Value,
    kernel: Size,
    *,
    multiplier: Count = 1,
    sliding: Sliding,
    bias: bool = True,
    weights: Weights,
) -> Value:
    """A convolution with one group, of `multiplier` filters, for each channel."""
    return _convolve(_Learnt(ctx, weights, bias), x, x.channels * multiplier, kernel, sliding, x.channels)


@LAYERS
def separable(
    ctx: LayerContext,
    x: Value,
    filters: Count,
    kernel: Size,
    *,
    multiplier: Count = 1,
    sliding: Sliding,
    bias: bool = True,
    weights: Weights,
) -> Value:
    """`depthwise` with no bias, then a 1x1 convolution. Its weights are under `depthwise.` and `pointwise.`."""
    x = _convolve(_Learnt(ctx, weights, False, "depthwise."), x, x.channels * multiplier, kernel, sliding, x.channels)
    geometry = ctx.geometry
    x = _convolve(_Learnt(ctx, weights, bias, "pointwise."), x, filters, 1, Sliding(), groups=1)
    ctx.geometry = geometry
    return x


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
    bias: bool = True,
    weights: Weights,
) -> Value:
    """Transposed convolution. `pad` cuts cells from the output, and `output_pad` lengthens its end."""
    _check_groups(x, filters, groups)
    size = per_axis(x, kernel, "kernel")
    window = check_convolution(spread(ctx, x, size, sliding, per_axis(x, output_pad, "output_pad")))
    shape = (x.channels, filters // groups, *size)
    return _map_like(x, _Learnt(ctx, weights, bias)(x.tensor, shape, window, groups, transposed=True))


@LAYERS
def filter_(ctx: LayerContext, x: Value, kernel: FixedKernel, *, sliding: Sliding) -> Value:
    """A fixed kernel on each channel: `edge`, `sobel_x`, `sobel_y`, `gaussian`, `sharpen`, or rows of numbers."""
    need_map(x)
    if isinstance(kernel, str):
        cells = (_FILTERS_1D if len(x.spatial) == 1 else _FILTERS_2D).get(kernel, _FILTERS_2D[kernel])
    elif len(set(map(len, kernel))) > 1:
        raise StatementError("the kernel's rows differ in length", "fill the short ones with zeros", "kernel")
    else:
        cells = np.array(kernel)
    if len(x.spatial) == 1 and len(cells) > 1:
        message = f"the kernel has {len(cells)} rows, but the {format_shape(x.shape)} input is 1-D"
        raise StatementError(message, "give one row, such as [1, 0, -1]", "kernel", about_shape=True)
    size = cells.shape[-len(x.spatial) :]
    window = check_convolution(slide(ctx, x, size, sliding))
    shape = (x.channels, 1, *size)
    stored = ctx.kernel_variable("kernel", shape, Kind.CONSTANT, lambda _: np.resize(cells.astype(float), shape))
    return _map_like(x, ctx.build.conv(x.tensor, stored, window, groups=x.channels))


@LAYERS
def dense(ctx: LayerContext, x: Value, units: Count, *, bias: bool = True, weights: Weights) -> Value:
    """A fully connected layer. It needs a flat input."""
    if x.spatial:
        message = f"`dense` needs a flat input, but gets {format_shape(x.shape)}"
        raise StatementError(message, "put `flatten` or `global_avgpool` in front of it", about_shape=True)
    # Reordering the weights once is free, while reordering each sample is a kernel in both directions.
    source = (x.unflattened or x).tensor
    flat = ctx.build.reshape(source, graph_shape(x.shape))
    product = _Learnt(ctx, weights, bias)(flat, (units, x.channels), Window(), pixels=source.shape.pixels)
    return Value(product, (units,))

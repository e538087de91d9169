"""Pooling over windows, and over whole maps."""

from dataclasses import dataclass

from convgen.graph.geometry import Window
from convgen.graph.primitives import Over
from convgen.layers.arguments import Size, StatementError
from convgen.layers.context import LAYERS, LayerContext, Value
from convgen.layers.resampling import averaged, resampled
from convgen.layers.signature import Options
from convgen.layers.windows import Padding, Sliding, axes_of, need_map, per_axis, slide


@dataclass(frozen=True, kw_only=True)
class Pooling(Options):
    stride: Size | None = None
    pad: Padding = 0
    ceil: bool = False

    def window(self, ctx: LayerContext, x: Value, size: Size, dilation: Size = 1) -> Window:
        kernel = per_axis(x, size, "size")
        window = slide(ctx, x, kernel, Sliding(stride=self.stride or size, pad=self.pad, dilation=dilation), self.ceil)
        hint = "use less: a window that sees only padding has no value"
        for axis, moves in zip(axes_of(window, x), ctx.geometry, strict=True):
            if (widest := max(moves.padding or ())) >= moves.extent:
                raise StatementError(
                    f"a pool's padding ({widest}) must be below its size ({moves.extent})", hint, "pad"
                )
            if widest and axis.dilation > axis.size:
                raise StatementError(
                    f"a dilation of {axis.dilation} steps over all {axis.size} cells", hint, "dilation"
                )
        return window


@LAYERS
def maxpool(ctx: LayerContext, x: Value, size: Size, *, pooling: Pooling, dilation: Size = 1) -> Value:
    """The largest value in each window. The stride defaults to the size; `ceil` keeps a last, partial window."""
    window = pooling.window(ctx, x, size, dilation)
    return Value(ctx.build.max_pool(x.tensor, window), (x.channels, *(axis.windows for axis in axes_of(window, x))))


@LAYERS
def avgpool(ctx: LayerContext, x: Value, size: Size, *, pooling: Pooling, count_pad: bool = True) -> Value:
    """The mean of each window. With `count_pad`, padding counts as zeros."""
    axes = axes_of(pooling.window(ctx, x, size), x)
    ctx.reserve_table(sum(axis.windows * min(axis.kernel, axis.size) for axis in axes))
    afters = [moves.padding[1] for moves in ctx.geometry if moves.padding]
    return resampled(ctx, x, [averaged(axis, after, count_pad) for axis, after in zip(axes, afters, strict=True)])


@LAYERS
def global_avgpool(ctx: LayerContext, x: Value) -> Value:
    """Each channel's mean. The output is flat."""
    need_map(x)
    return Value(ctx.build.map(ctx.build.sum(x.tensor, Over.PIXELS) / x.tensor.shape.pixels), (x.channels,))


@LAYERS
def global_maxpool(ctx: LayerContext, x: Value) -> Value:
    """Each channel's largest value. The output is flat."""
    need_map(x)
    window = slide(ctx, x, x.spatial, Sliding(stride=x.spatial))
    ctx.geometry = ()
    return Value(ctx.build.max_pool(x.tensor, window), (x.channels,))

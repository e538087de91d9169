"""From a layer's kernel, stride and padding to the graph's windows."""

from dataclasses import dataclass
from math import prod
from typing import Annotated, TypeAlias

from convgen.graph.geometry import Axis, Window, output_size
from convgen.layers.arguments import ArgType, Size, StatementError, either, format_shape, integer, list_of, literal
from convgen.layers.context import AxisGeometry, LayerContext, Value, check_size
from convgen.layers.signature import Options

# Generated code grows with a convolution's kernel and stride, and its buffers with the padding.
LONGEST_KERNEL = 65_536
LONGEST_STRIDE = 16_384
FREE_PADDING = 1_000_000  # cells; past this, padding may make a map only `MOST_GROWTH` times as large
MOST_GROWTH = 9

Padding: TypeAlias = Annotated[
    str | int | tuple[int | tuple[int, int], ...],
    ArgType(
        "valid, same, full, causal, a whole number, a size, or [[top, bottom], [left, right]]",
        either(integer(0), list_of(either(integer(0), list_of(integer(0), length=2)))),
        words=("valid", "same", "full", "causal"),
    ),
]


@dataclass(frozen=True, kw_only=True)
class Sliding(Options):
    stride: Size = 1
    pad: Padding = "valid"
    dilation: Size = 1


def need_map(x: Value) -> None:
    if not x.spatial:
        hint = "move the layer in front of the one that flattens, or use `reshape`"
        raise StatementError(
            f"this layer needs a 1-D or 2-D input, but gets a flat one of {x.channels}", hint, "", True
        )


def per_axis(x: Value, size: int | tuple[int, ...], argument: str) -> tuple[int, ...]:
    need_map(x)
    if isinstance(size, int):
        return (size,) * len(x.spatial)
    hint = "one number serves every axis"
    if x.name == "input" and len(size) > len(x.spatial) == 1:
        hint += f"; an image's shape starts with its channels: `input {format_shape((1, *x.shape))}`"
    _check_axes(x, size, argument, hint)
    return size


def _check_axes(x: Value, value: tuple[object, ...], argument: str, hint: str) -> None:
    if len(value) != len(x.spatial):
        message = f"`{argument}` is {literal(value)}, but the {format_shape(x.shape)} input is {len(x.spatial)}-D"
        raise StatementError(message, hint, argument, about_shape=True)


@dataclass(frozen=True)
class _Request:
    """What a layer asks for along one axis of its input."""

    size: int
    kernel: int
    stride: int
    dilation: int
    pad: str | tuple[int, int]

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def padding(self) -> tuple[int, int]:
        if not isinstance(self.pad, str):
            return self.pad
        spare = self.extent - 1
        same = max(spare - (self.size - 1) % self.stride, 0)
        named = {"valid": (0, 0), "same": (same // 2, same - same // 2), "full": (spare, spare), "causal": (spare, 0)}
        return named[self.pad]

    def cropping(self) -> tuple[int, int]:
        """What a transposed window cuts from its result. `same` and `causal` leave `size * stride` cells."""
        surplus = self.extent - self.stride
        if self.pad in ("same", "causal"):
            before = max(surplus, 0) // 2 if self.pad == "same" else 0
            return before, surplus - before
        return self.padding()

    def axis(self, size: int, windows: int, before: int) -> Axis:
        """A stride or a dilation that is never taken must not size the generated code's loops and buffers."""
        stride = self.stride if windows > 1 else min(self.stride, before + size)
        return Axis(size, windows, self.kernel, stride, self.dilation if self.kernel > 1 else 1, before)


def _requests(x: Value, kernel: tuple[int, ...], sliding: Sliding) -> list[_Request]:
    strides, dilations = per_axis(x, sliding.stride, "stride"), per_axis(x, sliding.dilation, "dilation")
    given = sliding.pad if isinstance(sliding.pad, tuple) else (sliding.pad,) * len(x.spatial)
    uneven = "[[left, right]]" if len(x.spatial) == 1 else "[[top, bottom], [left, right]]"
    _check_axes(x, given, "pad", f"write uneven padding as {uneven}")
    pads = [(pad, pad) if isinstance(pad, int) else pad for pad in given]
    return [_Request(*values) for values in zip(x.spatial, kernel, strides, dilations, pads, strict=True)]


def axes_of(window: Window, x: Value) -> tuple[Axis, ...]:
    """Those that the user sees."""
    return window.axes_in(len(x.spatial))


def slide(ctx: LayerContext, x: Value, kernel: tuple[int, ...], sliding: Sliding, ceil: bool = False) -> Window:
    """With `ceil`, a last window may hang over the padding, so long as it starts in front of the input's end."""
    requests = _requests(x, kernel, sliding)
    padded = tuple(request.size + sum(request.padding()) for request in requests)
    check_size("the padded input", (x.channels, *padded))
    _check_padding(x.spatial, padded)
    axes, geometry = [], []
    for request in requests:
        before, after = request.padding()
        overhang = request.stride - 1 if ceil else 0
        windows = output_size(request.size, request.kernel, request.stride, request.dilation, before + after + overhang)
        if ceil and (windows - 1) * request.stride >= before + request.size:
            windows -= 1
        if windows < 1:
            raise _too_large(x, kernel, tuple(request.extent for request in requests), padded)
        unread = before + request.size - (windows - 1) * request.stride - request.extent
        axes.append(request.axis(request.size, windows, before))
        geometry.append(
            AxisGeometry(request.extent, request.stride, (before, after), min(max(unread, 0), request.size))
        )
    ctx.geometry = tuple(geometry)
    return Window(tuple(axes))


def _check_padding(sizes: tuple[int, ...], padded: tuple[int, ...]) -> None:
    if prod(padded) > max(FREE_PADDING, MOST_GROWTH * prod(sizes)):
        limit = f"the limit of {FREE_PADDING:,} cells, or {MOST_GROWTH} times the map's own"
        message = f"a map of {format_shape(sizes)} is {format_shape(padded)} with its padding, past {limit}"
        raise StatementError(message, "use less padding or dilation: nearly all of it would be zeros", "pad")


def check_convolution(window: Window) -> Window:
    for axis in window.axes:
        for argument, length, limit in (
            ("kernel", axis.kernel, LONGEST_KERNEL),
            ("stride", axis.stride, LONGEST_STRIDE),
        ):
            if length > limit:
                message = f"a {argument} of {length:,} is past the limit of {limit:,}"
                raise StatementError(message, "use two layers in a row, or `reshape` and `dense`", argument)
    return window


def _too_large(x: Value, kernel: tuple[int, ...], extent: tuple[int, ...], padded: tuple[int, ...]) -> StatementError:
    dilated = f", dilated to {format_shape(extent)}," if extent != kernel else ""
    padding = f", padded to {format_shape(padded)}" if padded != x.spatial else ""
    hint = "use a smaller kernel or `pad=same`, or shrink the input less on the way here"
    if x.name == "input" and x.shape[-1] <= 4 < x.channels:
        hint = f"shapes are channels first: `input {format_shape((x.shape[-1], *x.shape[:-1]))}`"
    message = (
        f"a kernel of size {format_shape(kernel)}{dilated} is larger than its {format_shape(x.shape)} input{padding}"
    )
    return StatementError(message, hint, about_shape=True)


def spread(ctx: LayerContext, x: Value, kernel: tuple[int, ...], sliding: Sliding, extras: tuple[int, ...]) -> Window:
    """The window whose transpose spreads `x` over a larger image, with `extras` more cells at its ends."""
    axes, geometry = [], []
    for request, extra in zip(_requests(x, kernel, sliding), extras, strict=True):
        if extra >= max(request.stride, request.dilation):
            message = f"`output_pad` is {extra}, but must be below the stride ({request.stride}) or the dilation"
            raise StatementError(
                message, "it only picks among the sizes that a strided `conv` maps to one", "output_pad"
            )
        if extra and request.pad in ("same", "causal"):
            message = f"`pad={request.pad}` already makes the output `stride` times the input"
            raise StatementError(message, "leave out `output_pad`, or give `pad` as a number", "output_pad")
        before, after = request.cropping()
        uncropped = (request.size - 1) * request.stride + request.extent + extra
        if uncropped <= before + after:
            message = f"`pad` cuts {before + after} cells from an output of only {uncropped}"
            raise StatementError(message, "a `deconv`'s padding shrinks its output: use less", "pad", about_shape=True)
        axes.append(request.axis(uncropped - before - after, request.size, before))
        geometry.append(AxisGeometry(-(-request.extent // request.stride), 1 / request.stride, (before, after)))
    padded = tuple(axis.size + sum(slide.padding or ()) for axis, slide in zip(axes, geometry, strict=True))
    check_size("each channel of the output, before `pad` cuts it,", padded)
    _check_padding(tuple(axis.size for axis in axes), padded)
    ctx.geometry = tuple(geometry)
    return Window(tuple(axes))

"""Layers that rearrange, enlarge or cut their input."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Literal

from convgen.layers.arguments import Mistake, Size, UserShape, dimensions
from convgen.layers.blends import linear, nearest, picked, resampled
from convgen.layers.site import LAYERS, Label, Site, Slide, Value, laid_out
from convgen.layers.windows import need_map, per_axis


def _moved(x: Value, move: Callable[[Value], Value]) -> Value:
    """Moves the logits along, so that a loss still finds them. Those of a softmax must keep their channels."""
    result = move(x)
    if x.squashed and (x.squashed[0] == "sigmoid" or result.channels == x.channels):
        return replace(result, squashed=(x.squashed[0], move(x.squashed[1])))
    return result


def _reshaped(site: Site, x: Value, shape: tuple[int, ...]) -> Value:
    x = x.unflattened or x
    old, new = x.tensor.shape, laid_out(shape)
    if old.channels == new.channels:
        return Value(site.build.reshape(x.tensor, new), shape)
    flat = site.build.permute(x.tensor, (old.pixels, old.channels), (1, 0), laid_out((old.size,)))
    if len(shape) == 1:
        return Value(flat, shape, unflattened=x)
    return Value(site.build.permute(flat, (new.channels, new.pixels), (1, 0), new), shape)


@LAYERS
def flatten(site: Site, x: Value) -> Value:
    """In channel, row, column order."""
    return reshape(site, x, (prod(x.shape),))


@LAYERS
def reshape(site: Site, x: Value, shape: UserShape) -> Value:
    """To `CxHxW`, `CxL` or `F`, in channel, row, column order."""
    if prod(shape) != prod(x.shape):
        message = f"cannot reshape {dimensions(x.shape)} to {dimensions(shape)}"
        raise Mistake(message, f"the sizes must multiply to {prod(x.shape)}, not {prod(shape)}", "shape", True)
    return _moved(x, lambda value: _reshaped(site, value, shape))


def _size_or_like(x: Value, size: Size | None, like: Value | None, argument: str) -> tuple[int, ...]:
    need_map(x)
    if size is not None and like is None:
        return per_axis(x, size, argument)
    if like is None or size is not None:
        raise Mistake(f"give either a {argument} or `like=`", "`like=label` takes the size of that layer's output")
    if len(like.spatial) != len(x.spatial):
        message = f"the {dimensions(x.shape)} input cannot take the size of {dimensions(like.shape)}"
        raise Mistake(message, f"name a {len(x.spatial)}-D output", "like", about_shape=True)
    return like.spatial


@LAYERS
def upsample(
    site: Site,
    x: Value,
    factor: Size | None = None,
    *,
    like: Label | None = None,
    size: Size | None = None,
    mode: Literal["nearest", "bilinear"] = "nearest",
    align_corners: bool = False,
) -> Value:
    """By a whole factor, or to a `size` or that of a labelled output. `mode` is `nearest` or `bilinear`."""
    if size is not None and factor is not None:
        raise Mistake("give either a factor or `size=`", "`size=` is that of the result", "size")
    if align_corners and mode == "nearest":
        raise Mistake("`align_corners` is for bilinear upsampling", "add `mode=bilinear`", "align_corners")
    sizes = _size_or_like(x, factor or size, like, "factor" if size is None else "size")
    axes = [(old, old * new if factor else new) for old, new in zip(x.spatial, sizes, strict=True)]
    table, taps = (nearest, 1) if mode == "nearest" else (partial(linear, align_corners=align_corners), 2)
    site.slides = tuple(Slide(taps, old / new) for old, new in axes)
    site.reserve_table(sum(max(old, taps * new) for old, new in axes))
    return resampled(site, x, [table(old, new) for old, new in axes])


@LAYERS
def pixel_shuffle(site: Site, x: Value, factor: Size) -> Value:
    """Trades channels for a map that is `factor` times as large along each axis."""
    factors = per_axis(x, factor, "factor")
    channels, spare = divmod(x.channels, prod(factors))
    if spare:
        message = f"the channels of the {dimensions(x.shape)} input are no multiple of {prod(factors)}"
        raise Mistake(message, "give the layer in front such a number of filters", "factor", about_shape=True)
    shape = (channels, *(size * times for size, times in zip(x.spatial, factors, strict=True)))
    axes = (x.tensor.shape.height, x.tensor.shape.width, channels, *(1, *factors)[-2:])
    site.slides = tuple(Slide(1, 1 / times) for times in factors)
    return _moved(x, lambda old: Value(site.build.permute(old.tensor, axes, (0, 3, 1, 4, 2), laid_out(shape)), shape))


@LAYERS
def crop(
    site: Site,
    x: Value,
    size: Size | None = None,
    *,
    like: Label | None = None,
    at: Literal["center", "start", "end"] = "center",
) -> Value:
    """Keeps a size, or that of a labelled output, `at` the `center`, `start` or `end`."""
    sizes = _size_or_like(x, size, like, "size")
    if sizes == x.spatial:
        return x
    site.slides = (Slide(1, 1),) * len(sizes)
    site.reserve_table(sum(x.spatial))
    blends = []
    for old, new in zip(x.spatial, sizes, strict=True):
        if new > old:
            message = f"cannot crop the {dimensions(x.shape)} input to the larger {dimensions(sizes)}"
            raise Mistake(message, "crop the other branch, or use `upsample like=`", "like" if like else "size", True)
        start = {"start": 0, "center": (old - new) // 2, "end": old - new}[at]
        blends.append(picked(old, range(start, start + new)))
    return _moved(x, lambda value: resampled(site, value, blends))

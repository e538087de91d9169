"""Applies layers to views, whatever the order of their axes."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from convgen.graph.network import Array
from convgen.importers.onnx.layer_nodes import Shape, Step, Unsupported, check_size, layer
from convgen.importers.onnx.views import View


def each_element(x: View, kind: str, **arguments: Any) -> View:
    x = x.whole()
    return x.on(layer(kind, x.step, **arguments))


def by_channel(x: View, *constants: Array) -> tuple[View, list[Array]]:
    """A reading of `x` in which each constant has one value for a channel, and those values."""
    for view in x.readings():
        step, tables = view.step, []
        index = view.index
        if view.is_in_order and view.shape[1:] == step.shape:  # only the axes along which a constant varies matter
            varying = np.broadcast_shapes((1, step.channels, *[1] * len(step.shape[1:])), *(c.shape for c in constants))
            index = index[tuple(map(slice, varying))]
        channels = index // step.pixels % step.channels if any(each.size > 1 for each in constants) else ...
        for constant in constants:
            tables.append(table := np.empty(step.channels))
            table[channels] = constant if constant.size > 1 else constant.item()
            if constant.size > 1 and (table[channels] != constant).any():
                break
        else:
            return view, tables
    raise Unsupported("its constant differs from sample to sample, or is not a number")


def affine(x: View, gain: Array, offset: Array) -> View:
    if (gain == 1).all() and not offset.any():
        return x
    x, (gain, offset) = by_channel(x, gain, offset)
    return x.on(Step("affine", (x.step,), x.step.shape, weights={"gain": gain, "offset": offset}))


def prelu(x: View, slope: Array) -> View:
    x, (slopes,) = by_channel(x, slope)
    weights = {"weight": slopes if slope.size > 1 else slopes[:1]}
    return x.on(layer("prelu", x.step, weights=weights, per_channel=slope.size > 1))


def _members(x: View, axes: Shape) -> int:
    return prod(x.shape[axis] for axis in axes)


def _shared(keys: Array, axes: Shape) -> Array | None:
    """Their value, if they do not change along `axes`."""
    least: Array = keys.min(axes, keepdims=True)
    return least if (keys == least).all() else None


def _pixel_of(x: View, axes: Shape) -> Array | None:
    """Its number in the batch, if `axes` run over the channels of one pixel."""
    step = x.step
    if _members(x, axes) != step.channels:
        return None
    return _shared(x.index // step.size * step.pixels + x.index % step.pixels, axes)


def _group_of(x: View, axes: Shape) -> Array | None:
    """Its number in the batch, if `axes` run over all the pixels of neighbouring channels."""
    members = _members(x, axes)
    return None if members % x.step.pixels or x.step.size % members else _shared(x.index // members, axes)


def softmax(x: View, axes: Shape) -> View:
    for view in x.readings():
        if _pixel_of(view, axes) is not None:
            return view.on(layer("softmax", view.step))
    raise Unsupported("`softmax` works over channels, and this is over another axis")


def standardised(x: View, axes: Shape, eps: float, gain: Array, offset: Array) -> View:
    for view in x.readings():
        step = view.step
        weights = {"weight": np.ones(step.channels), "bias": np.zeros(step.channels)}
        if _pixel_of(view, axes) is not None:
            return affine(view.on(layer("layernorm", step, weights=weights, eps=eps)), gain, offset)
        if _group_of(view, axes) is not None:
            groups = step.size // _members(view, axes)
            return affine(view.on(layer("groupnorm", step, weights=weights, groups=groups, eps=eps)), gain, offset)
    raise Unsupported("it normalises neither over each pixel's channels, nor over groups of whole channels")


def pooled(x: View, axes: Shape, kind: str) -> View:
    """The mean (`avgpool`) or maximum (`maxpool`) over `axes`, which stay, with a size of 1."""
    if _members(x, axes) == 1:  # a map of one pixel is still pooled, as another input shape makes it larger
        is_global = x.is_whole and x.step.pixels == 1 and len(axes) == len(x.step.shape) - 1 > 0
        return x.on(layer(f"global_{kind}", x.step)) if is_global else x
    for view in x.readings():
        step = view.step
        if _members(view, axes) == step.pixels and (index := _group_of(view, axes)) is not None:
            return View(layer(f"global_{kind}", step), x.batch, index)
        if kind == "avgpool" and (index := _pixel_of(view, axes)) is not None:
            return View(mixing(step, np.full((1, step.channels), 1 / step.channels), frozen=True), x.batch, index)
    channel_axis = x.channel_axis()
    spatial = [axis for axis in range(1, len(x.shape)) if axis != channel_axis % len(x.shape)]
    if not set(axes) <= set(spatial):
        raise Unsupported("no layer reduces over these axes: pools reduce over a map's rows and columns")
    size = tuple(x.shape[axis] if axis in axes else 1 for axis in spatial)
    step = layer(kind, x.with_axis(channel_axis, 1).arranged(), size=size)
    return View.of(step, x.batch).with_axis(1, channel_axis)


def mixing(step: Step, matrix: Array, bias: Array | None = None, **arguments: Any) -> Step:
    """Multiplies the channels by a matrix: `dense`, or on a map a 1x1 `conv`."""
    weights = {"weight": matrix.reshape(*matrix.shape, *[1] * (len(step.shape) - 1))}
    weights |= {} if bias is None else {"bias": bias}
    arguments |= {"filters": len(matrix), "kernel": 1} if step.shape[1:] else {"units": len(matrix)}
    return layer("conv" if step.shape[1:] else "dense", step, weights=weights, bias=bias is not None, **arguments)


def product(x: View, matrix: Array, bias: Array | None) -> View:
    """Along the last axis. `matrix` has a row for each result, and its columns are put in the layer's order."""
    units, length = matrix.shape
    if x.shape[-1:] != (length,):
        raise Unsupported(f"its weights take {length} values, and its input does not end in such an axis")
    for view in x.readings():
        view = view.flat() if length == view.step.size else view
        step, rows = view.step, view.index.reshape(-1, length)
        channels = rows % step.size // step.pixels
        if (places := _pixel_of(view, (-1,))) is None or (channels != channels[0]).any():
            continue
        order = np.argsort(channels[0])
        result = mixing(step, matrix if (np.diff(order) == 1).all() else matrix[:, order], bias)
        samples, pixels = np.divmod(places, step.pixels)
        return View(result, x.batch, samples * result.size + pixels + np.arange(units) * step.pixels, x.mover)
    raise Unsupported("it multiplies neither a whole sample nor each pixel's channels by its weights")


def merged(kind: str, first: View, second: View) -> View:
    """`add` or `mul`, with ONNX's broadcasting."""
    shape = np.broadcast_shapes(first.shape, second.shape)
    wide, other = (
        view if view.shape == shape else view.moved(lambda index: np.broadcast_to(index, shape))
        for view in sorted((first, second), key=lambda view: (view.index.size, view.is_whole), reverse=True)
    )
    wide = wide.whole()
    step = wide.step
    if other.step.shape == step.shape and (
        (wide.is_in_order and other.is_in_order) or (other.index == wide.index).all()
    ):
        return wide.on(layer(kind, step, other.step))
    if other.step.size == step.channels and np.array_equal(other.index, wide.index // step.pixels):
        return wide.on(layer(kind, step, View.of(other.step, other.batch).flat().step))
    axis = wide.channel_axis()
    wide, other = wide.placed(axis), other.placed(axis)
    return wide.on(layer(kind, wide.step, other.step))


def joined(parts: Sequence[View], axis: int) -> View:
    first = parts[0]
    if len(parts) == 1:
        return first
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    check_size(tuple(shape))
    if all(part.step is first.step for part in parts) and not first.is_whole:  # as when cells are repeated
        return View(first.step, first.batch, np.concatenate([part.index for part in parts], axis))
    parts = [part.flat() if len(part.shape) == 2 else part.whole() for part in parts]
    if any(part.step.shape[1:] != parts[0].step.shape[1:] for part in parts):
        parts = [part.placed(axis) for part in parts]
    step = layer("concat", *(part.step for part in parts))
    if axis == 1 and all(part.is_in_order and part.shape[0] == part.batch for part in parts):
        return View.of(step, first.batch).reshaped((first.batch, -1, *first.shape[2:]))
    starts = accumulate((part.step.size for part in parts), initial=0)
    indices = [
        part.index + part.index // part.step.size * (step.size - part.step.size) + start
        for part, start in zip(parts, starts, strict=False)
    ]
    return View(step, first.batch, np.concatenate(indices, axis))

"""Applies layers to views, whatever the order of their axes."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from convgen.graph.network import Array
from convgen.importers.layer_specs import LayerSpec, Shape, Unsupported, check_size, make_layer
from convgen.importers.views import View
from convgen.layers.formulas import Formula

_MAX_SLICES = 8
_TINY = 1e-36  # a norm's square is kept above this, so that its gradient at zero is zero, as in PyTorch


def elementwise(x: View, kind: str, **arguments: Any) -> View:
    x = x.as_permutation()
    return x.on(make_layer(kind, x.layer, **arguments))


def by_channel(x: View, *constants: Array) -> tuple[View, list[Array]]:
    """A layout of `x` in which each constant is per channel, and each constant's value for each channel."""
    for view in x.layouts():
        layer, index, tables = view.layer, view.index, []
        if view.is_contiguous and view.shape[1:] == layer.shape:  # only the axes along which a constant varies matter
            per_channel = (1, layer.channels, *[1] * len(layer.shape[1:]))
            index = index[tuple(map(slice, np.broadcast_shapes(per_channel, *(each.shape for each in constants))))]
        channels = index // layer.pixels % layer.channels if any(each.size > 1 for each in constants) else ...
        for constant in constants:
            tables.append(table := np.empty(layer.channels))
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
    return x.on(LayerSpec("affine", (x.layer,), x.layer.shape, weights={"gain": gain, "offset": offset}))


def prelu(x: View, slope: Array) -> View:
    x, (slopes,) = by_channel(x, slope)
    weights = {"weight": slopes if slope.size > 1 else slopes[:1]}
    return x.on(make_layer("prelu", x.layer, weights=weights, per_channel=slope.size > 1))


def _extent(x: View, axes: Shape) -> int:
    return prod(x.shape[axis] for axis in axes)


def _constant_along(keys: Array, axes: Shape) -> Array | None:
    """`keys` reduced over `axes`, or None if they vary along those."""
    least: Array = keys.min(axes, keepdims=True)
    return least if (keys == least).all() else None


def _pixel_index(x: View, axes: Shape) -> Array | None:
    """The pixel's index in the batch, or None unless `axes` span exactly the channels of one pixel."""
    layer = x.layer
    if _extent(x, axes) != layer.channels:
        return None
    return _constant_along(x.index // layer.size * layer.pixels + x.index % layer.pixels, axes)


def _group_index(x: View, axes: Shape) -> Array | None:
    """The group's index in the batch, or None unless `axes` span all the pixels of consecutive channels."""
    extent = _extent(x, axes)
    return None if extent % x.layer.pixels or x.layer.size % extent else _constant_along(x.index // extent, axes)


def over_channels(x: View, kind: str, axes: Shape, **arguments: Any) -> View:
    """Applies a layer that mixes the channels of each pixel."""
    for view in x.layouts():
        if _pixel_index(view, axes) is not None:
            return view.on(make_layer(kind, view.layer, **arguments))
    if len(axes) == 1 and axes[0] > 0:
        view = x.materialized(axes[0])
        return view.on(make_layer(kind, view.layer, **arguments))
    raise Unsupported(f"`{kind}` works over channels, and this is over another axis")


def normalized(x: View, axes: Shape, eps: float, gain: Array, offset: Array) -> View:
    for view in x.layouts():
        layer = view.layer
        weights = {"weight": np.ones(layer.channels), "bias": np.zeros(layer.channels)}
        if _pixel_index(view, axes) is not None:
            return affine(view.on(make_layer("layernorm", layer, weights=weights, eps=eps)), gain, offset)
        if _group_index(view, axes) is not None:
            if _extent(view, axes) == layer.pixels and (gain == 1).all() and not offset.any():
                return view.on(make_layer("instancenorm", layer, eps=eps))
            norm = make_layer("groupnorm", layer, weights=weights, groups=layer.size // _extent(view, axes), eps=eps)
            return affine(view.on(norm), gain, offset)
    raise Unsupported("it normalises neither over each pixel's channels, nor over groups of whole channels")


def reduced(x: View, axes: Shape, how: str) -> View:
    """The `mean`, `max`, `sum` or Euclidean `norm` over `axes`, with keepdims."""
    if how == "norm":
        squares = reduced(elementwise(x, "map", formula=Formula("**", (0, 2.0))), axes, "sum")
        root = Formula("sqrt", (Formula("max", (0, _TINY)),))
        return elementwise(squares, "map", formula=Formula("where", (Formula("==", (0, 0.0)), 0.0, root)))
    extent = _extent(x, axes)
    if how != "max" and (parts := _stacked(x, axes)):
        total = merged("add", *parts)
        total = total if how == "sum" else elementwise(total, "scale", factor=1 / extent)
        return total.moved(partial(np.expand_dims, axis=axes))
    for view in x.layouts() if extent > 1 else ():
        if extent == view.layer.pixels and _group_index(view, axes) is not None:
            break
        if (index := _pixel_index(view, axes)) is not None:
            return View(make_layer("reduce", view.layer, how=how), x.batch, index)
    result = _pooled(x, axes, "maxpool" if how == "max" else "avgpool")
    if how != "sum" or result is x:
        return result
    result.layer.is_summed = True
    return elementwise(result, "scale", factor=extent)


def _stacked(x: View, axes: Shape) -> list[View]:
    """The few maps that lie along an axis of their own, as in ResNeSt or `torch.stack`. Empty for any other axes."""
    if axes not in ((0,), (1,)) or not 1 < (count := _extent(x, axes)) <= _MAX_SLICES or not x.is_permutation:
        return []
    whole, size = View.of(x.layer, x.batch), x.layer.channels // count
    parts = [whole.moved(itemgetter(np.s_[:, at * size : (at + 1) * size])) for at in range(count)]
    fits = all(np.array_equal(part.index, x.index.take(at, axes[0])) for at, part in enumerate(parts))
    return parts if fits else []


def _pooled(x: View, axes: Shape, kind: str) -> View:
    if _extent(x, axes) == 1:  # a map of one pixel is still pooled, as another input shape makes it larger
        is_global = x.is_permutation and x.layer.pixels == 1 and len(axes) == len(x.layer.shape) - 1 > 0
        return x.on(make_layer(f"global_{kind}", x.layer)) if is_global else x
    for view in x.layouts():
        if _extent(view, axes) == view.layer.pixels and (index := _group_index(view, axes)) is not None:
            return View(make_layer(f"global_{kind}", view.layer), x.batch, index)
    channel_axis = x.channel_axis()
    spatial = [axis for axis in range(1, len(x.shape)) if axis != channel_axis % len(x.shape)]
    if not set(axes) <= set(spatial):
        raise Unsupported("no layer reduces over these axes: pools reduce over spatial axes")
    size = tuple(x.shape[axis] if axis in axes else 1 for axis in spatial)
    layer = make_layer(kind, x.with_axis(channel_axis, 1).to_layer(), size=size)
    return View.of(layer, x.batch).with_axis(1, channel_axis)


def channel_matmul(layer: LayerSpec, matrix: Array, bias: Array | None = None, **arguments: Any) -> LayerSpec:
    """Multiplies the channels by a matrix: `dense`, or on a map a 1x1 `conv`."""
    weights = {"weight": matrix.reshape(*matrix.shape, *[1] * (len(layer.shape) - 1))}
    weights |= {} if bias is None else {"bias": bias}
    kind = "conv" if layer.shape[1:] else "dense"
    arguments |= {"filters": len(matrix), "kernel": 1} if kind == "conv" else {"units": len(matrix)}
    return make_layer(kind, layer, weights=weights, bias=bias is not None, **arguments)


def matmul(x: View, matrix: Array, bias: Array | None) -> View:
    """`x @ matrix.T + bias`. The matrix's columns are permuted into the layer's channel order."""
    units, length = matrix.shape
    if x.shape[-1:] != (length,):
        raise Unsupported(f"its weights take {length} values, and its input does not end in such an axis")
    for view in x.layouts():
        view = view.flat() if length == view.layer.size else view
        layer, rows = view.layer, view.index.reshape(-1, length)
        channels = rows % layer.size // layer.pixels
        if (places := _pixel_index(view, (-1,))) is None or (channels != channels[0]).any():
            continue
        order = np.argsort(channels[0])
        result = channel_matmul(layer, matrix if (np.diff(order) == 1).all() else matrix[:, order], bias)
        samples, pixels = np.divmod(places, layer.pixels)
        return View(result, x.batch, samples * result.size + pixels + np.arange(units) * layer.pixels, x.moved_by)
    raise Unsupported("it multiplies neither a whole sample nor each pixel's channels by its weights")


def merged(kind: str, *views: View, **arguments: Any) -> View:
    """`add`, `mul` or `map`, with NumPy's broadcasting."""
    shape = np.broadcast_shapes(*(view.shape for view in views))
    if all(_is_in_order(view) and view.shape[0] == view.batch and len(view.shape) == len(shape) for view in views):
        own = [(*view.layer.shape, *[1] * (len(shape) - len(view.layer.shape) - 1)) for view in views]
        if own == [view.shape[1:] for view in views] and len({each[1:] for each in own if prod(each[1:]) > 1}) < 2:
            layers = [view.flat().layer if view.layer.pixels == 1 < prod(shape[2:]) else view.layer for view in views]
            return View.of(make_layer(kind, *layers, **arguments), views[0].batch).reshaped(shape)
    widest = max(range(len(views)), key=lambda at: (views[at].index.size, views[at].is_permutation))
    whole = [view if view.shape == shape else view.moved(partial(np.broadcast_to, shape=shape)) for view in views]
    wide = whole[widest] = whole[widest].as_permutation()
    if not all(aligned := [_aligned(view, wide) for view in whole]):
        axis = wide.channel_axis()
        wide, aligned = wide.materialized(axis), [view.materialized(axis).layer for view in whole]
    return wide.on(make_layer(kind, *filter(None, aligned), **arguments))


def _is_in_order(view: View) -> bool:
    return view.is_contiguous or (view.is_permutation and bool((np.diff(view.index.ravel()) == 1).all()))


def _aligned(view: View, wide: View) -> LayerSpec | None:
    """The layer that broadcasts against that of `wide` as the views do, if it needs no rearranging."""
    layer, own = wide.layer, view.layer
    if own.shape == layer.shape:
        return own if (wide.is_contiguous and view.is_contiguous) or (view.index == wide.index).all() else None
    if own.size == layer.channels and np.array_equal(view.index, wide.index // layer.pixels):
        return View.of(own, view.batch).flat().layer
    if own.size == 1 and np.array_equal(view.index, wide.index // layer.size):
        return View.of(own, view.batch).flat().layer
    pixels = wide.index // layer.size * layer.pixels + wide.index % layer.pixels
    return own if own.shape == (1, *layer.shape[1:]) and np.array_equal(view.index, pixels) else None


def _concatenated(*parts: LayerSpec) -> LayerSpec:
    """DenseNet concatenates all earlier outputs each time. Appending one to the previous concat is the same."""
    known = parts[0].layout_cache
    earlier = known.get(parts[:-1])
    known[parts] = make_layer("concat", *((earlier, parts[-1]) if earlier else parts))
    return known[parts]


def concat(parts: Sequence[View], axis: int) -> View:
    first = parts[0]
    if len(parts) == 1:
        return first
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    check_size(tuple(shape))
    if all(part.layer is first.layer for part in parts) and not first.is_permutation:  # as when pixels are repeated
        return View(first.layer, first.batch, np.concatenate([part.index for part in parts], axis))
    parts = [part.flat() if len(part.shape) == 2 else part.as_permutation() for part in parts]
    if any(part.layer.shape[1:] != parts[0].layer.shape[1:] for part in parts):
        parts = [part.materialized(axis) for part in parts]
    layer = _concatenated(*(part.layer for part in parts))
    if axis == 1 and all(part.is_contiguous and part.shape[0] == part.batch for part in parts):
        return View.of(layer, first.batch).reshaped((first.batch, -1, *first.shape[2:]))
    starts = accumulate((part.layer.size for part in parts), initial=0)
    indices = [
        part.index + part.index // part.layer.size * (layer.size - part.layer.size) + start
        for part, start in zip(parts, starts, strict=False)
    ]
    return View(layer, first.batch, np.concatenate(indices, axis))

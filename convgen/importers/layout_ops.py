"""Finds the layers that rearrange a tensor in a given way.

`index` has the wanted shape. Each element is a flat channels-first index into the source, or `ZERO` or `LOWEST` for
padding with zero or minus infinity.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from convgen.graph.geometry import linear, nearest, padded
from convgen.graph.network import Array
from convgen.importers.layer_specs import Shape
from convgen.layers.arguments import MAX_SPATIAL_AXES

ZERO, LOWEST = -1, -2
BILINEAR: list[dict[str, Any]] = [{"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]


class LayoutOp(NamedTuple):
    """A layer, a `gather`, or a `pad` with `margins` for each axis, and a `fill` or else a `mode`."""

    kind: str
    arguments: dict[str, Any]


def reshaping(old: Shape, new: Shape) -> list[LayoutOp]:
    return [] if old == new else [LayoutOp("reshape", {"shape": new}) if new[1:] else LayoutOp("flatten", {})]


def gather_ops(count: int, channels: Array) -> list[LayoutOp] | None:
    """A `shuffle` and a `slice`, as far as needed, that pick `channels` out of `count`. None if they cannot."""
    for groups in (each for each in range(1, count) if count % each == 0):
        order = np.arange(count).reshape(groups, -1).T.ravel()
        start = int(np.argmax(order == channels[0]))
        if np.array_equal(order[start : start + len(channels)], channels):
            ops = [LayoutOp("shuffle", {"groups": groups})] * (groups > 1)
            return ops + [LayoutOp("slice", {"start": start, "stop": start + len(channels)})] * (len(channels) < count)
    return None


def layout_ops_for(shape: Shape, index: Array) -> list[LayoutOp] | None:
    """None if no layers can do it."""
    if not 1 <= index.ndim <= 1 + MAX_SPATIAL_AXES or not (index >= 0).any():
        return None
    if index.size == prod(shape) and np.array_equal(index.ravel(), np.arange(index.size)):
        return reshaping(shape, index.shape)
    if len(shape) == 1 and index.min() >= ZERO and index.size in (len(index), shape[0]):
        return [LayoutOp("gather", {"channels": index.ravel()}), *reshaping((index.size,), index.shape)]
    if index.shape == (prod(shape),) and np.array_equal(index, np.arange(index.size).reshape(shape[0], -1).T.ravel()):
        # A channels-last flatten: the shuffle lays each pixel's channels side by side.
        return [LayoutOp("pixel_shuffle", {"factor": (*[1] * (len(shape) - 2), shape[0])}), LayoutOp("flatten", {})]
    for source in _with_unit_axes(shape):
        for target in (each for each in _with_unit_axes(index.shape) if len(each) == len(source)):
            for attempt in (_separable_ops, _shuffle_ops, _unshuffle_ops):
                if (ops := attempt(source, index.reshape(target))) is not None:
                    return [*reshaping(shape, source), *ops, *reshaping(target, index.shape)]
    return None


def _with_unit_axes(shape: Shape) -> Iterator[Shape]:
    if shape[1:]:
        yield shape
    if len(shape) <= MAX_SPATIAL_AXES:
        yield from _with_unit_axes((shape[0], 1, *shape[1:]))
    if len(shape) == 2:
        yield (*shape, 1)


def _separable_ops(shape: Shape, index: Array) -> list[LayoutOp] | None:
    """For an index that treats each axis separately: a channel gather, crop, stride, nearest upsampling or padding."""
    every_axis = set(range(index.ndim))
    kept = [np.flatnonzero((index >= 0).any(tuple(every_axis - {axis}))) for axis in range(index.ndim)]
    core, fills = index[np.ix_(*kept)], np.unique(index[index < 0]).tolist()
    if core.min() < 0 or len(fills) > 1 or any(places[-1] - places[0] >= len(places) for places in kept[1:]):
        return None
    lines = (np.moveaxis(core, axis, -1)[(0,) * (core.ndim - 1)] for axis in range(core.ndim))
    indices = [np.unravel_index(line, shape)[axis] for axis, line in enumerate(lines)]
    if not np.array_equal(core, np.ravel_multi_index(np.ix_(*indices), shape)):
        return None
    ops = _slicing(shape[1:], indices[1:])
    if ops is None and (ops := _resampling(shape[1:], indices[1:])) is None:
        return None
    channels = np.full(len(index), fills[0] if fills else ZERO)
    channels[kept[0]] = indices[0]
    if LOWEST in channels:
        return None
    if not np.array_equal(channels, np.arange(shape[0])):
        ops.insert(0, LayoutOp("gather", {"channels": channels}))
    margins = [(int(at[0]), int(size - 1 - at[-1])) for size, at in zip(index.shape[1:], kept[1:], strict=True)]
    return [*ops, LayoutOp("pad", {"margins": margins, "fill": fills[0]})] if np.any(margins) else ops


def _nearest_factor(size: int, picks: Array) -> float | None:
    """The shortest decimal with which nearest upsampling picks these pixels. Result `i` picks `floor(i / factor)`."""
    places = np.arange(len(picks))
    low = max((places / (picks + 1)).max(), len(picks) / size)
    high = min((places[picks > 0] / picks[picks > 0]).min(initial=inf), (len(picks) + 1) / size)
    for factor in (round(float(low + high) / 2, digits) for digits in range(7)) if low <= high else ():
        if int(size * factor) == len(picks) and tuple(picks) == nearest(size, len(picks), factor).starts:
            return factor if size != len(picks) or tuple(picks) == tuple(places) else None
    return None


def _resampling(sizes: Shape, indices: Sequence[Array]) -> list[LayoutOp] | None:
    """Nearest upsampling, or padding with the map's own pixels."""
    axes = list(zip(sizes, indices, strict=True))
    if all(tuple(picks) == nearest(size, len(picks)).starts for size, picks in axes):
        return [upsampling(sizes, tuple(map(len, indices)))]
    if None not in (factors := tuple(_nearest_factor(size, picks) for size, picks in axes)):
        return [LayoutOp("upsample", {"factor": factors})]
    margins = []
    for size, picks in axes:
        starts = np.flatnonzero(picks[: max(len(picks) - size + 1, 0)] == 0).tolist()
        starts.sort(key=lambda at: abs(2 * at + size - len(picks)))  # circular padding may hold the whole map again
        before = next((at for at in starts if np.array_equal(picks[at : at + size], np.arange(size))), None)
        if before is None:
            return None
        margins.append((before, len(picks) - size - before))
    for mode, excess in (("replicate", inf), ("reflect", -1), ("circular", 0)):
        if all(
            max(before, after) <= size + excess and tuple(picks) == padded(size, before, after, mode).starts
            for (size, picks), (before, after) in zip(axes, margins, strict=True)
        ):
            return [LayoutOp("pad", {"margins": margins, "fill": None, "mode": mode})]
    return None


def upsampling(olds: Shape, news: Shape, **options: Any) -> LayoutOp:
    factors, remainders = np.divmod(news, olds)
    extent = {"size": news} if remainders.any() else {"factor": tuple(factors.tolist())}
    return LayoutOp("upsample", extent | options)


def upsampled(
    x: Array, sizes: Shape, factors: Sequence[float | None], mode: str = "nearest", align_corners: bool = False
) -> Array:
    """The `upsample` layer in NumPy, on the last axes."""
    for axis, (size, factor) in enumerate(zip(sizes, factors, strict=True), -len(sizes)):
        old = x.shape[axis]
        own = None if size == old else factor
        matrix = nearest(old, size, own) if mode == "nearest" else linear(old, size, own, align_corners)
        starts, fractions = np.array(matrix.starts), np.array([sum(weights[1:]) for weights in matrix.weights])
        first, second = (x.take(starts + offset, axis, mode="clip") for offset in (0, 1))
        x = first + (second - first) * fractions.reshape(-1, *[1] * (-1 - axis))
    return x


def _slicing(sizes: Shape, indices: Sequence[Array]) -> list[LayoutOp] | None:
    """Crops and a strided 1x1 pool for evenly spaced indices along each axis, or else None."""
    strides = tuple(int(picks[1] - picks[0]) if len(picks) > 1 else 1 for picks in indices)
    if min(strides) < 1 or any(len(np.unique(np.diff(picks))) > 1 for picks in indices):
        return None
    full, starts = np.array(sizes), np.array([picks[0] for picks in indices])
    ends = np.array([picks[-1] + 1 for picks in indices])
    ends = np.where(ends + strides > full, full, ends)  # the stride already skips that tail
    size, rest = tuple((ends - starts).tolist()), tuple((full - starts).tolist())
    if size == sizes:
        ops = []
    elif np.array_equal(starts, (full - size) // 2):
        ops = [LayoutOp("crop", {"size": size})]
    else:
        ops = [LayoutOp("crop", {"size": rest, "at": "end"})] if rest != sizes else []
        ops += [LayoutOp("crop", {"size": size, "at": "start"})] if size != rest else []
    return [*ops, LayoutOp("maxpool", {"size": 1, "stride": strides})] if max(strides) > 1 else ops


def _shuffle_ops(shape: Shape, index: Array) -> list[LayoutOp] | None:
    factors, remainders = np.divmod(index.shape[1:], shape[1:])
    if remainders.any() or factors.max() == 1 or index.min() < 0:
        return None
    split = index.reshape(len(index), *np.column_stack([shape[1:], factors]).ravel())
    stacked = split.transpose(0, *range(2, split.ndim, 2), *range(1, split.ndim, 2)).reshape(-1, *shape[1:])
    ops = _separable_ops(shape, stacked)
    return None if ops is None else [*ops, LayoutOp("pixel_shuffle", {"factor": tuple(factors.tolist())})]


def _unshuffle_ops(shape: Shape, index: Array) -> list[LayoutOp] | None:
    factors, remainders = np.divmod(shape[1:], index.shape[1:])
    if remainders.any() or factors.max() == 1 or index.size != prod(shape):
        return None
    split = np.arange(index.size).reshape(shape[0], *np.column_stack([index.shape[1:], factors]).ravel())
    stacked = split.transpose(0, *range(2, split.ndim, 2), *range(1, split.ndim, 2)).reshape(index.shape)
    ops = [LayoutOp("pixel_unshuffle", {"factor": tuple(factors.tolist())})]
    if np.array_equal(index, stacked):
        return ops
    channels = np.argsort(stacked.reshape(len(index), -1)[:, 0])
    channels = channels[np.argsort(np.argsort(index.reshape(len(index), -1)[:, 0]))]  # as in ONNX's SpaceToDepth
    return [*ops, LayoutOp("gather", {"channels": channels})] if np.array_equal(index, stacked[channels]) else None


def permutation_ops(shape: Shape, index: Array) -> list[LayoutOp] | None:
    """A `permute`, between reshapes if it splits or joins axes. It is the last resort, as it moves every element."""
    if index.size != prod(shape) or not 1 <= index.ndim <= 1 + MAX_SPATIAL_AXES:
        return None
    for order in permutations(range(len(shape))):
        if np.array_equal(index, np.arange(index.size).reshape(shape).transpose(order)):
            return [LayoutOp("permute", {"order": order})]
    runs: list[tuple[int, int]] = []  # the stride and length of each axis of the result
    rest = index.ravel()
    while len(rest) > 1 and len(runs) <= MAX_SPATIAL_AXES:
        steps = np.diff(rest)
        runs.insert(0, (int(steps[0]), int((steps != steps[0]).argmax() + 1) if np.ptp(steps) else len(rest)))
        rest = rest[:: runs[0][1]]
    by_stride = sorted(runs, reverse=True)
    sizes, order = tuple(length for _, length in by_stride), tuple(map(by_stride.index, runs))
    if prod(sizes) != index.size or len(set(order)) < len(order):
        return None
    moved = np.arange(index.size).reshape(sizes).transpose(order)
    if not np.array_equal(index.ravel(), moved.ravel()):
        return None
    return [*reshaping(shape, sizes), LayoutOp("permute", {"order": order}), *reshaping(moved.shape, index.shape)]

"""Finds the layers that rearrange a value in a given way.

`cells` has the wanted shape. Each of its elements is a position in the source, counted in channel, row, column
order, or else one of the two kinds of padding.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convgen.graph.network import Array
from convgen.importers.onnx.layer_nodes import Shape
from convgen.layers.resampling import linear, nearest

ZERO, LOWEST = -1, -2
BILINEAR: list[dict[str, Any]] = [{"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]


class Move(NamedTuple):
    """A layer, a `pick`, or a `pad` with a `fill` and `margins` for each axis."""

    kind: str
    arguments: dict[str, Any]


def reshaping(old: Shape, new: Shape) -> list[Move]:
    return [] if old == new else [Move("reshape", {"shape": new}) if new[1:] else Move("flatten", {})]


def moves_for(shape: Shape, cells: Array) -> list[Move] | None:
    """Nothing if no layers do it."""
    if not 1 <= cells.ndim <= 3 or not (cells >= 0).any():
        return None
    if cells.size == prod(shape) and np.array_equal(cells.ravel(), np.arange(cells.size)):
        return reshaping(shape, cells.shape)
    if len(shape) == 1 and cells.min() >= ZERO and cells.size in (len(cells), shape[0]):
        return [Move("pick", {"channels": cells.ravel()}), *reshaping((cells.size,), cells.shape)]
    if cells.shape == (prod(shape),) and np.array_equal(cells, np.arange(cells.size).reshape(shape[0], -1).T.ravel()):
        # A channels-last flatten: the shuffle lays each pixel's channels side by side.
        return [Move("pixel_shuffle", {"factor": (1, shape[0])[3 - len(shape) :]}), Move("flatten", {})]
    for source in _with_unit_axes(shape):
        for target in (each for each in _with_unit_axes(cells.shape) if len(each) == len(source)):
            for attempt in (_axis_by_axis, _shuffled):
                if (moves := attempt(source, cells.reshape(target))) is not None:
                    return [*reshaping(shape, source), *moves, *reshaping(target, cells.shape)]
    return None


def _with_unit_axes(shape: Shape) -> Iterator[Shape]:
    if shape[1:]:
        yield shape
    if len(shape) < 3:
        yield from _with_unit_axes((shape[0], 1, *shape[1:]))
    if len(shape) == 2:
        yield (*shape, 1)


def _axis_by_axis(shape: Shape, cells: Array) -> list[Move] | None:
    """Picking channels, cropping, striding, enlarging and padding."""
    every_axis = set(range(cells.ndim))
    kept = [np.flatnonzero((cells >= 0).any(tuple(every_axis - {axis}))) for axis in range(cells.ndim)]
    core, fills = cells[np.ix_(*kept)], np.unique(cells[cells < 0]).tolist()
    if core.min() < 0 or len(fills) > 1 or any(places[-1] - places[0] >= len(places) for places in kept[1:]):
        return None
    tables = [
        np.unravel_index(np.moveaxis(core, axis, -1)[(0,) * (core.ndim - 1)], shape)[axis] for axis in range(core.ndim)
    ]
    if not np.array_equal(core, np.ravel_multi_index(np.ix_(*tables), shape)):
        return None
    moves = _cut(shape[1:], tables[1:])
    if moves is None:
        if any(
            tuple(table) != nearest(size, len(table)).starts for size, table in zip(shape[1:], tables[1:], strict=True)
        ):
            return None
        moves = [upsampling(shape[1:], core.shape[1:])]
    channels = np.full(len(cells), fills[0] if fills else ZERO)
    channels[kept[0]] = tables[0]
    if LOWEST in channels:
        return None
    if not np.array_equal(channels, np.arange(shape[0])):
        moves.insert(0, Move("pick", {"channels": channels}))
    margins = [(int(at[0]), int(size - 1 - at[-1])) for size, at in zip(cells.shape[1:], kept[1:], strict=True)]
    return [*moves, Move("pad", {"margins": margins, "fill": fills[0]})] if np.any(margins) else moves


def upsampling(olds: Shape, news: Shape, **options: Any) -> Move:
    factors, spare = np.divmod(news, olds)
    return Move("upsample", {**({"size": news} if spare.any() else {"factor": tuple(factors.tolist())}), **options})


def upsampled(x: Array, sizes: Shape, mode: str = "nearest", align_corners: bool = False) -> Array:
    """What that layer makes of the last axes."""
    for axis, size in enumerate(sizes, -len(sizes)):
        blend = nearest(x.shape[axis], size) if mode == "nearest" else linear(x.shape[axis], size, align_corners)
        starts, shares = np.array(blend.starts), np.array([sum(weights[1:]) for weights in blend.weights])
        first, second = (x.take(starts + step, axis, mode="clip") for step in (0, 1))
        x = first + (second - first) * shares.reshape(-1, *[1] * (-1 - axis))
    return x


def _cut(sizes: Shape, tables: Sequence[Array]) -> list[Move] | None:
    """Evenly spaced cells of each axis."""
    strides = tuple(int(table[1] - table[0]) if len(table) > 1 else 1 for table in tables)
    if min(strides) < 1 or any((np.diff(table) != step).any() for table, step in zip(tables, strides, strict=True)):
        return None
    whole, starts = np.array(sizes), np.array([table[0] for table in tables])
    ends = np.array([table[-1] + 1 for table in tables])
    ends = np.where(ends + strides > whole, whole, ends)  # a stride passes over the last cells by itself
    size, rest = tuple((ends - starts).tolist()), tuple((whole - starts).tolist())
    if size == sizes:
        moves = []
    elif np.array_equal(starts, (whole - size) // 2):
        moves = [Move("crop", {"size": size})]
    else:
        moves = [Move("crop", {"size": rest, "at": "end"})] if rest != sizes else []
        moves += [Move("crop", {"size": size, "at": "start"})] if size != rest else []
    return [*moves, Move("maxpool", {"size": 1, "stride": strides})] if max(strides) > 1 else moves


def _shuffled(shape: Shape, cells: Array) -> list[Move] | None:
    factors, spare = np.divmod(cells.shape[1:], shape[1:])
    if spare.any() or factors.max() == 1 or cells.min() < 0:
        return None
    split = cells.reshape(len(cells), *np.column_stack([shape[1:], factors]).ravel())
    stacked = split.transpose(0, *range(2, split.ndim, 2), *range(1, split.ndim, 2)).reshape(-1, *shape[1:])
    moves = _axis_by_axis(shape, stacked)
    return None if moves is None else [*moves, Move("pixel_shuffle", {"factor": tuple(factors.tolist())})]

"""Stitches the tiles' outputs and resizes them to the image. It works in blocks, so only the result is held whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil, floor, inf, isqrt

import numpy as np

from convgen.prediction.tiling import Tiles
from convgen.runtime.engine import Array

_BLOCK_VALUES = 1 << 20
_MAX_BLOCK_SIDE = 256  # interpolation is a matrix product, whose cost per pixel grows with the side


@dataclass(frozen=True)
class Placement:
    """One axis of a result. Its `pixels` cover the range from `start` to `stop` of the tiles' stitched output."""

    pixels: int
    start: float
    stop: float
    tiles: Tiles

    @property
    def step(self) -> float:
        """Outputs for each pixel of the result."""
        return (self.stop - self.start) / self.pixels

    def blocks(self, tile: int, size: int, side: int) -> Iterator[tuple[slice, slice, Array | None]]:
        """For each block of a tile with `size` outputs: the result's pixels, the outputs that they read, and weights.

        The weights are those of antialiased bilinear interpolation, or None where pixels and outputs coincide.
        """
        origin, seams = self.start - self.tiles.offsets[tile], self.tiles.seams
        bounds = seams[tile - 1] if tile else self.start, seams[tile] if tile < len(seams) else inf
        first, last = (ceil(min(max((each - self.start) / self.step - 0.5, 0), self.pixels)) for each in bounds)
        # Outputs that lie on padding are not read.
        lowest = min(max(floor(origin + 0.5), 0), size - 1)
        highest = max(min(floor(origin + self.stop - self.start + 0.5), size) - 1, lowest)
        radius = max(self.step, 1)
        for begin in range(first, last, side):
            pixels = slice(begin, min(begin + side, last))
            centres = origin + (np.arange(pixels.start, pixels.stop) + 0.5) * self.step - 0.5
            if self.step == 1 and origin % 1 == 0 and centres[0] >= 0 and centres[-1] < size:
                yield pixels, slice(int(centres[0]), int(centres[-1]) + 1), None
                continue
            centres = centres.clip(lowest, highest)
            read = slice(max(ceil(centres[0] - radius), lowest), min(floor(centres[-1] + radius), highest) + 1)
            weights = (1 - np.abs(centres[:, None] - np.arange(read.start, read.stop)) / radius).clip(0)
            yield pixels, read, weights / weights.sum(axis=1, keepdims=True)


def stitch(outputs: Iterable[Array], axes: Sequence[Placement], finish: Callable[[Array], Array]) -> Array:
    """`outputs` has the tiles' maps in row-major order. `finish` turns a batch of resized maps into what is saved."""
    (rows, columns), result = axes, np.empty(0)
    for (row, column), tile in zip(product(*(range(len(each.tiles.starts)) for each in axes)), outputs, strict=True):
        channels, height, width = tile.shape
        side = min(max(isqrt(_BLOCK_VALUES // channels), 1), _MAX_BLOCK_SIDE)
        blocks = product(rows.blocks(row, height, side), columns.blocks(column, width, side))
        for (down, read_down, by_row), (across, read_across, by_column) in blocks:
            (block,) = finish(_resized(tile[:, read_down, read_across], by_row, by_column)[None])
            if not result.size:
                result = np.empty((*block.shape[:-2], rows.pixels, columns.pixels), block.dtype)
            result[..., down, across] = block
    return result


def _resized(maps: Array, by_row: Array | None, by_column: Array | None) -> Array:
    """The result is channels last in memory, which makes the argmax over channels fastest."""
    values = np.moveaxis(maps, 0, -1)
    if by_column is not None:
        values = by_column.astype(maps.dtype) @ np.ascontiguousarray(values)
    if by_row is not None:
        values = np.tensordot(by_row.astype(maps.dtype), values, 1)
    return np.moveaxis(values, -1, 0)

"""Lays a model's output maps on a photo. It works a block at a time, so only the finished result is held in full."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil, floor, inf, isqrt

import numpy as np

from convgen.prediction.tiling import Tiles
from convgen.runtime.engine import Array

_BLOCK_VALUES = 1 << 20
_LONGEST_BLOCK = 256  # pixels; interpolating by matrices costs more for each pixel of a longer one


@dataclass(frozen=True)
class Placement:
    """One axis of a result. Its `pixels` cover the cells from `start` to `stop` of the output that `tiles` make up."""

    pixels: int
    start: float
    stop: float
    tiles: Tiles

    @property
    def step(self) -> float:
        """Cells to a pixel."""
        return (self.stop - self.start) / self.pixels

    def blocks(self, tile: int, cells: int, side: int) -> Iterator[tuple[slice, slice, Array | None]]:
        """For a tile of so many cells: pixels of the result, the cells that they read, and the weights between them.

        The weights are those of bilinear interpolation with antialiasing, or None where pixels and cells coincide.
        """
        origin, cuts = self.start - self.tiles.offsets[tile], self.tiles.cuts
        bounds = cuts[tile - 1] if tile else self.start, cuts[tile] if tile < len(cuts) else inf
        first, last = (ceil(min(max((each - self.start) / self.step - 0.5, 0), self.pixels)) for each in bounds)
        # Cells that lie on padding say nothing of the photo.
        lowest = min(max(floor(origin + 0.5), 0), cells - 1)
        highest = max(min(floor(origin + self.stop - self.start + 0.5), cells) - 1, lowest)
        radius = max(self.step, 1)
        for begin in range(first, last, side):
            pixels = slice(begin, min(begin + side, last))
            centres = origin + (np.arange(pixels.start, pixels.stop) + 0.5) * self.step - 0.5
            if self.step == 1 and origin % 1 == 0 and centres[0] >= 0 and centres[-1] < cells:
                yield pixels, slice(int(centres[0]), int(centres[-1]) + 1), None
                continue
            centres = centres.clip(lowest, highest)
            read = slice(max(ceil(centres[0] - radius), lowest), min(floor(centres[-1] + radius), highest) + 1)
            weights = (1 - np.abs(centres[:, None] - np.arange(read.start, read.stop)) / radius).clip(0)
            yield pixels, read, weights / weights.sum(axis=1, keepdims=True)


def assembled(outputs: Iterable[Array], axes: Sequence[Placement], finish: Callable[[Array], Array]) -> Array:
    """`outputs` has the tiles' maps, row by row. `finish` turns a batch of resized maps into what is saved."""
    (rows, columns), result = axes, np.empty(0)
    for (row, column), cells in zip(product(*(range(len(each.tiles.starts)) for each in axes)), outputs, strict=True):
        channels, height, width = cells.shape
        side = min(max(isqrt(_BLOCK_VALUES // channels), 1), _LONGEST_BLOCK)
        blocks = product(rows.blocks(row, height, side), columns.blocks(column, width, side))
        for (down, read_down, by_row), (across, read_across, by_column) in blocks:
            (block,) = finish(_resized(cells[:, read_down, read_across], by_row, by_column)[None])
            if not result.size:
                result = np.empty((*block.shape[:-2], rows.pixels, columns.pixels), block.dtype)
            result[..., down, across] = block
    return result


def _resized(cells: Array, by_row: Array | None, by_column: Array | None) -> Array:
    """The channels come last in memory, where choosing among them is fastest."""
    values = np.moveaxis(cells, 0, -1)
    if by_column is not None:
        values = by_column.astype(cells.dtype) @ np.ascontiguousarray(values)
    if by_row is not None:
        values = np.tensordot(by_row.astype(cells.dtype), values, 1)
    return np.moveaxis(values, -1, 0)

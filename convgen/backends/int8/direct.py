"""Plans a convolution for vector instructions, as an implicit matrix product of pixels by filters.

A band of the source is staged first: padded, and turned into terms. A depthwise convolution's staging also puts the
rows of a window side by side, so that one dot product takes several of its taps.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from convgen.backends.int8 import tiles
from convgen.backends.int8.call import Call, by_tile, padded
from convgen.backends.int8.host import Host
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.phases import Phase, Walk
from convgen.util.arithmetic import ceil_div

_LEAST_PREFETCH, _CACHE_LINE = 4, 64  # bytes. Weights that are used more slowly are worth no instruction
_TALLEST_TILE = 4
_PER_TILE, _PER_ROW, _PER_RUN = 10, 3, 1  # cycles
_FOREIGN_BYTES_A_CYCLE = 16  # of a source that another core wrote


class _Staged(NamedTuple):
    """One axis of the staged band. A result reads `span` places along it, which start `stride` apart."""

    stride: int
    span: int
    pitch: int  # terms from one place to the next

    @property
    def step(self) -> int:
        return self.stride * self.pitch

    def extent(self, results: int) -> int:
        return (results - 1) * self.stride + self.span


class _Loop(NamedTuple):
    name: str
    length: int
    step: int  # in the staged band


@dataclass(frozen=True)
class DirectPlan:
    phase: Phase
    instructions: Instructions
    tile: tuple[int, ...]  # results along each axis
    vectors: int
    grid: tuple[int, int]  # see `Host.grids`

    @cached_property
    def _lines(self) -> int:
        """How many lines of the source one staged line interleaves."""
        return self.instructions.group if self.phase.is_depthwise else 1

    @cached_property
    def _line_groups(self) -> int:
        rows = prod(len(walk.taps) for walk in self.phase.walks[:-1])
        return ceil_div(rows, self._lines) if self.phase.is_depthwise else 1

    @cached_property
    def _counts(self) -> list[int]:
        return [ceil_div(walk.results, size) for walk, size in zip(self.phase.walks, self.tile, strict=True)]

    @cached_property
    def _layout(self) -> list[_Staged]:
        layout: list[_Staged] = []
        pitch = self.phase.channels * self._lines
        for walk, count, size in reversed([*zip(self.phase.walks, self._counts, self.tile, strict=True)]):
            is_gathered = layout and self.phase.is_depthwise
            layout.insert(0, _Staged(1, 1, pitch) if is_gathered else _Staged(walk.stride, walk.span, pitch))
            pitch *= layout[0].extent(count * size) * (self._line_groups if len(layout) == 1 else 1)
        return layout

    @cached_property
    def _tap_loops(self) -> list[_Loop]:
        """The loops over taps around the innermost one, which runs along terms that lie side by side."""
        walks, layout = self.phase.walks, self._layout
        if self.phase.is_depthwise:
            groups = self._line_groups
            return [_Loop("lines", groups, layout[-2].pitch // groups)] if groups > 1 else []
        looped = walks[:-1] if walks[-1].tap_step == self.phase.groups == 1 else walks
        pairs = zip(looped, layout, strict=False)
        return [_Loop(f"k{w.name}", len(w.taps), w.tap_step * each.pitch) for w, each in pairs if len(w.taps) > 1]

    @cached_property
    def _runs(self) -> int:
        """Of the innermost loop, for each tile."""
        return prod(loop.length for loop in self._tap_loops)

    @cached_property
    def _dots(self) -> int:
        if self.phase.is_depthwise:
            return len(self.phase.walks[-1].taps)
        return ceil_div(self.phase.weights[0].size // self._runs, self.instructions.group)

    @property
    def _groups_and_filters(self) -> tuple[int, int]:
        groups = 1 if self.phase.is_depthwise else self.phase.groups
        return groups, len(self.phase.weights) // groups

    def _staged_bytes(self, band: int) -> int:
        outer, size = self._layout[0], np.dtype(self.instructions.term).itemsize
        return outer.extent(band * self.tile[0]) * outer.pitch * size

    @cached_property
    def _band(self) -> int:
        """Tiles along the outermost axis. Large weights get long bands, as they are read again for each."""
        most = ceil_div(self._counts[0], self.grid[0])
        room = tiles.L1_BYTES // 2 if self.phase.weights.size <= tiles.L2_BYTES // 4 else tiles.L2_BYTES // 4
        first, further = self._staged_bytes(1), self._staged_bytes(2) - self._staged_bytes(1)
        fitting = max(1 + (room - first) // further, ceil_div(2 * (first - further), further), 1)
        return ceil_div(most, ceil_div(most, fitting))

    @cached_property
    def cycles(self) -> float:
        (groups, filters), rows, instructions = self._groups_and_filters, prod(self.tile), self.instructions
        runs, outer_tiles = self._runs, ceil_div(self._counts[0], self.grid[0])
        pixel_tiles, bands = outer_tiles * prod(self._counts[1:]), ceil_div(outer_tiles, self._band)
        filter_tiles = groups * ceil_div(filters, self.vectors * instructions.lanes)
        my_part, each = ceil_div(filter_tiles, self.grid[1]) / filter_tiles, 0.0
        overhead = _PER_TILE + _PER_ROW * prod(self.tile[:-1])
        for count, vectors in tiles.widths(filters, self.vectors, instructions):
            step = tiles.step_cycles(rows, vectors, instructions, loads_each=self.phase.is_depthwise)
            fetching = tiles.fetching_cycles(runs * self._dots * vectors * instructions.vector_bytes)
            products = max(runs * (self._dots * step + _PER_RUN), min(fetching, runs * self._dots * vectors * 2))
            each += groups * count * (products + rows * vectors * tiles.finishing_cycles(self.phase) + overhead)
        rate = _FOREIGN_BYTES_A_CYCLE if self.grid[1] > 1 else instructions.vector_bytes
        weights = bands * tiles.fetching_cycles(my_part * self.phase.weights.size)
        return my_part * pixel_tiles * each + bands * self._staged_bytes(self._band) / rate + weights / 2

    def call(self) -> Call:
        phase, instructions, layout = self.phase, self.instructions, self._layout
        (groups, filters), last = self._groups_and_filters, phase.walks[-1]
        width, (height, length) = self.vectors * instructions.lanes, (1, *self.tile)[-2:]
        scaling = phase.scaling(instructions)
        arrays = {
            "weights": tiles.packed(self._by_run(), width, instructions.group).astype(instructions.weight),
            "scaling": by_tile(scaling.reshape(len(scaling), groups, -1), width),
        }
        if any(walk.is_padded for walk in phase.walks):
            is_whole_line = any(walk.is_padded for walk in phase.walks[:-1])
            arrays["padding"] = np.tile(
                phase.padding, max(last.size * is_whole_line, -last.origin, last.end - last.size)
            )
        constants = {"CHANNELS": phase.channels, "GROUPS": groups, "FILTERS": filters, "VECTORS": self.vectors}
        constants |= {"TILE_HEIGHT": height, "TILE_WIDTH": length, "TILES": self._counts[0], "BAND": self._band}
        constants |= {"FILTER_SHARES": self.grid[1], "LINES": self._lines, "LINE_GROUPS": self._line_groups}
        constants |= {"LINE_PITCH": 0, "ROW_STEP": 0, "PIXEL_STEP": layout[-1].step, "DOTS": self._dots}
        if len(layout) > 1:
            constants |= {"LINE_PITCH": layout[-2].pitch // self._line_groups, "ROW_STEP": layout[-2].step}
        constants["DOT_STEP"] = last.tap_step * layout[-1].pitch if phase.is_depthwise else instructions.group
        constants["AHEAD"] = self._prefetch_step(arrays["weights"][0].nbytes)
        pixel_step, sums = groups * filters, height * length * self.vectors
        row_step = phase.walks[-2].result_step * last.result_size * pixel_step if height > 1 else 0
        line_walks = self._line_walks()
        values = {
            "walks": phase.walks,
            "line_walks": line_walks,
            "spare_lines": -prod(len(walk.taps) for walk in line_walks) % self._lines,
            "tile": self.tile,
            "layout": layout,
            "tap_loops": self._tap_loops,
            "result_steps": (row_step, last.result_step * pixel_step),
            "is_depthwise": phase.is_depthwise,
            "pools": (1, *(walk.pool for walk in phase.walks))[-2:],
            "unrolled": tiles.unrolled(self._dots, sums),
        }
        scratch = self._staged_bytes(self._band) + (instructions.group + self.vectors) * instructions.vector_bytes
        constants |= phase.requantization.constants
        call = Call("direct", phase.result, (phase.source,), constants, arrays, values, scratch)
        return replace(call, has_share=True, cycles=self.cycles)

    def _prefetch_step(self, tile_bytes: int) -> int:
        """While a band meets one tile of weights, each step fetches so many bytes of the next. With 0 none does."""
        steps = self._band * prod(self._counts[1:]) * self._runs * self._dots
        step = ceil_div(tile_bytes, steps)
        return step if _LEAST_PREFETCH <= step <= _CACHE_LINE else 0

    def _by_run(self) -> np.ndarray:
        weights, (groups, filters) = self.phase.weights, self._groups_and_filters
        if self.phase.is_depthwise:
            columns = padded(weights.reshape(filters, -1, self._dots), self._lines, 1)
            weights = columns.reshape(filters, -1, self._lines, self._dots).swapaxes(2, 3)
        return weights.reshape(groups, filters, self._runs, -1)

    def _line_walks(self) -> tuple[Walk, ...]:
        """For all axes but the last, which lines of the source each staged line takes."""
        outer = self.phase.walks[:-1]
        if self.phase.is_depthwise:
            return outer
        return tuple(replace(walk, results=walk.end - walk.origin, taps=(0,), stride=1) for walk in outer)


def candidates(phase: Phase, instructions: Instructions, host: Host) -> Iterator[DirectPlan]:
    if all(walk.is_pointwise for walk in phase.walks):  # so its pixels are one line
        size = prod(walk.size for walk in phase.walks)
        phase = replace(phase, walks=(replace(phase.walks[-1], size=size, results=size, result_size=size),))
    (*outer, last), filters = phase.walks, len(phase.weights) // (1 if phase.is_depthwise else phase.groups)
    heights = range(outer[-1].pool, min(outer[-1].results, _TALLEST_TILE) + 1, outer[-1].pool) if outer else [1]
    evenly = {ceil_div(last.results, count * last.pool) * last.pool for count in range(1, last.results + 1)}
    for (rows, vectors), height, grid in product(instructions.tiles, heights, host.grids):
        if rows % height == 0 and rows // height in evenly and vectors <= ceil_div(filters, instructions.lanes):
            yield DirectPlan(phase, instructions, (1, height, rows // height)[-len(phase.walks) :], vectors, grid)

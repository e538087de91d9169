"""Plans Winograd's algorithm in integers, with the same results as the direct sums.

With its matrices scaled to whole numbers, the transformed inputs and weights fit int16, and the results come out
multiplied by a constant, modulo 2^32. Its odd factor has an inverse there. Its power of two costs as many of a sum's
upper bits, so a plan serves only where the weights are too small for any input to reach those.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property
from itertools import product
from math import isqrt, lcm, prod
from typing import NamedTuple

import numpy as np

from convgen.backends.cpu.kernels.toom_cook import Filtering, Matrix, Side, multiplying
from convgen.backends.int8 import tiles
from convgen.backends.int8.call import Call, by_tile
from convgen.backends.int8.host import Host
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.phases import Phase, Walk
from convgen.graph.network import Array
from convgen.util.arithmetic import ceil_div

_POINTS = (4, 6)  # along an axis. With more, the transformed inputs pass int16
_LARGEST = np.iinfo(np.int16).max
_ROW_SUM = isqrt(_LARGEST // 128)  # of a kernel's transform, so that any weights fit after both axes
_PER_INPUT, _PER_POINTER, _PER_PRODUCT, _PER_OUTPUT, _PER_TILE = 2.2, 0.8, 1.6, 1, 6  # cycles
_AHEAD = 4096  # bytes of weights that are prefetched
_MOST_PATCHES = 32  # in a block


class _Whole(NamedTuple):
    """A filtering's matrices in whole numbers, which give `factor` times its results."""

    matrices: dict[Side, Matrix]
    factor: int


@cache
def _whole(filtering: Filtering) -> _Whole:
    """The kernel's transform takes as much of each point's share of the factor as it has room for."""
    kernel = filtering.matrix("kernel")
    factor, scales = lcm(*(each.denominator for row in kernel for each in row)), []
    for row in kernel:
        least = lcm(*(each.denominator for each in row))
        fitting = (n for n in range(least, factor + 1, least) if factor % n == 0 and n * sum(map(abs, row)) <= _ROW_SUM)
        scales.append(max(fitting, default=least))
    outputs = [
        [x * Fraction(factor, n) for x, n in zip(row, scales, strict=True)] for row in filtering.matrix("outputs")
    ]
    kernel = [[each * scale for each in row] for row, scale in zip(kernel, scales, strict=True)]
    return _Whole({"inputs": filtering.matrix("inputs"), "kernel": kernel, "outputs": outputs}, factor)


@dataclass(frozen=True)
class WinogradPlan:
    phase: Phase
    instructions: Instructions
    filterings: tuple[Filtering, ...]
    rows: int  # patches in a tile
    vectors: int
    block: int  # patches that are transformed together, and share a pass over the weights
    samples: int
    grid: tuple[int, int]  # see `Host.grids`

    @cached_property
    def _points(self) -> int:
        return prod(each.points for each in self.filterings)

    @cached_property
    def _weight_bytes(self) -> int:
        return 2 * self._points * len(self.phase.weights) * self.phase.channels

    @cached_property
    def _scratch(self) -> int:
        size = self.instructions.vector_bytes
        inputs = self.block * ceil_div(2 * self.phase.channels, size) + 1
        return self._points * (inputs + self.block * self.vectors) * size

    @cached_property
    def cycles(self) -> float:
        instructions, filters, points = self.instructions, len(self.phase.weights), self._points
        patches = ceil_div(self.samples * prod(_patches(self.phase, self.filterings)), self.grid[0])
        filter_tiles = ceil_div(filters, self.vectors * instructions.lanes)
        my_part, dots = ceil_div(filter_tiles, self.grid[1]) / filter_tiles, ceil_div(self.phase.channels, 2)
        tile = sum(
            count * (dots * tiles.step_cycles(self.rows, vectors, instructions) + self.rows * vectors / 2 + _PER_TILE)
            for count, vectors in tiles.widths(filters, self.vectors, instructions)
        )
        products = my_part * points * tile * ceil_div(patches, self.rows)
        fetching = ceil_div(patches, self.block) * tiles.fetching_cycles(my_part * self._weight_bytes)
        inputs = points * (_PER_POINTER + _PER_INPUT * ceil_div(dots, instructions.lanes))
        results = prod(each.outputs for each in self.filterings) * (tiles.finishing_cycles(self.phase) + _PER_OUTPUT)
        outputs = my_part * ceil_div(filters, instructions.lanes) * (points * _PER_PRODUCT + results)
        spilling = 1.15 if self._scratch > tiles.L2_BYTES / 2 else 1 + self._scratch / tiles.L2_BYTES / 8
        total = max(products, fetching) + min(products, fetching) / 3 + patches * (inputs + outputs)
        return total * spilling / self.samples

    def call(self) -> Call | None:
        """None if the weights are too large for it to be exact."""
        phase, width = self.phase, self.vectors * self.instructions.lanes
        factor = prod(_whole(each).factor for each in self.filterings)
        twos = (factor & -factor).bit_length() - 1
        if phase.reach.max() >= 2 ** (31 - twos) or np.abs(weights := self._transformed()).max() > _LARGEST:
            return None
        arrays = {
            "weights": tiles.packed(weights[None].astype(np.int16), width, 2),
            "scaling": by_tile(phase.requantization.rows, width),
            "padding": phase.padding,
        }
        (y, x), patches, dots = self.filterings, _patches(phase, self.filterings), ceil_div(phase.channels, 2)
        constants = {"CHANNELS": phase.channels, "FILTERS": len(weights), "DOTS": dots}
        constants |= {"OUTPUTS_Y": y.outputs, "OUTPUTS_X": x.outputs, "POINTS_Y": y.points, "POINTS_X": x.points}
        constants |= {"PATCHES": prod(patches), "PATCHES_X": patches[1], "BLOCK": self.block, "ROWS": self.rows}
        constants |= {"VECTORS": self.vectors, "FILTER_SHARES": self.grid[1], "TWOS": twos}
        if is_streamed := self._weight_bytes > tiles.L2_BYTES / 4:
            constants["AHEAD"] = _AHEAD
        sizes = zip(phase.walks, self.filterings, strict=True)
        values = {
            "walks": phase.walks,
            "filterings": self.filterings,
            "inverse": pow(factor >> twos, -1, 2**32),
            "is_ragged": [walk.results % (each.outputs * walk.tap_step) > 0 for walk, each in sizes],
            "is_streamed": is_streamed,
            "unrolled": tiles.unrolled(dots, self.rows * self.vectors),
        }
        constants |= phase.requantization.constants
        call = Call("winograd", phase.result, (phase.source,), constants, arrays, values, self._scratch)
        return replace(call, has_share=True, cycles=self.cycles, samples=self.samples, functions=self._functions())

    def _transformed(self) -> Array:
        """As [filter][point][channel]. These small integers are exact as floats, which NumPy multiplies faster."""
        y, x = (np.array(_whole(each).matrices["kernel"], np.float32) for each in self.filterings)
        return np.asarray(np.kron(y, x) @ self.phase.weights.astype(np.float32))

    def _functions(self) -> dict[str, list[str]]:
        vectors: dict[Side, str] = {"inputs": "Shorts", "outputs": "Words"}
        return {
            f"{each.function(side)}({vector} *v, int step)": multiplying(_whole(each).matrices[side], side, vector, str)
            for each, (side, vector) in product(self.filterings, vectors.items())
        }


def _patches(phase: Phase, filterings: tuple[Filtering, ...]) -> list[int]:
    """Along each axis. With dilation, each of as many interleaved grids has its own."""
    spans = ((walk, each.outputs * walk.tap_step) for walk, each in zip(phase.walks, filterings, strict=True))
    return [w.results // span * w.tap_step + min(w.results % span, w.tap_step) for w, span in spans]


def _filterings(walk: Walk) -> Iterator[Filtering]:
    for outputs in (points + 1 - len(walk.taps) for points in _POINTS):
        if outputs > 1 and outputs % walk.pool == 0 and 1 in (walk.pool, walk.tap_step):
            yield Filtering(outputs, len(walk.taps))


def candidates(phase: Phase, instructions: Instructions, host: Host) -> Iterator[WinogradPlan]:
    walks = phase.walks
    suits = all(walk.stride == walk.result_step == 1 and len(walk.taps) > 1 for walk in walks)
    if not (suits and len(walks) == 2 and phase.groups == 1 and instructions.has_short_dots):
        return
    options = [[*_filterings(walk)] for walk in walks]
    most_vectors = min(ceil_div(len(phase.weights), instructions.lanes), 4)
    for filterings, grid in product(product(*options), host.grids):
        each = prod(_patches(phase, filterings))
        for samples in (n for n in (1, 2, 4, 8) if n == 1 or (n <= host.samples and n * each <= 4 * _MOST_PATCHES)):
            patches = ceil_div(samples * each, grid[0])
            for rows, vectors in instructions.tiles:
                count = ceil_div(patches, rows)
                if vectors <= most_vectors and rows == ceil_div(patches, count) and rows * vectors >= min(patches, 8):
                    for block in {rows, rows * ceil_div(count, ceil_div(count, _MOST_PATCHES // rows))}:
                        yield WinogradPlan(phase, instructions, filterings, rows, vectors, block, samples, grid)

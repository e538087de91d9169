"""A contraction's sizes, as plans see them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.geometry import AxisReads, StridePhase


@dataclass(frozen=True)
class Problem:
    """`depth` source channels give `filters` result channels, in each group."""

    rows: AxisReads
    columns: AxisReads
    groups: int
    depth: int
    filters: int

    @cached_property
    def pixels(self) -> int:
        return self.rows.result_size * self.columns.result_size

    @cached_property
    def kernel_height(self) -> int:
        return sum(len(phase.taps) for phase in self.rows.phases)

    @cached_property
    def kernel_width(self) -> int:
        return sum(len(phase.taps) for phase in self.columns.phases)

    @cached_property
    def weights(self) -> int:
        return self.kernel_height * self.kernel_width * self.groups * self.depth * self.filters

    @cached_property
    def is_matrix_product(self) -> bool:
        """Whether each result reads just the same pixel of the source, so that samples and pixels are one axis."""
        return all(
            sweep.source_size == sweep.result_size
            and sweep.stride == 1
            and sweep.phases == (StridePhase(0, sweep.result_size, (0,), 0),)
            for sweep in (self.rows, self.columns)
        )

    @cached_property
    def taps_adjoin(self) -> bool:
        return self.groups == 1 and self.columns.tap_step == 1

    def folded(self, fold: int) -> Problem:
        """The same sums, with `fold` neighbouring pixels as one that has all their filters and a wider kernel."""
        if fold == 1:
            return self
        columns, (phase,) = self.columns, self.columns.phases
        taps = tuple(range(len(phase.taps) + (fold - 1) * columns.stride))
        results = phase.results // fold
        phases = (replace(phase, results=results, taps=taps),)
        wider = replace(columns, result_size=results, stride=columns.stride * fold, phases=phases)
        return replace(self, columns=wider, filters=self.filters * fold)

    def folds(self, setup: Setup) -> list[int]:
        plain = self.taps_adjoin and self.columns.result_step == 1 and self.columns.stride <= self.kernel_width
        return tiles.folds(self.columns.result_size, self.filters, setup) if plain else [1]

    def wanted_samples(self, setup: Setup) -> int:
        """Enough pixels to pay for bringing the weights into the first cache."""
        pixels = 64 if self.weights <= setup.l2_reals // 2 else 256
        return min(ceil_div(pixels, self.pixels), setup.task_samples)

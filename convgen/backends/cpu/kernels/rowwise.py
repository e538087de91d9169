"""Convolutions and max-pools for microcontrollers, which finish their results in the order of memory.

So a result can overlap its source, and needs only a few of its rows at a time. Nothing is padded: a tile of pixels
whose windows lie inside the source takes all taps, and any other pixel goes alone, with the taps that meet the source.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import lcm
from typing import Literal

import numpy as np

from convgen.backends.common.arena import lead
from convgen.backends.common.formulas import uses
from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.axes import AxisWindow, Sizes, WindowAxis, window_axes, window_reads
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.index import Index, Range, all_of, as_index, between, ravel
from convgen.backends.cpu.kernels.job import Job, Rows
from convgen.backends.cpu.kernels.packing import Panels, pack
from convgen.backends.cpu.kernels.tiles import Factor, Tile, largest_divisor
from convgen.backends.cpu.machine import Setup
from convgen.graph.alignment import ALIGNMENT
from convgen.graph.geometry import Axis, AxisReads, StridePhase
from convgen.graph.network import Array
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, MaxPool
from convgen.util.arithmetic import ceil_div

Kind = Literal["row-wise", "row-wise depthwise", "row-wise max pool"]

# Costs are in instructions, as these cores begin one at a time.
_LOOP, _RUN, _TILE, _RESULT = 4, 10, 12, 8  # for a turn of the inner loop, to start that loop, for a tile, and a sum
_MOST_VECTORS = 16
_UNROLLED_PER_REGISTER = 4  # multiply-adds in a turn of the inner loop
_SHORT_FUNCTIONS = {"add", "subtract", "multiply", "clamp_min", "clamp_max"}  # worth a copy for each of a tile's sums


def suits(kernel: Kernel, setup: Setup) -> bool:
    """Sums over the batch want long strips, and only the backward pass wants a max-pool's indices."""
    is_plain = not (kernel.reductions or kernel.second_outputs or kernel.origin.backward)
    return setup.machine.saves_memory and kernel.domain.batched and is_plain


def plan(kernel: Kernel, op: Conv | MaxPool, setup: Setup) -> list[Job]:
    channels, filters = op.source.shape.channels, kernel.domain.channels
    transposed, groups = (op.transposed, op.groups) if isinstance(op, Conv) else (False, channels)
    kind: Kind = "row-wise max pool" if isinstance(op, MaxPool) else "row-wise"
    if isinstance(op, Conv) and channels == filters == groups > 1:
        kind = "row-wise depthwise"
    sizes = (groups, channels // groups, filters // groups) if kind == "row-wise" else (1, 1, channels)
    problem, epilogue = ConvProblem(window_reads(op.window, transposed), *sizes), Epilogue(kernel, setup)
    whole = _Walk(_as_one_row(problem) if problem.is_matrix_product else problem, kind, setup)
    tile = tiles.choose(whole.candidates())
    reads, packing, panels = {"source": op.source}, list[Job](), None
    if isinstance(op, Conv):
        width = tile.vectors * setup.lanes
        panels = Panels(op.weights, ceil_div(filters, width), width, width, filters)
        if kind == "row-wise":
            panels, packing = pack(kernel.members[0], op, problem, width, setup, rarely_read=not setup.reuses_weights)
        reads["weights"] = panels.weights

    def body(code: Code) -> None:
        for sample in code.loop("sample", code.samples):
            _Loops(code, whole, tile, panels, epilogue, sample).rows()

    def one_row(code: Code, row: Index, source_rows: int, result_rows: int) -> None:
        walk = _Walk(problem, kind, setup)
        narrower = next(each for each in walk.candidates() if each.vectors == tile.vectors)
        _Loops(code, walk, narrower, panels, epilogue, as_index(0), source_rows, result_rows).rows(row)

    is_placeless = all(each.shape.pixels == 1 for each in kernel.operands) and "uniform" not in uses(kernel.steps)
    jobs = epilogue.jobs(
        kind,
        body,
        reads,
        [tile.describe("pixels", setup)],
        leads={} if transposed else {"source": whole.lead(tile, channels), **epilogue.leads(tile.columns)},
        exact_leads={} if transposed or kind == "row-wise" else {"source": whole.exact_lead()},
        rows=None if transposed else Rows(problem.axes[0], one_row, is_placeless and len(kernel.stores) == 1),
    )
    return packing + jobs


def _as_one_row(problem: ConvProblem) -> ConvProblem:
    return replace(problem, axes=(Axis().reads(), Axis(problem.pixels, problem.pixels).reads()))


def _inside(reads: AxisReads, phase: StridePhase) -> range:
    """The results of a stride phase whose windows lie wholly in the source."""
    last_start = reads.source_size - 1 - (len(phase.taps) - 1) * reads.tap_step - phase.origin
    return range(max(0, ceil_div(-phase.origin, reads.stride)), min(phase.results, last_start // reads.stride + 1))


@dataclass(frozen=True)
class _Walk:
    """Where each channel goes by itself, `problem` has one channel, and a filter for each."""

    problem: ConvProblem
    kind: Kind
    setup: Setup

    @cached_property
    def vectors(self) -> int:
        return ceil_div(self.problem.filters, self.setup.lanes)

    @cached_property
    def taps_adjoin(self) -> bool:
        """Depthwise weights are not packed, so a transposed window does not meet them in turn."""
        problem = self.problem
        in_turn = all(phase.taps == tuple(range(problem.kernel_width)) for phase in problem.columns.phases)
        return problem.taps_adjoin and (self.kind == "row-wise" or in_turn)

    def candidates(self) -> list[Tile]:
        """Cheapest first."""
        machine, is_dense = self.setup.machine, self.kind == "row-wise"
        room = machine.registers * machine.vector_bytes // (self.setup.lanes * self.setup.real_bytes)
        widest = max(1, *(len(_inside(self.problem.columns, phase)) for phase in self.problem.columns.phases))
        fitting = [
            Tile(1, columns, vectors)
            for vectors in range(1, min(self.vectors, _MOST_VECTORS) + 1)
            for columns in range(1, min(widest, room) + 1)
            if columns * vectors + self._factors(columns, vectors) + machine.spare_registers <= max(room, 4)
            and (is_dense or self.vectors % vectors == 0)
        ]
        return sorted(fitting, key=self._instructions)

    def _factors(self, columns: int, vectors: int) -> int:
        """The registers that they take. Beside vectors, scalars have registers of their own."""
        if self.setup.lanes > 1:
            return 1 if self.kind == "row-wise" else columns
        return min(columns, vectors) if self.kind == "row-wise" else columns

    def tiled(self, phase: StridePhase, tile: Tile) -> range:
        """The first result of each whole tile in a row."""
        inside = _inside(self.problem.columns, phase)
        return range(inside.start, inside.stop - tile.columns + 1, tile.columns)

    def unrolled(self, tile: Tile, taps: int) -> int:
        """Terms in a turn of the inner loop, where a run's taps are a multiple of `taps`."""
        most = max(1, _UNROLLED_PER_REGISTER * self.setup.machine.registers // max(tile.sums, 8))
        return largest_divisor(self.problem.channels * (taps if self.taps_adjoin else 1), most)

    def _instructions(self, tile: Tile) -> float:
        """For one row of results."""
        problem, total = self.problem, 0.0

        def of_tile(each: Tile, taps: int, unrolled: int) -> float:
            step = each.sums + each.vectors + (each.columns if self.kind == "row-wise" else each.sums)
            row = taps * problem.channels * (step + _LOOP / unrolled) + _RUN * (1 if self.taps_adjoin else taps)
            return problem.kernel_rows * row + _TILE + _RESULT * each.sums

        for phase in problem.columns.phases:
            taps, count, single = len(phase.taps), len(self.tiled(phase, tile)), replace(tile, columns=1)
            total += count * of_tile(tile, taps, self.unrolled(tile, taps))
            total += (phase.results - count * tile.columns) * of_tile(single, taps, self.unrolled(single, 1))
        return total * ceil_div(self.vectors, tile.vectors)

    def lead(self, tile: Tile, source_channels: int) -> int:
        """A tile's pixels are finished together, so each may be written while the first one's window is needed."""
        problem, (phase,) = self.problem, self.problem.columns.phases
        first_reads = self._first_pixels() * source_channels
        for x in self.tiled(phase, tile):
            first_reads[..., x : x + tile.columns] = first_reads[..., x, None]
        return lead(first_reads.ravel(), problem.groups * problem.filters)

    def exact_lead(self) -> int:
        """At a distance of whole pixels, a channel overwrites only itself, and after the tile has read it."""
        channels = self.problem.filters
        unit = lcm(channels, ALIGNMENT)
        return ceil_div(lead(self._first_pixels().ravel() * channels, channels, is_gathered=True), unit) * unit

    def _first_pixels(self) -> Array:
        """Where each result's window starts in the source."""
        axes = self.problem.axes
        starts = (np.arange(axis.result_size) * axis.stride + axis.phases[0].origin for axis in axes)
        return np.ravel_multi_index(np.ix_(*starts), [axis.source_size for axis in axes], "clip")


class _Loops:
    """The buffers are rings of so many `source_rows` and `result_rows`, unless those are 0."""

    def __init__(
        self,
        code: Code,
        walk: _Walk,
        tile: Tile,
        panels: Panels | None,
        epilogue: Epilogue,
        sample: Index,
        source_rows: int = 0,
        result_rows: int = 0,
    ) -> None:
        self.code, self.walk, self.tile, self.panels, self.epilogue = code, walk, tile, panels, epilogue
        self.sample, self.source_rows, self.result_rows = sample, source_rows, result_rows
        kernel, problem = epilogue.kernel, walk.problem
        self.is_dense, self.axes = walk.kind == "row-wise", window_axes(code, problem.axes)
        self.groups, self.channels, self.filters = problem.constants(code)
        self.pixel_stride = self.groups * self.channels if self.is_dense else self.filters
        self.is_short = {each for each in uses(kernel.steps) if isinstance(each, str)} <= _SHORT_FUNCTIONS

    def rows(self, only: Index | None = None) -> None:
        code, (*outer, last) = self.code, self.axes
        extents = [axis.size for axis in outer[only is not None :]]
        for coordinates in code.nest([axis.letter for axis in outer[only is not None :]], extents, NO_UNROLL):
            place = coordinates if only is None else [only, *coordinates]
            windows = list(map(WindowAxis.window_of, outer, place))
            taps = list(map(AxisWindow.taps_inside, windows))
            row = ravel(self.sample, self._in_ring(place, "RESULT", self.result_rows), (axis.size for axis in outer))
            for number, phase in enumerate(last.reads.phases):
                for x, columns, is_inside in self._pieces(phase):
                    window = last.window(last.phase(as_index(number)), x)
                    across = between(0, len(phase.taps)) if is_inside else window.taps_inside()
                    pixel = code.let("first_pixel", row * last.size + phase.first + x * last.result_step)
                    self._pixels([*windows, window], [*taps, across], pixel, replace(self.tile, columns=columns))

    def _in_ring(self, place: Sequence[Index], side: str, rows: int) -> list[Index]:
        return [place[0] % self.code.constant(f"{side}_RING", rows), *place[1:]] if rows else [*place]

    def _pieces(self, phase: StridePhase) -> Iterator[tuple[Index, int, bool]]:
        """Along a row: the first result of a tile or of a single pixel, their number, and whether they need no test."""
        code, tiled, columns = self.code, self.walk.tiled(phase, self.tile), self.tile.columns
        is_whole = len(tiled) * columns == phase.results
        for x in code.loop("x", phase.results, columns if is_whole else 1, NO_UNROLL):
            is_tiled = all_of([x >= tiled.start, x < tiled.stop]) if tiled and not is_whole else as_index(int(is_whole))
            for is_inside in code.branches(is_tiled):
                yield x, columns if is_inside else 1, is_inside
                if is_inside and not is_whole and columns > 1:
                    code.line(f"{x} += {columns - 1};")

    def _pixels(self, windows: list[AxisWindow], taps: list[Range], pixel: Index, tile: Tile) -> None:
        """All filters of the tile's pixels."""
        code, last, vectors = self.code, self.axes[-1], self.code.constant("TILE_VECTORS", tile.vectors)
        count = code.constant("PANELS", ceil_div(self.walk.vectors, tile.vectors))
        columns = code.constant("TILE_COLUMNS", tile.columns) if tile.columns > 1 else as_index(1)
        for group, panel in code.nest(["group", "panel"], [self.groups, count], NO_UNROLL):
            sums = code.declare("held", "sums", size=f"[{columns}][{vectors}]")
            for j, v in code.nest("jv", [columns, vectors], UNROLL):
                code.line(f"{sums}[{j}][{v}] = hold(splat({'0' if self.panels else '-INFINITY'}));")
            for a, b, terms in self._runs(windows, taps, group, panel):
                unrolled = self.walk.unrolled(tile, taps[-1].length.value or 1)
                moves = [(each.start, as_index(each.term) * unrolled) for each in (a, b) if each]
                for _ in code.loop("k", terms, unrolled, NO_UNROLL, moves):
                    self._add_terms(sums, a, b, {"term": as_index(unrolled), "j": columns, "v": vectors})
            if not self.is_short:  # loops index a copy, so that the sums stay in registers
                sums = code.declare("held", "tile", size=f"[{columns}][{vectors}]")
                for j, v in code.nest("jv", [columns, vectors], UNROLL):
                    code.line(f"{sums}[{j}][{v}] = sums[{j}][{v}];")
            pragma = UNROLL if self.is_short else NO_UNROLL
            for v in code.loop("v", vectors, pragma=pragma):
                first = code.let("filter", (panel * vectors + v) * code.lanes)
                for _ in code.when(first < self.filters):
                    c, lanes = code.let("c", group * self.filters + first), code.lanes_at(first, self.filters)
                    for finish in self.epilogue.strip(code, c, code.let("lanes", lanes)):
                        for j in code.loop("j", columns, pragma=pragma):
                            finish(pixel + j * last.result_step, f"release({sums}[{j}][{v}])")

    def _runs(
        self, windows: list[AxisWindow], taps: list[Range], group: Index, panel: Index
    ) -> Iterator[tuple[Factor, Factor | None, Index]]:
        """Each evenly spaced run of terms: its inputs, its weights, and its length."""
        code, axes, across, adjoin = self.code, self.axes, taps[-1], self.walk.taps_adjoin
        first_channel = group * self.channels if self.is_dense else panel * self.tile.vectors * code.lanes
        for outer in code.nest([f"k{axis.letter}" for axis in axes], taps[:-1] if adjoin else taps, NO_UNROLL):
            tap = [*outer, across.begin][: len(axes)]
            seen = [window.source(each) - window.axis.padding for window, each in zip(windows, tap, strict=True)]
            seen = self._in_ring(seen, "SOURCE", self.source_rows)
            pixel = ravel(self.sample, seen, (axis.source_size for axis in axes))
            start = code.pointer("a", code["source"] + pixel * self.pixel_stride + first_channel)
            a = Factor(start, 1 if self.is_dense else self.pixel_stride, column=axes[-1].stride * self.pixel_stride)
            b = None
            if self.panels:
                cell = ravel(0, map(self._cell, windows, tap), (axis.kernel for axis in axes))
                b = self.panels.at(code, group * self.panels.count + panel, cell * self.channels)
                b = replace(b, start=code.pointer("b", b.start))
            yield a, b, across.length * self.channels if adjoin else self.channels

    def _cell(self, window: AxisWindow, tap: Index) -> Index:
        phases, number = window.axis.reads.phases, window.cell(tap)
        cells = [cell for phase in phases for cell in phase.taps]
        return number if self.is_dense else self.code.lookup(f"cell_{window.axis.letter}", cells, number)

    def _add_terms(self, sums: str, a: Factor, b: Factor | None, sizes: Sizes) -> None:
        """The unrolled loops go in the order in which the fewest factors wait in registers for their next use."""
        code, order = self.code, ["term", "v", "j"] if self.is_dense else ["v", "term", "j"]
        if self.is_dense and code.lanes.value == 1 and sizes["j"].low >= sizes["v"].low:
            order = ["term", "j", "v"]
        for numbers in code.nest(order, [sizes[name] for name in order], UNROLL):
            term, j, v = (numbers[order.index(name)] for name in sizes)
            total, at, lane = f"{sums}[{j}][{v}]", j * a.column + term * a.term, v * code.lanes
            if b is None:
                code.line(f"{total} = hold(max_or_nan(release({total}), {load(a.start + at + lane)}));")
            elif self.is_dense:
                code.call("ADD_SCALED", total, a.start[at], load(b.start + term * b.term + lane))
            else:
                code.call("ADD_PRODUCT", total, load(a.start + at + lane), load(b.start + term * b.term + lane))

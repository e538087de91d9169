"""Plans for a contraction: a matrix product of pixels by filters, whose left side is never stored.

The data gradient is the same product on the rotated kernel, once for each stride phase.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

from convgen.cpu import tiles
from convgen.cpu.epilogue import can_fold, write_epilogue
from convgen.cpu.fused import fused_jobs
from convgen.cpu.job import Job, helper
from convgen.cpu.machine import Setup, ceil_div
from convgen.cpu.padding import pad
from convgen.cpu.tiles import LOOP_CYCLES, Tile
from convgen.graph.fusion import Kernel
from convgen.graph.geometry import Phase, Sweep
from convgen.graph.primitives import Contract
from convgen.graph.tensor import Tensor, per_channel


@dataclass(frozen=True)
class Problem:
    """`depth` source channels give `filters` result channels, in each group."""

    rows: Sweep
    columns: Sweep
    groups: int
    depth: int
    filters: int

    @property
    def pixels(self) -> int:
        return self.rows.result_size * self.columns.result_size

    @property
    def weights(self) -> int:
        return _tap_count(self.rows) * _tap_count(self.columns) * self.groups * self.depth * self.filters

    @property
    def is_matrix_product(self) -> bool:
        """Whether each result reads just the same pixel of the source, so that samples and pixels are one axis."""
        return all(
            sweep.source_size == sweep.result_size
            and sweep.stride == 1
            and sweep.phases == (Phase(0, sweep.result_size, (0,), 0),)
            for sweep in (self.rows, self.columns)
        )

    @property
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
        plain = self.taps_adjoin and self.columns.result_step == 1
        return tiles.folds(self.columns.result_size, self.filters, setup) if plain else [1]

    def wanted_samples(self, setup: Setup) -> int:
        """Enough pixels to pay for bringing the weights into the first cache."""
        pixels = 64 if self.weights <= setup.l2_reals // 2 else 256
        return min(ceil_div(pixels, self.pixels), setup.task_samples)


def _tap_count(sweep: Sweep) -> int:
    return sum(len(phase.taps) for phase in sweep.phases)


@dataclass(frozen=True)
class Plan:
    tile: Tile
    fold: int
    cycles: float  # per sample


@cache
def candidates(problem: Problem, foldable: bool, setup: Setup) -> list[Plan]:
    plans = []
    for fold in problem.folds(setup) if foldable else [1]:
        folded = problem.folded(fold)
        samples = 1
        height, width = (max(phase.results for phase in sweep.phases) for sweep in (folded.rows, folded.columns))
        if folded.is_matrix_product:
            samples = problem.wanted_samples(setup)
            height, width = 1, samples * folded.pixels
        # Folded weights are laid out one by one, for each batch.
        packing = 2 * folded.weights / setup.options.batch if fold > 1 else 0
        for tile in tiles.tiles(height, width, folded.filters, setup):
            plans.append(Plan(tile, fold, _cycles(folded, tile, samples, setup) + packing))
    return tiles.best_of_each_kind(plans, lambda p: (p.fold, p.tile.vectors, p.tile.rows > 1), lambda p: p.cycles)


def _cycles(problem: Problem, tile: Tile, samples: int, setup: Setup) -> float:
    panel_width = tile.vectors * setup.lanes
    panel = problem.weights // (problem.groups * problem.filters) * panel_width
    step = tile.step_cycles(setup, panel <= setup.l1_reals * 3 // 4)
    if panel > setup.l2_reals * 3 // 4:
        step += tile.vectors * setup.machine.vector_bytes / 16
    if problem.is_matrix_product:
        cycles = (
            ceil_div(samples * problem.pixels, tile.columns) * (problem.depth * step + tile.ending_cycles) / samples
        )
    else:
        bands, kernel_rows = _bands(problem.rows, tile.rows)
        cycles = 0
        for phase in problem.columns.phases:
            loops = 1 if problem.taps_adjoin else len(phase.taps)
            row = len(phase.taps) * problem.depth * step + loops * LOOP_CYCLES
            cycles += ceil_div(phase.results, tile.columns) * (kernel_rows * row + bands * tile.ending_cycles)
    return problem.groups * ceil_div(problem.filters, panel_width) * cycles


@cache
def _bands(rows: Sweep, tile_rows: int) -> tuple[int, int]:
    """How many rows of tiles there are, and how many kernel rows they visit between them."""
    bands = visits = 0
    for phase in rows.phases:
        for y in range(0, phase.results, tile_rows):
            low = phase.origin + y * rows.stride
            high = low + (min(tile_rows, phase.results - y) - 1) * rows.stride
            last = min(len(phase.taps), ceil_div(rows.source_size - low, rows.tap_step))
            bands += 1
            visits += max(0, last - max(0, ceil_div(-high, rows.tap_step)))
    return bands, visits


def plan_convolution(kernel: Kernel, op: Contract, setup: Setup) -> list[Job]:
    assert kernel.head
    rows, columns = op.window.rows.sweep(op.transposed), op.window.columns.sweep(op.transposed)
    depth, filters = op.source.shape.channels // op.groups, kernel.domain.channels // op.groups
    original = Problem(rows, columns, op.groups, depth, filters)
    plan = tiles.choose(candidates(original, can_fold(kernel), setup))
    problem, tile = original.folded(plan.fold), plan.tile

    weights, constants, packing = _pack(kernel.head, op, original, plan, setup)
    source, padding = pad(op.source, rows, columns, kernel.head)
    constants |= {**tile.constants, "PIXEL_PITCH": source.shape.channels}
    notes = [tile.describe("pixels", setup)]
    if plan.fold > 1:
        notes.append(f"{plan.fold} neighbouring pixels count as one, with a wider kernel, to fill the lanes.")
    overread = (tile.columns - 1) * problem.columns.stride * source.shape.channels
    values: dict[str, object] = {}
    if problem.is_matrix_product:
        template = "matrix_product"
        constants["PIXELS"] = problem.pixels
    else:
        template = "convolution"
        constants |= _window_constants(problem, tile, source)
        values = {"rows": _phases(rows), "columns": _phases(problem.columns), "taps_adjoin": problem.taps_adjoin}
        overread += (tile.rows - 1) * rows.stride * constants["ROW_PITCH"]
    epilogue = write_epilogue(kernel, setup, plan.fold)
    reads = {"source": source, "weights": weights}
    wanted = original.wanted_samples(setup)
    jobs = fused_jobs(
        kernel, epilogue, template, constants, reads, values, notes, wanted_samples=wanted, overread=overread
    )
    return packing + padding + jobs


def _window_constants(problem: Problem, tile: Tile, source: Tensor) -> dict[str, int]:
    rows, columns = problem.rows, problem.columns
    return {
        "ROW_PITCH": source.shape.width * source.shape.channels,
        "SAMPLE_PITCH": source.shape.size,
        "SOURCE_HEIGHT": rows.source_size,
        "HALO": rows.halo[0],
        "HEIGHT": rows.result_size,
        "WIDTH": columns.result_size,
        "BANDS": ceil_div(rows.phases[0].results, tile.rows),
        "KERNEL_WIDTH": _tap_count(columns),
        **{
            f"{axis}_{name}": value
            for axis, sweep in (("ROW", rows), ("COLUMN", columns))
            for name, value in (
                ("PHASES", len(sweep.phases)),
                ("STEP", sweep.result_step),
                ("STRIDE", sweep.stride),
                ("TAP_STEP", sweep.tap_step),
            )
        },
    }


def _phases(sweep: Sweep) -> list[dict[str, int]]:
    """Packed weights hold each phase's taps together, in the order of their use."""
    table, first_tap = [], 0
    for phase in sweep.phases:
        taps, origin = len(phase.taps), phase.origin + sweep.halo[0]
        table.append(
            {"first": phase.first, "results": phase.results, "first_tap": first_tap, "taps": taps, "origin": origin}
        )
        first_tap += taps
    return table


def _pack(
    head: Tensor, op: Contract, problem: Problem, plan: Plan, setup: Setup
) -> tuple[Tensor, dict[str, int], list[Job]]:
    """Lays the weights out as one contiguous panel for each tile's filters, in the order that it reads them."""
    folded = problem.folded(plan.fold)
    panel_width = plan.tile.vectors * setup.lanes
    panels = ceil_div(folded.filters, panel_width)
    constants = {"GROUPS": problem.groups, "DEPTH": problem.depth, "FILTERS": folded.filters, "PANELS": panels}
    constants["PANEL_WIDTH"] = panel_width
    as_stored = not op.transposed and plan.fold == 1 and problem.groups == 1
    rarely_read = setup.task_samples * problem.pixels <= 8 * plan.tile.rows * plan.tile.columns
    if as_stored and (rarely_read or problem.filters == panel_width):
        return op.weights, constants | {"PANEL_PITCH": panel_width, "WEIGHT_PITCH": problem.filters}, []

    row_taps, column_taps = ([k for phase in s.phases for k in phase.taps] for s in (problem.rows, problem.columns))
    taps = [ky * op.window.columns.kernel + kx for ky in row_taps for kx in column_taps]
    constants["PANEL_PITCH"] = len(row_taps) * _tap_count(folded.columns) * problem.depth * panel_width
    packed = helper(head, "panels", per_channel(problem.groups * panels * constants["PANEL_PITCH"]))
    if plan.fold > 1:
        template, action = "pack_folded", "Spreads the weights over the widened kernel"
        own = {
            "FOLD": plan.fold,
            "FILTERS": problem.filters,
            "STRIDE": problem.columns.stride,
            "KERNEL_HEIGHT": len(row_taps),
            "KERNEL_WIDTH": len(column_taps),
            "FOLDED_WIDTH": _tap_count(folded.columns),
            "DEPTH_STEP": 1 if op.transposed else problem.filters,
            "FILTER_STEP": problem.depth if op.transposed else 1,
        }
    elif op.transposed:
        template, action = "pack_transposed", "Rotates the kernel and swaps channels with filters"
        own = {"TAPS": len(taps), "BLOCKS": ceil_div(problem.filters, setup.lanes)}
    else:
        template, action = "pack", "Copies the weights"
        own = {"TAPS": len(taps)}
    job = Job(
        f"{head.origin.name}_{template}",
        [f"{action}, into panels of {panel_width} filters."],
        template,
        constants | own,
        {"weights": op.weights},
        {"packed": packed},
        {"plan": {"taps": taps or [0]}},
        prepares=True,
    )
    return packed, constants | {"WEIGHT_PITCH": panel_width}, [job]

"""Direct plans for a contraction: a matrix product of pixels by filters, whose left side is never stored.

The data gradient is the same product on the rotated kernel, once for each stride phase.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.conv_shape import Problem
from convgen.backends.cpu.kernels.epilogue import write_epilogue
from convgen.backends.cpu.kernels.fused import fused_jobs
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.kernels.packing import pack
from convgen.backends.cpu.kernels.padding import pad
from convgen.backends.cpu.kernels.tiles import LOOP_CYCLES, Tile
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.geometry import AxisReads
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv
from convgen.graph.tensor import Tensor

_TILES_TO_SHARE = 4  # for each thread; fewer divide unevenly


@dataclass(frozen=True)
class Plan:
    tile: Tile
    fold: int
    cycles: float  # per sample


@cache
def candidates(problem: Problem, foldable: bool, transposed: bool, setup: Setup) -> list[Plan]:
    plans = []
    for fold in problem.folds(setup) if foldable else [1]:
        folded = problem.folded(fold)
        samples = 1
        height, width = (max(phase.results for phase in sweep.phases) for sweep in (folded.rows, folded.columns))
        if folded.is_matrix_product:
            samples = problem.wanted_samples(setup)
            height, width = 1, samples * folded.pixels
        # Folded weights are laid out one by one, for each batch.
        packing = 2 * folded.weights * setup.packing_share if fold > 1 else 0
        if transposed and problem.is_matrix_product and not setup.reuses_weights:  # its rival needs no packing
            packing += tiles.TRANSPOSE_CYCLES * problem.weights / setup.lanes / setup.task_samples
        streaming = tiles.streaming_cycles(folded.weights, setup) / problem.wanted_samples(setup)
        for tile in tiles.tiles(height, width, folded.filters, setup):
            cycles = tiles.overlapped(_cycles(folded, tile, samples, setup), streaming)
            plans.append(Plan(tile, fold, cycles + packing))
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
def _bands(rows: AxisReads, tile_rows: int) -> tuple[int, int]:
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


def jobs(kernel: Kernel, op: Conv, original: Problem, plan: Plan, setup: Setup) -> list[Job]:
    assert kernel.head
    rows, columns = original.rows, original.columns
    problem, tile = original.folded(plan.fold), plan.tile

    visits = setup.task_samples * problem.pixels / (tile.rows * tile.columns)
    rarely_read = visits <= 8 and not setup.reuses_weights
    weights, constants, packing = pack(
        kernel.head, op, original, tile.vectors * setup.lanes, setup, plan.fold, rarely_read
    )
    source, padding = pad(op.source, rows, columns, kernel.head)
    constants |= {**tile.constants, "PIXEL_PITCH": source.shape.channels}
    notes = [tile.describe("pixels", setup)]
    if plan.fold > 1:
        notes.append(f"{plan.fold} neighbouring pixels count as one, with a wider kernel, to fill the lanes.")
    overread = (tile.columns - 1) * problem.columns.stride * source.shape.channels
    values: dict[str, object] = {}
    lookahead = (
        tile.columns if problem.is_matrix_product else tile.rows * rows.result_step * problem.columns.result_size
    )
    if problem.is_matrix_product:
        template = "matrix_product"
        constants["PIXELS"] = problem.pixels
    else:
        template = "convolution"
        constants |= _window_constants(problem, tile, source)
        constants |= tiles.segments(problem.columns.phases[0].results, source.shape.channels, setup, tile.columns)
        values = {"rows": _phases(rows), "columns": _phases(problem.columns), "taps_adjoin": problem.taps_adjoin}
        values["skips_columns"] = max(columns.halo) > (tile.columns - 1) * problem.columns.stride
        values["confines_nan"] = plan.fold > 1 and not kernel.origin.backward
        constants |= {"OWN_FILTERS": original.filters, "OWN_TAPS": original.kernel_width, "OWN_STRIDE": columns.stride}
        overread += (tile.rows - 1) * rows.stride * constants["ROW_PITCH"]
    values["block"] = _block(problem, tile, constants, source, setup)
    epilogue = write_epilogue(kernel, setup, plan.fold, lookahead)
    reads = {"source": source, "weights": weights}
    wanted = original.wanted_samples(setup)
    main = fused_jobs(
        kernel, epilogue, template, constants, reads, values, notes, wanted_samples=wanted, overread=overread
    )
    return packing + padding + main


def _block(problem: Problem, tile: Tile, constants: dict[str, int], source: Tensor, setup: Setup) -> int:
    """How many pieces of the map to take through all panels together, or 0 to take each panel over the whole map.

    Threads that share the panels all read the whole source, and those that share the pixels all the weights.
    """
    batch, results = setup.options.batch, problem.groups * problem.filters
    size = source.shape.size + problem.pixels * results
    is_large = size > setup.l2_reals // 2 and problem.weights <= setup.l2_reals // 3
    has_many_tiles = batch * problem.pixels >= _TILES_TO_SHARE * tile.rows * tile.columns * setup.options.threads
    is_shared = not setup.splits_samples and has_many_tiles and problem.weights < 2 * batch * source.shape.size
    if results <= tile.vectors * setup.lanes or not (is_large or is_shared):
        return 0
    if problem.is_matrix_product:
        pieces = ceil_div(problem.pixels, tile.columns)
    else:
        pieces = constants["ROW_PHASES"] * constants["BANDS"] * constants["SEGMENTS"] * problem.groups
    return ceil_div(pieces * 2 * setup.l1_reals, size) if is_large else pieces * batch


def _window_constants(problem: Problem, tile: Tile, source: Tensor) -> dict[str, int]:
    rows, columns = problem.rows, problem.columns
    return {
        "ROW_PITCH": source.shape.width * source.shape.channels,
        "SAMPLE_PITCH": source.shape.size,
        "SOURCE_HEIGHT": rows.source_size,
        "SOURCE_WIDTH": columns.source_size,
        "HEIGHT": rows.result_size,
        "WIDTH": columns.result_size,
        "BANDS": ceil_div(rows.phases[0].results, tile.rows),
        "KERNEL_WIDTH": problem.kernel_width,
        **{
            f"{axis}_{name}": value
            for axis, sweep in (("ROW", rows), ("COLUMN", columns))
            for name, value in (
                ("PHASES", len(sweep.phases)),
                ("HALO", sweep.halo[0]),
                ("STEP", sweep.result_step),
                ("STRIDE", sweep.stride),
                ("TAP_STEP", sweep.tap_step),
            )
        },
    }


def _phases(sweep: AxisReads) -> list[dict[str, int]]:
    """Packed weights hold each phase's taps together, in the order of their use."""
    table, first_tap = [], 0
    for phase in sweep.phases:
        taps, origin = len(phase.taps), phase.origin + sweep.halo[0]
        table.append(
            {"first": phase.first, "results": phase.results, "first_tap": first_tap, "taps": taps, "origin": origin}
        )
        first_tap += taps
    return table

"""Plans for a convolution or its transpose as an implicit matrix product: one for each tile."""

from dataclasses import dataclass, replace
from functools import partial
from math import gcd

from convgen.backends.cuda.kernels.epilogue import Epilogue, Load, plan_epilogue
from convgen.backends.cuda.kernels.plan import (
    Call,
    CudaOptions,
    LaunchPlan,
    Layer,
    Signature,
    divide_up,
    grid_over,
    per_axis,
    vector_width,
)
from convgen.backends.cuda.kernels.reductions import Parts, Reducer
from convgen.backends.cuda.kernels.tile_costs import Work, rounding_cycles
from convgen.backends.cuda.kernels.tiles import Bounds, Side, Tile, add_factors, min_blocks, tiled_call, tiles
from convgen.graph.geometry import Axis
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv
from convgen.runtime.cuda.module import Grid

_CACHED_COLUMNS = 64  # wider tiles do enough with each window to read it from the L2 cache for every tap
_MOST_REUSE = 4  # that the L1 cache is trusted with
_ROWS_AHEAD = 4  # keeps enough bytes in flight to fill the memory bus


@dataclass(frozen=True)
class Phases:
    """One axis of a transposed convolution. Each phase is given as many results as the first has, and masks."""

    results: int
    source_step: int
    kernel_step: int  # backwards through the kernel
    table: tuple[tuple[int, int, int], ...]  # each phase's origin, number of taps and first tap

    @staticmethod
    def of(axis: Axis) -> "Phases":
        sweep = axis.reads(transposed=True)
        table = tuple((phase.origin, len(phase.taps), max(phase.taps, default=0)) for phase in sweep.phases)
        return Phases(sweep.phases[0].results, sweep.tap_step, axis.stride // gcd(axis.stride, axis.dilation), table)

    @property
    def most_taps(self) -> int:
        """Any other phase has one fewer, or none."""
        return max(1, *(taps for _, taps, _ in self.table))


@dataclass(frozen=True)
class EarlyLoads:
    """Those of an epilogue's loads that a thread makes once for its channels, or `ahead` rows at a time."""

    by_channel: list[Load]
    by_element: list[Load]
    ahead: int

    @staticmethod
    def taken_from(epilogue: Epilogue, tile: Tile) -> tuple["EarlyLoads", Epilogue]:
        by_channel, by_element = epilogue.loads_at("channel"), epilogue.loads_at("at")
        rest = [load for load in epilogue.loads if load not in by_channel + by_element]
        rows_each = tile.rows * tile.columns // (epilogue.width * tile.threads)
        ahead = min(rows_each, _ROWS_AHEAD if len(by_element) <= _ROWS_AHEAD else _ROWS_AHEAD // 2)
        return EarlyLoads(by_channel, by_element, ahead), replace(epilogue, loads=rest)


class _Problem:
    """For each group and stride phase: (samples x `cells`) by (`taps` x `inputs`), times that by `outputs`."""

    def __init__(self, kernel: Kernel, op: Conv, options: CudaOptions) -> None:
        self.kernel, self.op, self.options = kernel, op, options
        self.inputs = op.source.shape.channels // op.groups
        self.outputs = kernel.domain.channels // op.groups
        rows, columns = (axis.reads(op.transposed) for axis in (op.window.rows, op.window.columns))
        self.phases = len(rows.phases) * len(columns.phases)
        self.cells = rows.phases[0].results * columns.phases[0].results
        self.taps = op.window.taps / self.phases  # the mean over phases
        self.reuse = max(1, min(_MOST_REUSE, self.taps / (rows.stride * columns.stride)))
        self.bounds = Bounds.of(op.window, op.transposed)

    def sides(self, tile: Tile) -> tuple[Side, Side]:
        is_cached = tile.columns <= _CACHED_COLUMNS and not tile.halo
        windows = Side(tile.run(self.inputs), self.reuse if is_cached else 1, self.bounds)
        return windows, Side(tile.run(self.inputs if self.op.transposed else self.outputs))

    def grid(self, tile: Tile) -> Grid:
        copies = self.phases * self.op.groups * divide_up(self.outputs, tile.columns)
        return grid_over(self.kernel.domain, self.cells, tile.rows, copies)

    def cycles(self, tile: Tile) -> float:
        batch = self.options.batch
        filled = self.outputs / (divide_up(self.outputs, tile.columns) * tile.columns)
        work = Work(tile, *self.sides(tile), self.grid(tile).blocks(batch), round(self.taps * self.inputs), filled)
        return work.cycles(self.options) + rounding_cycles(tile, batch, self.op.source, self.op.weights)

    def calls(self, tile: Tile) -> list[Call]:
        op, domain, grid, options = self.op, self.kernel.domain, self.grid(tile), self.options
        signature = Signature()
        rounding = add_factors(signature, tile.multiplier, options.batch, source=op.source, weights=op.weights)
        reducer = Reducer(signature, options.batch, Parts(domain.channels, self.phases, grid))
        width = vector_width(self.outputs, options.precision)
        epilogue = plan_epilogue(self.kernel, signature, reducer, options.precision, width)
        early, epilogue = EarlyLoads.taken_from(epilogue, tile)
        axes = op.window.rows, op.window.columns
        phases, phase_names = per_axis("phases", *map(Phases.of, axes)) if op.transposed else ({}, [])
        values = {
            "layer": Layer.of(op, domain),
            "domain": domain,
            "phases": phases,
            "phase_names": phase_names,
            "early": early,
            "epilogue": epilogue,
        }
        note = f"A matrix product of pixels by channels, in {grid.blocks(options.batch)} tiles for a full batch."
        call = tiled_call("implicit_gemm", values, tile, signature, grid, note, *self.sides(tile))
        return [*rounding, call, *reducer.merge_calls()]


def implicit_gemm_plans(kernel: Kernel, op: Conv, options: CudaOptions) -> list[LaunchPlan]:
    problem = _Problem(kernel, op, options)
    with_halos = (tile.with_halo(op.window, problem.inputs) for tile in tiles(options))
    fitting = [*tiles(options), *(tile for tile in with_halos if tile and tile.footprint <= options.shared_bytes)]
    usable = [tile for tile in fitting if min_blocks(tile, *problem.sides(tile))]
    return [LaunchPlan(f"tile {tile}", problem.cycles(tile), partial(problem.calls, tile)) for tile in usable]

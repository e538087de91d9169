"""Plans for a weight gradient. Its sum over the batch is long and its result small, so blocks split the sum."""

from functools import partial

from convgen.cuda.plan import BUSY_BLOCKS, Call, Plan, Signature, batch_total, divide_up, grid_over
from convgen.cuda.reductions import Reducer, split, spread
from convgen.cuda.tiles import LAUNCH_CYCLES, Tile, direct_cycles, tiles
from convgen.graph.primitives import WeightGradient
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda_module import Grid
from convgen.runtime.engine import BuildOptions

_FEWEST_ROUNDS = 8  # of a tile's depth in one block; with fewer, writing its partial sums costs more than making them
_MOST_TAPS = 9  # sums that one thread of the direct loop keeps in registers
_FEWEST_PIXELS = 16  # for that thread, since each of its sums must then be merged
_MERGE_PRODUCTS = 6  # what that merge costs, in products


class _Problem:
    """For each group: (taps x `inputs`) by `pixels`, times `pixels` by `outputs`."""

    def __init__(self, result: Tensor, op: WeightGradient, batch: int) -> None:
        self.result, self.op, self.batch = result, op, batch
        self.inputs = op.image.shape.channels // op.groups
        self.outputs = op.windows.shape.channels // op.groups
        self.pixels = batch_total(op.windows.shape, op.windows.shape.pixels, batch)

    def direct(self) -> Plan:
        tap_tiles = divide_up(self.op.window.taps, _MOST_TAPS)
        taps_each = divide_up(self.op.window.taps, tap_tiles)
        work = spread(self.pixels, self.inputs * self.op.windows.shape.channels, tap_tiles, _FEWEST_PIXELS)
        grid = self._grid(work.span, tap_tiles * work.column_tiles)
        chain = (work.turns + _MERGE_PRODUCTS) * taps_each
        cycles = direct_cycles(grid.blocks(self.batch) * work.threads * chain, chain)
        values = {"work": work, "tap_tiles": tap_tiles, "taps_each": taps_each}
        note = f"Each thread sums {taps_each} of the taps for one pair of channels."
        calls = partial(self._calls, "weight_gradient_direct", values, grid, work.threads, note)
        return Plan("direct", cycles + self._merge_cycles(grid), calls)

    def tiled(self, tile: Tile) -> Plan:
        row_tiles = divide_up(self.op.window.taps * self.inputs, tile.rows)
        copies = self.op.groups * row_tiles * divide_up(self.outputs, tile.columns)
        rounds = divide_up(self.pixels, tile.depth)
        span = tile.depth * min(rounds, max(_FEWEST_ROUNDS, divide_up(rounds, divide_up(BUSY_BLOCKS, copies))))
        grid = self._grid(span, copies)
        values = {"tile": tile, "row_tiles": row_tiles, "span": span}
        note = f"A matrix product of taps and inputs by filters, in tiles of {tile}. A block sums {span} pixels."
        calls = partial(self._calls, "weight_gradient", values, grid, tile.threads, note)
        return Plan(f"tile {tile}", tile.cycles(grid.blocks(self.batch), span) + self._merge_cycles(grid), calls)

    def _grid(self, span: int, copies: int) -> Grid:
        return grid_over(self.op.windows.shape, self.op.windows.shape.pixels, span, copies)

    def _merge_cycles(self, grid: Grid) -> float:
        parts = grid.tiles(self.batch)
        return LAUNCH_CYCLES + direct_cycles(parts * self.result.shape.size, 1) if parts > 1 else 0

    def _calls(self, template: str, values: dict[str, object], grid: Grid, threads: int, note: str) -> list[Call]:
        signature = Signature()
        signature.add("const real*", "image", self.op.image)
        signature.add("const real*", "windows", self.op.windows)
        grid, parts = split(grid, self.result.shape.size, self.batch)
        reducer = Reducer(signature, self.batch, parts)
        ((pointer, member),) = reducer.gather("sum", "", [self.result]).stores
        values = values | {"op": self.op, "domain": self.op.windows.shape, "pointer": pointer, "member": member}
        return [Call(template, values, signature.parameters(), grid, threads, note), *reducer.merge_calls()]


def weight_gradient_plans(result: Tensor, op: WeightGradient, options: BuildOptions) -> list[Plan]:
    problem = _Problem(result, op, options.batch)
    return [problem.direct(), *map(problem.tiled, tiles(options.precision))]

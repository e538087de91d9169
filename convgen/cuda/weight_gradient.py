"""Plans for a weight gradient as a matrix product.

Its sum over the batch is long and its result small, so blocks split the sum, and a second launch adds their parts in a
fixed order.
"""

from functools import partial

from convgen.cuda.plan import (
    Call,
    CudaOptions,
    Plan,
    Signature,
    batch_total,
    divide_up,
    grid_over,
    pack_width,
)
from convgen.cuda.reductions import Reducer, split
from convgen.cuda.tile_costs import Work, merge_cycles, multiprocessors, rounding_cycles
from convgen.cuda.tiles import Bounds, Side, Tile, add_factors, resident, tiles
from convgen.graph.primitives import WeightGradient
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda_module import Grid

_LOADS = (0.25, 0.5, 1, 2, 3, 4, 6, 8)  # blocks to each multiprocessor that a split may aim at


class _Problem:
    """For each group: `weights` by `pixels`, times `pixels` by `outputs`."""

    def __init__(self, result: Tensor, op: WeightGradient, options: CudaOptions) -> None:
        self.result, self.op, self.options = result, op, options
        self.inputs = op.image.shape.channels // op.groups
        self.outputs = op.windows.shape.channels // op.groups
        self.weights = op.window.taps * self.inputs
        self.pixels = batch_total(op.windows.shape, op.windows.shape.pixels, options.batch)
        self.bounds = Bounds.of(op.window)

    def sides(self, tile: Tile) -> tuple[Side, Side]:
        columns = self.op.window.columns
        reuse = max(1, min(tile.rows / self.inputs, columns.kernel / columns.stride))  # by a row of the tile's taps
        return Side(True, tile.run(self.inputs), reuse, self.bounds), Side(True, tile.run(self.outputs))

    def plan(self, tile: Tile) -> Plan:
        copies = self.op.groups * divide_up(self.weights, tile.rows) * divide_up(self.outputs, tile.columns)
        splits = {1, *(max(1, int(load * multiprocessors(self.options) / copies)) for load in _LOADS)}
        spans = {tile.depth * divide_up(self.pixels, tile.depth * parts) for parts in splits}
        grids = [grid_over(self.op.windows.shape, self.op.windows.shape.pixels, span, copies) for span in spans]
        cycles, grid = min((self._cycles(tile, grid), grid) for grid in grids)
        cycles += rounding_cycles(tile, self.options.batch, self.op.image, self.op.windows)
        return Plan(f"tile {tile}", cycles, partial(self._calls, tile, grid))

    def _cycles(self, tile: Tile, grid: Grid) -> float:
        batch, size = self.options.batch, self.result.shape.size
        filled = size / (grid.copies * tile.rows * tile.columns)
        work = Work(tile, *self.sides(tile), grid.blocks(batch), grid.per_tile, filled)
        return work.cycles(self.options) + merge_cycles(tile, grid.tiles(batch), size)

    def _calls(self, tile: Tile, grid: Grid) -> list[Call]:
        op, batch, span = self.op, self.options.batch, grid.per_tile
        signature = Signature()
        rounding = add_factors(signature, tile.unit, batch, image=op.image, windows=op.windows)
        grid, parts = split(grid, self.result.shape.size, batch)
        reducer = Reducer(signature, batch, parts)
        ((pointer, member),) = reducer.gather("sum", "", [self.result]).stores
        left, right = self.sides(tile)
        values = {
            "op": op,
            "domain": op.windows.shape,
            "tile": tile,
            "left": left,
            "right": right,
            "span": span,
            "width": pack_width(self.outputs, self.options.precision),
            "pointer": pointer,
            "member": member,
        }
        note = f"A matrix product of taps and inputs by filters, in {tile} tiles. A block sums {span} pixels."
        parameters = signature.parameters()
        call = Call(
            "weight_gradient",
            values,
            parameters,
            grid,
            tile.threads,
            note,
            tile.shared_bytes,
            resident(tile, left, right),
        )
        return [*rounding, call, *reducer.merge_calls()]


def weight_gradient_plans(result: Tensor, op: WeightGradient, options: CudaOptions) -> list[Plan]:
    problem = _Problem(result, op, options)
    return [problem.plan(tile) for tile in tiles(options) if resident(tile, *problem.sides(tile))]

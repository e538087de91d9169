"""Plans for a convolution or its transpose: an implicit matrix product for each tile, and the direct loop."""

from dataclasses import dataclass
from functools import partial
from math import gcd

from convgen.cuda.elementwise import elementwise_calls
from convgen.cuda.epilogue import plan_epilogue
from convgen.cuda.plan import Call, Plan, Signature, batch_total, divide_up, grid_over
from convgen.cuda.reductions import Parts, Reducer
from convgen.cuda.tiles import Tile, direct_cycles, tiles
from convgen.graph.fusion import Kernel
from convgen.graph.geometry import Axis
from convgen.graph.primitives import Contract
from convgen.runtime.cuda_module import Grid
from convgen.runtime.engine import BuildOptions

_SECTOR = 8  # elements; lanes that read further apart than this share no memory transaction


@dataclass(frozen=True)
class Phases:
    """One axis of a transposed convolution. Each phase is given as many results as the first has, and masks."""

    results: int
    tap_step: int  # in the source
    kernel_step: int  # backwards through the kernel
    table: tuple[tuple[int, int, int], ...]  # each phase's origin, number of taps and first tap

    @staticmethod
    def of(axis: Axis) -> "Phases":
        sweep = axis.sweep(transposed=True)
        table = tuple((phase.origin, len(phase.taps), max(phase.taps, default=0)) for phase in sweep.phases)
        return Phases(sweep.phases[0].results, sweep.tap_step, axis.stride // gcd(axis.stride, axis.dilation), table)


class _Problem:
    """For each group and stride phase: (samples x `cells`) by `depth`, times `depth` by `outputs`."""

    def __init__(self, kernel: Kernel, op: Contract, options: BuildOptions) -> None:
        self.kernel, self.op, self.options = kernel, op, options
        self.inputs = op.source.shape.channels // op.groups
        self.outputs = kernel.domain.channels // op.groups
        rows, columns = (axis.sweep(op.transposed).phases for axis in (op.window.rows, op.window.columns))
        self.phases = len(rows) * len(columns)
        self.cells = rows[0].results * columns[0].results
        self.depth = divide_up(op.window.taps, self.phases) * self.inputs  # the mean over phases

    def grid(self, tile: Tile) -> Grid:
        copies = self.phases * self.op.groups * divide_up(self.outputs, tile.columns)
        return grid_over(self.kernel.domain, self.cells, tile.rows, copies)

    def tiled_calls(self, tile: Tile) -> list[Call]:
        op, domain, grid = self.op, self.kernel.domain, self.grid(tile)
        signature = Signature()
        signature.add("const real*", "source", op.source)
        signature.add("const real*", "weights", op.weights)
        reducer = Reducer(signature, self.options.batch, Parts(domain.channels, self.phases, grid))
        values = {
            "op": op,
            "domain": domain,
            "tile": tile,
            "epilogue": plan_epilogue(self.kernel, signature, reducer, self.options.precision),
        }
        if op.transposed:
            values["phases"] = {"ROW": Phases.of(op.window.rows), "COLUMN": Phases.of(op.window.columns)}
        template = "contract_transposed" if op.transposed else "contract"
        note = (
            f"A matrix product of pixels by channels, in tiles of {tile}: "
            f"{grid.blocks(self.options.batch)} for a full batch."
        )
        return [Call(template, values, signature.parameters(), grid, tile.threads, note), *reducer.merge_calls()]


def contract_plans(kernel: Kernel, op: Contract, options: BuildOptions) -> list[Plan]:
    problem = _Problem(kernel, op, options)
    products = batch_total(kernel.domain, kernel.domain.size, options.batch) * problem.depth
    scatter = min(_SECTOR, problem.inputs) if op.transposed or op.groups > 1 else 1
    direct = Plan(
        "direct", direct_cycles(products, problem.depth, scatter), partial(elementwise_calls, kernel, options)
    )
    return [
        direct,
        *(
            Plan(
                f"tile {tile}",
                tile.cycles(problem.grid(tile).blocks(options.batch), problem.depth),
                partial(problem.tiled_calls, tile),
            )
            for tile in tiles(options.precision)
        ),
    ]

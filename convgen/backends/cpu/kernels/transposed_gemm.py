"""A plan for the data gradient of a dense or 1x1 layer with many weights and few pixels.

The direct plan has its vectors along the results' channels, so it first transposes all the weights. Here they run
along the pixels, and the much smaller operand and result are transposed instead.
"""

from dataclasses import dataclass, replace

from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.conv_shape import Problem
from convgen.backends.cpu.kernels.epilogue import write_epilogue
from convgen.backends.cpu.kernels.fused import fused_jobs
from convgen.backends.cpu.kernels.job import Job, private
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv

_MOST_VECTORS = 4  # of pixels that share one pass over the weights


@dataclass(frozen=True)
class Plan:
    vectors: int
    cycles: float  # per sample


def candidates(problem: Problem, op: Conv, setup: Setup) -> list[Plan]:
    if not op.transposed or not problem.is_matrix_product or problem.groups > 1 or setup.reuses_weights:
        return []
    lanes, samples = setup.lanes, setup.task_samples if setup.splits_samples else setup.options.batch
    vectors, blocks = ceil_div(samples * problem.pixels, lanes), ceil_div(problem.filters, lanes)
    tile = tiles.Tile(1, lanes, 1)
    arithmetic = vectors * blocks * (problem.depth * tile.step_cycles(setup) + tile.ending_cycles)
    streaming = ceil_div(vectors, _MOST_VECTORS) * tiles.streaming_cycles(problem.weights, setup)
    transposing = tiles.TRANSPOSE_CYCLES * vectors * (problem.depth + problem.filters)
    return [Plan(min(vectors, _MOST_VECTORS), (tiles.overlapped(arithmetic, streaming) + transposing) / samples)]


def jobs(kernel: Kernel, op: Conv, problem: Problem, plan: Plan, setup: Setup) -> list[Job]:
    block = plan.vectors * setup.lanes
    constants = {"PIXELS": problem.pixels, "DEPTH": problem.depth, "FILTERS": problem.filters, "BLOCK": block}
    constants |= tiles.Tile(1, min(setup.lanes, problem.filters), 1).constants
    notes = ["Vectors run along the pixels, so that the weights are read as they lie."]
    reads, wanted = (
        {"source": op.source, "weights": op.weights},
        min(ceil_div(block, problem.pixels), setup.task_samples),
    )
    epilogue = write_epilogue(kernel, setup, lookahead=block)
    main, *finishers = fused_jobs(kernel, epilogue, "sideways", constants, reads, {}, notes, wanted_samples=wanted)
    turned = private(kernel.members[0], "turned", block * problem.depth)
    return [replace(main, writes={**main.writes, "turned": turned}), *finishers]

"""Plans for both gradients of a convolution that feeds a max-pool.

Only each window's winner has a gradient, so these visit the winners and never build the gradient of
the whole map. Winners differ by filter, so the vectors run along the image's channels instead.
"""

from dataclasses import dataclass, replace
from typing import TypeAlias

from convgen.codegen.names import kernel_name, kernel_summary
from convgen.cpu.epilogue import write_epilogue
from convgen.cpu.fused import fused_jobs
from convgen.cpu.job import Job, per_task, private
from convgen.cpu.machine import Setup, ceil_div
from convgen.cpu.packing import pack
from convgen.cpu.padding import pad
from convgen.cpu.problem import Problem
from convgen.cpu.tiles import LOOP_CYCLES, Tile, largest_divisor
from convgen.cpu.weight_gradient import combine
from convgen.graph.fusion import Kernel
from convgen.graph.primitives import Contract, Route, WeightGradient
from convgen.graph.tensor import Tensor

_NOTE = "Sparse: it visits only the max-pool's winners."
_ROUTING_CYCLES = 4  # that the dense plans spend on each vector of the whole map's gradient
_EXACT_QUOTIENTS = 1 << 20  # kernels divide numbers up to this in float32
_NARROWEST = 16  # bytes in a vector

Gradient: TypeAlias = Contract | WeightGradient


@dataclass(frozen=True)
class Plan:
    route: Route
    lanes: int  # no more than the channels need: narrow vectors straddle fewer cache lines
    tile: Tile  # kernel rows, by taps or vectors of a kernel row
    cycles: float  # per sample


def _problem(op: Gradient, depth: int, filters: int) -> Problem:
    """Always as the forward pass sees it."""
    return Problem(op.window.rows.sweep(), op.window.columns.sweep(), op.groups, depth, filters)


def _route(gradient: Tensor, op: Gradient) -> Route | None:
    route = gradient.op
    if not isinstance(route, Route) or not route.transposed or op.groups > 1:
        return None
    return route if max(route.window.taps, gradient.shape.channels) <= _EXACT_QUOTIENTS else None


def _lanes(run: int, setup: Setup) -> int:
    return min(setup.lanes, max(_NARROWEST // setup.real_bytes, 1 << (run - 1).bit_length()))


def _saved_routing(gradient: Tensor, setup: Setup) -> int:
    return _ROUTING_CYCLES * gradient.shape.pixels * ceil_div(gradient.shape.channels, setup.lanes)


def data_candidates(kernel: Kernel, op: Contract, setup: Setup) -> list[Plan]:
    route, room = _route(op.source, op), setup.machine.registers - 2
    height, width = op.window.rows.kernel, op.window.columns.kernel
    if not route or not op.transposed or width > room:
        return []
    lanes = _lanes(kernel.domain.channels, setup)
    tile = Tile(largest_divisor(height, room // width), width, 1)
    store_cycles = 1.1 if lanes * setup.real_bytes >= setup.machine.vector_bytes else 0.7
    winners, filters = route.source.shape.pixels, route.source.shape.channels
    per_filter = winners * (tile.sums * store_cycles + 2) + tile.sums + LOOP_CYCLES
    per_vector = filters * height // tile.rows * per_filter + 4 * kernel.domain.pixels
    return [Plan(route, lanes, tile, ceil_div(kernel.domain.channels, lanes) * per_vector)]


def weight_candidates(kernel: Kernel, op: WeightGradient, setup: Setup) -> list[Plan]:
    route, room = _route(op.windows, op), setup.machine.registers - 2
    depth, filters = kernel.domain.width, kernel.domain.channels
    if not route or op.window.columns.dilation > 1:
        return []
    height, run = op.window.rows.kernel, op.window.columns.kernel * depth
    lanes = _lanes(run, setup)
    vectors = ceil_div(run, lanes)
    columns = ceil_div(vectors, ceil_div(vectors, room // largest_divisor(height, room)))
    tile = Tile(largest_divisor(height, room), columns, 1)
    straddling = 0 if depth % lanes == 0 else lanes * setup.real_bytes / 64
    per_winner = max(4, tile.sums * 0.55 * (1 + straddling)) + 0.5
    per_tile = route.source.shape.pixels * per_winner + 3 * tile.sums + LOOP_CYCLES
    cycles = filters * height // tile.rows * ceil_div(vectors, columns) * per_tile
    cycles += 4 * kernel.domain.size / setup.options.batch * setup.options.threads  # to transpose the result
    return [Plan(route, lanes, tile, cycles - _saved_routing(op.windows, setup))]


def _winner_constants(plan: Plan, op: Gradient, row: int, pixel: int, setup: Setup) -> dict[str, int]:
    """`row` and `pixel` are the pitches of the padded image."""
    pool, pooled = plan.route.window, plan.route.source.shape
    down, across = op.window.rows.stride * row, op.window.columns.stride * pixel
    return {
        **plan.tile.constants,
        "RUN_BYTES": plan.lanes * setup.real_bytes,
        "RUN_LANES": plan.lanes,
        "FILTERS": pooled.channels,
        "KERNEL_HEIGHT": op.window.rows.kernel,
        "ROW_TAP_PITCH": op.window.rows.dilation * row,
        "POOLED_HEIGHT": pooled.height,
        "POOLED_WIDTH": pooled.width,
        "BAND": max(1, min(pooled.height, setup.l1_reals // 2 // (pool.rows.stride * down))),
        "POOL_WIDTH": pool.columns.kernel,
        "POOL_ORIGIN": -pool.rows.before * down - pool.columns.before * across,
        "POOL_ROW_PITCH": pool.rows.stride * down,
        "POOL_PITCH": pool.columns.stride * across,
        "CELL_ROW_PITCH": pool.rows.dilation * down,
        "CELL_PITCH": pool.columns.dilation * across,
    }


def _places(owner: Tensor, plan: Plan, setup: Setup) -> Tensor:
    return private(owner, "places", plan.route.source.shape.size + setup.lanes)


def data_jobs(kernel: Kernel, op: Contract, plan: Plan, setup: Setup) -> list[Job]:
    head, domain = kernel.members[0], kernel.domain
    problem = _problem(op, op.source.shape.channels, domain.channels)
    weights, addressing, packing = pack(head, op, problem, setup.lanes, setup)
    (top, bottom), (left, right) = problem.rows.halo, problem.columns.halo
    row = (left + domain.width + right) * plan.lanes
    constants = _winner_constants(plan, op, row, plan.lanes, setup) | {
        "PANEL_PITCH": addressing["PANEL_PITCH"],
        "CHANNELS": domain.channels,
        "BLOCKS": ceil_div(domain.channels, plan.lanes),
        "HEIGHT": domain.height,
        "WIDTH": domain.width,
        "ROW_PITCH": row,
        "COLUMN_TAP_PITCH": op.window.columns.dilation * plan.lanes,
        "CORNER": top * row + left * plan.lanes,
        "SIZE": (top + domain.height + bottom) * row,
    }
    reads = {"gradient": plan.route.source, "winners": plan.route.winners, "weights": weights}
    main, *finishers = fused_jobs(kernel, write_epilogue(kernel, setup), "sparse_data", constants, reads, {}, [_NOTE])
    spaces = {"places": _places(head, plan, setup), "image": private(head, "sums", constants["SIZE"])}
    return [*packing, replace(main, writes={**main.writes, **spaces}), *finishers]


def weight_jobs(kernel: Kernel, op: WeightGradient, plan: Plan, setup: Setup) -> list[Job]:
    (result,) = kernel.members
    problem = _problem(op, result.shape.width, result.shape.channels)
    image, padding = pad(op.image, problem.rows, problem.columns, result)
    run, stretch = problem.kernel_width * problem.depth, plan.tile.columns * plan.lanes
    layout = {"KERNEL_HEIGHT": problem.kernel_height, "FILTERS": problem.filters, "RUN": run}
    layout["RUN_PITCH"] = ceil_div(run, stretch) * stretch
    constants = _winner_constants(plan, op, image.shape.width * problem.depth, problem.depth, setup)
    constants |= layout | {"SAMPLE_PITCH": image.shape.size}
    parts = per_task(result, f"{result.role}_parts", problem.filters * problem.kernel_height * layout["RUN_PITCH"])
    job = Job(
        kernel_name(kernel),
        [*kernel_summary(kernel), _NOTE],
        "sparse_weights",
        constants,
        {"image": image, "gradient": plan.route.source, "winners": plan.route.winners},
        {"result": parts, "places": _places(result, plan, setup)},
        overread=stretch,
    )
    return [*padding, job, combine(kernel, parts, "sum_filters", layout)]

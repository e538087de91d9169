"""Plans for both gradients of a convolution that feeds a max-pool.

Only each window's winner has a gradient, so these visit the winners and never build the gradient of
the whole map. Winners differ by filter, so the vectors run along the image's channels instead.
"""

from dataclasses import dataclass, replace
from typing import TypeAlias

from convgen.backends.common.names import kernel_name, kernel_summary
from convgen.backends.cpu.kernels.epilogue import write_epilogue
from convgen.backends.cpu.kernels.fused import fused_jobs
from convgen.backends.cpu.kernels.job import Job, helper, per_task, private
from convgen.backends.cpu.kernels.padding import pad, padded_shape
from convgen.backends.cpu.kernels.tiles import LOOP_CYCLES, Tile, even_side, largest_divisor
from convgen.backends.cpu.kernels.weight_gradient import combine
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.geometry import Axis
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, PoolGather, WeightGradient
from convgen.graph.tensor import Tensor, per_channel

_NOTE = "Sparse: it visits only the max-pool's winners."
_ROUTING_CYCLES = 4  # that the dense plans spend on each vector of the whole map's gradient
_EXACT_QUOTIENTS = 1 << 20  # kernels divide numbers up to this in float32
_NARROWEST = 16  # bytes in a vector
_ENOUGH_SUMS = 10  # to hide the latency of a multiply-add

Gradient: TypeAlias = Conv | WeightGradient


@dataclass(frozen=True)
class Plan:
    route: PoolGather
    tile: Tile  # rows by vectors of a window or a patch; for the weights, by filters too
    cycles: float  # per sample
    lanes: int  # no more than a run needs: narrow vectors straddle fewer cache lines
    strip: int = 0  # if the image is cut into upright strips, one window wide: the pitch of their rows


def _route(gradient: Tensor, op: Gradient) -> PoolGather | None:
    route = gradient.op
    if not isinstance(route, PoolGather) or not route.transposed or op.groups > 1:
        return None
    return route if max(route.window.taps, gradient.shape.channels) <= _EXACT_QUOTIENTS else None


def _room(setup: Setup) -> int:
    """The registers that may hold sums."""
    return setup.machine.registers - max(2, 2 * setup.machine.spare_registers - 2)


def _saved_routing(gradient: Tensor, setup: Setup) -> int:
    """Half of it for each gradient: the whole map is spared only if neither reads it."""
    return _ROUTING_CYCLES * gradient.shape.pixels * ceil_div(gradient.shape.channels, setup.lanes) // 2


def _play(axis: Axis, pool: Axis) -> int:
    """How far apart, in the image, the windows of a pool's first and last cell lie."""
    return (pool.kernel - 1) * pool.dilation * axis.stride


def _patch(op: Gradient, route: PoolGather) -> tuple[int, int]:
    """The height and width of the image that one pooled pixel sees."""
    axes = (op.window.rows, route.window.rows), (op.window.columns, route.window.columns)
    height, width = (_play(axis, pool) + (axis.kernel - 1) * axis.dilation + 1 for axis, pool in axes)
    return height, width


def _filters_at_once(route: PoolGather, tile: Tile, setup: Setup) -> int:
    """As many as have their stamps in the first cache."""
    stamps = route.window.columns.kernel * tile.sums * setup.lanes
    return even_side(route.source.shape.channels, max(4, setup.l1_reals * 5 // 4 // stamps))


def data_candidates(kernel: Kernel, op: Conv, setup: Setup) -> list[Plan]:
    route, room = _route(op.source, op), _room(setup)
    if not route or not op.transposed or _patch(op, route)[0] > room:
        return []
    (height, width), pooled, channels = _patch(op, route), route.source.shape, kernel.domain.channels
    vectors = ceil_div(width * channels, setup.lanes)
    tile = Tile(height, even_side(vectors, room // height), 1)
    rounds = ceil_div(pooled.channels, _filters_at_once(route, tile, setup))
    per_pixel = pooled.channels * max(3, 0.55 * tile.sums + 1) + rounds * (2 * tile.sums + LOOP_CYCLES)
    stamps = route.window.columns.kernel * pooled.channels * height * vectors
    cycles = ceil_div(vectors, tile.columns) * pooled.pixels * per_pixel + stamps
    cycles += 3 * kernel.domain.pixels * ceil_div(channels, setup.lanes)
    cycles += 2 * route.window.columns.kernel * op.weights.shape.size / setup.task_samples
    if not setup.splits_samples:
        cycles *= setup.task_samples * setup.options.threads / setup.options.batch
    return [Plan(route, tile, cycles - _saved_routing(op.source, setup), setup.lanes)]


def weight_candidates(kernel: Kernel, op: WeightGradient, setup: Setup) -> list[Plan]:
    route, rows, columns = _route(op.windows, op), op.window.rows, op.window.columns
    if not route or columns.dilation > 1:
        return []
    depth, run = kernel.domain.width, columns.kernel * kernel.domain.width
    plans = [_weight_plan(route, rows.kernel, run, depth, setup)]
    # In strips, each window is one run that wastes no lanes, or else starts on a cache line.
    strip_rows = columns.windows * padded_shape(op.image.shape, rows.reads(), columns.reads()).height
    for pitch in {run, ceil_div(run, setup.lanes) * setup.lanes} if rows.dilation == 1 < rows.kernel else ():
        if strip_rows * pitch <= setup.l1_reals:
            plan = _weight_plan(route, 1, (rows.kernel - 1) * pitch + run, pitch, setup)
            copying = 1.5 * strip_rows * ceil_div(run, setup.lanes)
            plans.append(replace(plan, strip=pitch, cycles=plan.cycles + copying))
    extra = 4 * kernel.domain.size / setup.task_samples - _saved_routing(op.windows, setup)  # to transpose the result
    return [replace(plan, cycles=plan.cycles + extra) for plan in plans]


def _lanes(run: int, setup: Setup) -> int:
    return min(setup.lanes, max(_NARROWEST // setup.real_bytes, 1 << (run - 1).bit_length()))


def _weight_plan(route: PoolGather, height: int, run: int, alignment: int, setup: Setup) -> Plan:
    """For windows of `height` runs, which start at multiples of `alignment`."""
    room, lanes, pooled = _room(setup), _lanes(run, setup), route.source.shape
    rows, vectors = largest_divisor(height, room), ceil_div(run, lanes)
    columns = even_side(vectors, room // rows)
    tile = Tile(rows, columns, largest_divisor(pooled.channels, min(6, max(1, _ENOUGH_SUMS // (rows * columns)))))
    straddling = 0 if alignment % lanes == 0 else lanes * setup.real_bytes / 64
    per_pixel = max(4, tile.sums * 0.55 * (1 + straddling) + 0.7 * tile.vectors)
    per_tile = pooled.pixels * per_pixel + 3 * tile.sums + LOOP_CYCLES
    tiles = pooled.channels // tile.vectors * (height // rows) * ceil_div(vectors, columns)
    return Plan(route, tile, tiles * per_tile, lanes)


def _pool_constants(plan: Plan) -> dict[str, int]:
    pooled = plan.route.source.shape
    return {
        **plan.tile.constants,
        "FILTERS": pooled.channels,
        "POOLED_HEIGHT": pooled.height,
        "POOLED_WIDTH": pooled.width,
        "POOL_WIDTH": plan.route.window.columns.kernel,
    }


def _places(owner: Tensor, plan: Plan, setup: Setup) -> Tensor:
    return private(owner, "places", plan.route.source.shape.size + setup.lanes)


def _stamps(head: Tensor, op: Conv, plan: Plan, setup: Setup) -> tuple[dict[str, int], Job]:
    """A stamp is a filter's kernel where it lies in a patch. Each of the pool's columns has its own.

    The pool's rows share one: between stamps lie rows of zeros, and a winner further down starts earlier.
    """
    rows, columns, pool = op.window.rows, op.window.columns, plan.route.window
    (height, width), channels, filters = _patch(op, plan.route), head.shape.channels, op.source.shape.channels
    stretch = plan.tile.columns * setup.lanes
    layout = {
        "CHANNELS": channels,
        "STRETCH": stretch,
        "STRETCHES": ceil_div(width * channels, stretch),
        "FIRST_STAMP": _play(rows, pool.rows) * stretch,
        "STAMP_PITCH": height * stretch,
        "STRETCH_PITCH": (filters * pool.columns.kernel * height + _play(rows, pool.rows)) * stretch,
    }
    own = {
        "KERNEL_HEIGHT": rows.kernel,
        "KERNEL_WIDTH": columns.kernel,
        "ROW_DILATION": rows.dilation,
        "COLUMN_DILATION": columns.dilation,
        "CELL_STEP": pool.columns.dilation * columns.stride,
    }
    stamps = helper(head, "stamps", per_channel(layout["STRETCHES"] * layout["STRETCH_PITCH"]))
    comments = ["Lays each filter's kernel into a patch, once for each of the pool's columns."]
    constants, name = _pool_constants(plan) | layout | own, f"{head.origin.name}_stamps"
    return layout, Job(name, comments, "stamps", constants, {"weights": op.weights}, {"stamps": stamps}, prepares=True)


def data_jobs(kernel: Kernel, op: Conv, plan: Plan, setup: Setup) -> list[Job]:
    head, domain, pool = kernel.members[0], kernel.domain, plan.route.window
    rows, columns = op.window.rows, op.window.columns
    layout, stamping = _stamps(head, op, plan, setup)
    # The sums' image has room for every patch, with both paddings.
    top, left = rows.before + pool.rows.before * rows.stride, columns.before + pool.columns.before * columns.stride
    down, across = pool.rows.stride * rows.stride, pool.columns.stride * columns.stride
    patch_height, patch_width = _patch(op, plan.route)
    height = max(top + domain.height, (pool.rows.windows - 1) * down + patch_height)
    row = max(left + domain.width, (pool.columns.windows - 1) * across + patch_width) * domain.channels
    constants = {
        **_pool_constants(plan),
        **layout,
        "FILTERS_AT_ONCE": _filters_at_once(plan.route, plan.tile, setup),
        "CELL_ROW_PITCH": -pool.rows.dilation * rows.stride * layout["STRETCH"],
        "CELL_PITCH": layout["STAMP_PITCH"],
        "HEIGHT": domain.height,
        "WIDTH": domain.width,
        "ROW_PITCH": row,
        "PATCH_ROW_PITCH": down * row,
        "PATCH_PITCH": across * domain.channels,
        "CORNER": top * row + left * domain.channels,
        "SIZE": height * row + layout["STRETCH"],
    }
    reads = {"gradient": plan.route.source, "winners": plan.route.indices, **stamping.writes}
    notes = [_NOTE, "Each adds its filter's stamp to the patch of the image that its pooled pixel sees, in registers."]
    main, *finishers = fused_jobs(kernel, write_epilogue(kernel, setup), "sparse_data", constants, reads, {}, notes)
    spaces = {"places": _places(head, plan, setup), "image": private(head, "sums", constants["SIZE"])}
    return [stamping, replace(main, writes={**main.writes, **spaces}), *finishers]


def weight_jobs(kernel: Kernel, op: WeightGradient, plan: Plan, setup: Setup) -> list[Job]:
    (result,), rows, columns, pool = kernel.members, op.window.rows, op.window.columns, plan.route.window
    image, padding = pad(op.image, rows.reads(), columns.reads(), result)
    depth, filters = result.shape.width, result.shape.channels
    run, row, stretch = columns.kernel * depth, image.shape.width * depth, plan.tile.columns * plan.lanes
    writes = {"places": _places(result, plan, setup)}
    if plan.strip:
        runs, length = 1, (rows.kernel - 1) * plan.strip + run
        down, across = rows.stride * plan.strip, image.shape.height * plan.strip
        writes["strips"] = private(result, "strips", columns.windows * across + stretch + setup.lanes)
    else:
        runs, length, down, across = rows.kernel, run, rows.stride * row, columns.stride * depth
    run_pitch = ceil_div(length, stretch) * stretch
    constants = _pool_constants(plan) | {
        "RUN_BYTES": plan.lanes * setup.real_bytes,
        "RUN_LANES": plan.lanes,
        "RUNS": runs,
        "RUN_PITCH": run_pitch,
        "ROW_TAP_PITCH": rows.dilation * row,
        "SAMPLE_PITCH": image.shape.size,
        "BAND": max(1, min(pool.rows.windows, setup.l1_reals // 2 // (pool.rows.stride * down))),
        "POOL_ORIGIN": -pool.rows.before * down - pool.columns.before * across,
        "POOL_ROW_PITCH": pool.rows.stride * down,
        "POOL_PITCH": pool.columns.stride * across,
        "CELL_ROW_PITCH": pool.rows.dilation * down,
        "CELL_PITCH": pool.columns.dilation * across,
        "STRIPS": columns.windows,
        "STRIP_ROWS": image.shape.height,
        "STRIP_ROW": plan.strip,
        "STRIP_STEP": columns.stride * depth,
        "STRIP_BYTES": _lanes(run, setup) * setup.real_bytes,
    }
    parts = per_task(result, f"{result.role}_parts", filters * runs * run_pitch)
    reads = {"image": image, "gradient": plan.route.source, "winners": plan.route.indices}
    job = Job(
        kernel_name(kernel),
        [*kernel_summary(kernel), _NOTE],
        "sparse_weights",
        constants,
        reads,
        {"result": parts, **writes},
        {"plan": {"has_strips": bool(plan.strip)}},
        overread=stretch,
    )
    layout = {"KERNEL_HEIGHT": rows.kernel, "FILTERS": filters, "RUN": run}
    layout |= {"FILTER_PITCH": runs * run_pitch, "RUN_PITCH": plan.strip or run_pitch}
    return [*padding, job, combine(kernel, parts, "sum_filters", layout)]

"""Winograd plans for all three passes of a stride-1 convolution.

The result is cut into patches. Transformed, a patch's inputs and the kernel meet in one product for each
of its points, so a block of patches makes one small matrix product per point. A dilated kernel is a plain
one on every sub-grid.

Along an axis with more than two results to a patch, each result gets terms from inputs outside its own window. These
cancel, but their rounding errors and NaNs stay. So a causal axis has two results to a patch, which have no such terms.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import lcm

from convgen.backends.common.names import kernel_name, kernel_summary
from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.conv_shape import Problem
from convgen.backends.cpu.kernels.epilogue import can_stream, write_epilogue
from convgen.backends.cpu.kernels.fused import fused_jobs
from convgen.backends.cpu.kernels.job import Job, helper, per_task, private
from convgen.backends.cpu.kernels.packing import pack
from convgen.backends.cpu.kernels.tiles import Tile
from convgen.backends.cpu.kernels.toom_cook import Filtering, Side, statements
from convgen.backends.cpu.kernels.weight_gradient import sum_tasks
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.geometry import AxisReads
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, WeightGradient
from convgen.graph.state import ALIGNMENT, aligned
from convgen.graph.tensor import per_channel

_POINTS = (4, 6, 8)  # of a patch, along one axis
_MOST_OUTPUTS = 16  # of a patch; more would lose precision in float32, and gain nothing
_SOON_READ = 8  # transformed weights are read at once, so they must be this much larger to skip the caches
_TRANSFORM_CYCLES = 3  # for each point and vector, with its trip through the second cache


@dataclass(frozen=True)
class Plan:
    rows: Filtering
    columns: Filtering
    tile: Tile
    block: int  # patches transformed together
    samples: int  # that make whole blocks
    cycles: float = 0  # per sample
    per_task: bool = False  # as for a direct weight gradient

    @property
    def points(self) -> int:
        return self.rows.points * self.columns.points


def _filterings(problem: Problem, is_forward: bool) -> Iterator[tuple[Filtering, Filtering]]:
    def options(sweep: AxisReads) -> list[Filtering]:
        if sweep.stride > 1 or sweep.result_step > 1:
            return []
        taps = len(sweep.phases[0].taps)
        if taps == 1:
            return [Filtering(1, 1)]
        if is_forward and sweep.may_be_causal:
            return [Filtering(2, taps)] if taps < max(_POINTS) else []
        return [Filtering(points - taps + 1, taps) for points in _POINTS if points > taps]

    for rows in options(problem.rows) if problem.groups == 1 else ():
        for columns in options(problem.columns):
            if 1 < rows.outputs * columns.outputs <= _MOST_OUTPUTS:
                yield rows, columns


def _axis_patches(sweep: AxisReads, filtering: Filtering) -> int:
    return ceil_div(sweep.result_size, filtering.outputs * sweep.tap_step) * sweep.tap_step


def _patches(problem: Problem, rows: Filtering, columns: Filtering) -> int:
    return _axis_patches(problem.rows, rows) * _axis_patches(problem.columns, columns)


def _blocking(patches: int, wanted: int, most_samples: int) -> tuple[int, int]:
    """Samples to take at once, and the size of the equal blocks that they make."""
    samples = ceil_div(most_samples, ceil_div(most_samples, max(1, wanted // patches)))
    return samples, ceil_div(samples * patches, ceil_div(samples * patches, wanted))


def _transform_cycles(problem: Problem, points: int, setup: Setup) -> int:
    """For one patch, on both sides."""
    return _TRANSFORM_CYCLES * points * (ceil_div(problem.depth, setup.lanes) + ceil_div(problem.filters, setup.lanes))


def _weights_stay_near(problem: Problem, points: int, setup: Setup) -> bool:
    return points * problem.depth * aligned(problem.filters) <= setup.l2_reals // 3


def multiply_adds(problem: Problem, plan: Plan) -> int:
    return _patches(problem, plan.rows, plan.columns) * plan.points * problem.depth * problem.filters


@cache
def candidates(problem: Problem, is_forward: bool, setup: Setup) -> list[Plan]:
    plans: list[Plan] = []
    if setup.machine.saves_memory:  # transformed weights are several times as large
        return plans
    # Threads that do not split the samples split the blocks and panels of the whole batch.
    sharers = 1 if setup.splits_samples else setup.options.threads
    for rows, columns in _filterings(problem, is_forward):
        points, patches = rows.points * columns.points, _patches(problem, rows, columns)
        wanted = 24 if _weights_stay_near(problem, points, setup) else 64
        samples, even = _blocking(patches, wanted, setup.task_samples if sharers == 1 else setup.options.batch)
        total = samples * patches
        for size in {even, ceil_div(total, ceil_div(total, even * sharers) * sharers)}:
            for tile in tiles.tiles(1, size, problem.filters, setup):
                plan = Plan(rows, columns, tile, ceil_div(size, tile.columns) * tile.columns, samples)
                plans.append(replace(plan, cycles=_cycles(problem, plan, sharers, setup)))
    return tiles.best_of_each_kind(plans, lambda p: (p.rows, p.columns), lambda p: p.cycles)


def _cycles(problem: Problem, plan: Plan, sharers: int, setup: Setup) -> float:
    tile, total = plan.tile, plan.samples * _patches(problem, plan.rows, plan.columns)
    width = tile.vectors * setup.lanes
    blocks, panels = ceil_div(total, plan.block), ceil_div(problem.filters, width)
    step = tile.step_cycles(setup, problem.depth * width <= setup.l1_reals // 2)
    products = (
        ceil_div(total, tile.columns)
        * panels
        * plan.points
        * (problem.depth * step + tile.sums + 2 * tiles.LOOP_CYCLES)
    )
    streaming = tiles.streaming_cycles(plan.points * problem.depth * panels * width, setup)
    cycles = tiles.overlapped(products, blocks * streaming) + total * _transform_cycles(problem, plan.points, setup)
    if blocks < sharers:  # each thread transforms the same inputs
        cycles += (sharers - blocks) * total * _TRANSFORM_CYCLES * plan.points * ceil_div(problem.depth, setup.lanes)
    idling = ceil_div(blocks * panels, sharers) * sharers / (blocks * panels)
    return cycles * idling / plan.samples + 3 * streaming * setup.packing_share


@cache
def gradient_candidates(problem: Problem, has_copies: bool, setup: Setup) -> list[Plan]:
    plans = []
    for rows, columns in () if setup.machine.saves_memory else _filterings(problem, is_forward=False):
        points, patches = rows.points * columns.points, _patches(problem, rows, columns)
        # Longer blocks spread the last transform's cost, but small layers gain more from staying in the cache.
        fitting = setup.l2_reals // 3 // (points * (aligned(problem.depth) + aligned(problem.filters)))
        wanted = min(fitting, 64) if fitting >= 32 else 64
        samples, block = _blocking(
            patches, wanted, setup.task_samples if has_copies and setup.splits_samples else setup.options.batch
        )
        for tile in tiles.tiles(1, problem.depth, problem.filters, setup):
            if lcm(tile.columns, setup.lanes) > 64:
                continue
            count = ceil_div(problem.depth, tile.columns) * ceil_div(problem.filters, tile.vectors * setup.lanes)
            ending = (1 + _TRANSFORM_CYCLES) * tile.sums / block
            # Wide panels push a block's products out of the second cache.
            cycles = points * count * (tile.step_cycles(setup) + ending) * (1 + 0.02 * tile.vectors)
            cycles += _transform_cycles(problem, points, setup) * (1 if has_copies else (1 + setup.options.threads) / 2)
            plans.append(Plan(rows, columns, tile, block, samples, patches * cycles, has_copies))
    return tiles.best_of_each_kind(plans, lambda p: (p.rows, p.columns), lambda p: p.cycles)


def _point_pitch(elements: int) -> int:
    """An odd number of cache lines, so that a patch's points fall into different cache sets."""
    return (ceil_div(elements, ALIGNMENT) | 1) * ALIGNMENT


def _constants(problem: Problem, plan: Plan, setup: Setup) -> dict[str, int]:
    panel_width = plan.tile.vectors * setup.lanes
    constants = {
        **plan.tile.constants,
        "DEPTH": problem.depth,
        "FILTERS": problem.filters,
        "PANEL_WIDTH": panel_width,
        "PANELS": ceil_div(problem.filters, panel_width),
        "BLOCK": plan.block,
        "POINTS": plan.points,
        "HEIGHT": problem.rows.result_size,
        "WIDTH": problem.columns.result_size,
        "SOURCE_HEIGHT": problem.rows.source_size,
        "SOURCE_WIDTH": problem.columns.source_size,
    }
    for axis, sweep, filtering in (("ROW", problem.rows, plan.rows), ("COLUMN", problem.columns, plan.columns)):
        constants |= {
            f"{axis}_TAPS": filtering.taps,
            f"{axis}_POINTS": filtering.points,
            f"{axis}_OUTPUTS": filtering.outputs,
            f"{axis}_PATCHES": _axis_patches(sweep, filtering),
            f"{axis}_DILATION": sweep.tap_step,
            f"{axis}_ORIGIN": sweep.phases[0].origin,
        }
    for name, sweep, filtering in (("LAST_Y", problem.rows, plan.rows), ("LAST_X", problem.columns, plan.columns)):
        constants[name] = (_axis_patches(sweep, filtering) - sweep.tap_step) * filtering.outputs + sweep.tap_step - 1
    return constants


def _transforms(plan: Plan, setup: Setup, *sides: Side) -> tuple[dict[str, object], dict[str, list[str]]]:
    """The C functions for each side, by axis, and their statements."""
    filterings = {"rows": plan.rows, "columns": plan.columns}
    names: dict[str, object] = {side: {axis: f.function(side) for axis, f in filterings.items()} for side in sides}
    precision = setup.options.precision
    return names, {f.function(side): statements(f, side, precision) for side in sides for f in filterings.values()}


def _note(plan: Plan) -> str:
    rows, columns = plan.rows, plan.columns
    direct = rows.outputs * rows.taps * columns.outputs * columns.taps
    return (
        f"Winograd: {rows.outputs}x{columns.outputs} pixels of a {rows.taps}x{columns.taps} kernel take {plan.points}"
        f" products, not {direct}; {plan.block} such patches at a time."
    )


def jobs(kernel: Kernel, op: Conv, problem: Problem, plan: Plan, setup: Setup) -> list[Job]:
    head, tile = kernel.members[0], plan.tile
    constants = _constants(problem, plan, setup)
    panel_width, panels = constants["PANEL_WIDTH"], constants["PANELS"]
    weights, addressing, packing = pack(head, op, problem, panel_width, setup)
    constants["KERNEL_PITCH"] = _point_pitch(problem.depth * panel_width)
    kernels = helper(head, "kernels", per_channel(panels * plan.points * constants["KERNEL_PITCH"]))
    names, support = _transforms(plan, setup, "kernel")
    names["store"] = "stream" if can_stream(kernels.shape.size // _SOON_READ, setup) else "store"
    transform = Job(
        f"{head.origin.name}_winograd_kernels",
        [f"Transforms the weights, into panels of {panel_width} filters for each point."],
        "winograd_kernels",
        {name: value for name, value in constants.items() if name.endswith(("POINTS", "TAPS", "PITCH"))} | addressing,
        {"weights": weights},
        {"kernels": kernels},
        {"plan": names},
        support,
        prepares=True,
    )

    patch_pitch = ceil_div(problem.depth, setup.lanes) * setup.lanes
    constants |= {
        "PATCH_PITCH": patch_pitch,
        "INPUT_PITCH": _point_pitch(plan.block * patch_pitch),
        "PRODUCT_PITCH": _point_pitch(plan.block * panel_width),
        "AHEAD_STEP": ceil_div(panel_width * tile.columns, plan.block),
    }
    names, support = _transforms(plan, setup, "inputs", "outputs")
    names["prefetches"] = not _weights_stay_near(problem, plan.points, setup)
    reads = {"source": op.source, "kernels": kernels}
    lookahead = ceil_div(plan.block, constants["COLUMN_PATCHES"]) * plan.rows.outputs * problem.columns.result_size
    notes = [_note(plan), tile.describe("patches", setup)]
    main, *finishers = fused_jobs(
        kernel, write_epilogue(kernel, setup, lookahead=lookahead), "winograd", constants, reads, names, notes
    )
    spaces = {
        "inputs": private(head, "inputs", plan.points * constants["INPUT_PITCH"]),
        "products": private(head, "products", plan.points * constants["PRODUCT_PITCH"]),
    }
    main = replace(main, writes={**main.writes, **spaces}, support=support, wanted_samples=plan.samples)
    return [*packing, transform, main, *finishers]


def gradient_jobs(kernel: Kernel, op: WeightGradient, problem: Problem, plan: Plan, setup: Setup) -> list[Job]:
    (result,), tile = kernel.members, plan.tile
    constants = _constants(problem, plan, setup)
    panel_width = constants["PANEL_WIDTH"]
    unit = lcm(tile.columns, setup.lanes)
    slab = unit * min(ceil_div(32, unit), ceil_div(problem.depth, unit))  # channels that share a pass over a panel
    constants |= {
        "SLAB": slab,
        "SLABS": ceil_div(problem.depth, slab),
        "INPUT_PITCH": _point_pitch(plan.block * slab),
        "GRADIENT_PITCH": _point_pitch(plan.block * panel_width),
        "PRODUCT_PITCH": _point_pitch(slab * panel_width),
        "ACCUMULATES": int(plan.per_task),
    }
    target = per_task(result, f"{result.role}_parts", problem.weights) if plan.per_task else result
    writes = {
        "result": target,
        "inputs": private(result, "inputs", constants["SLABS"] * plan.points * constants["INPUT_PITCH"]),
        "gradients": private(result, "gradients", plan.points * constants["GRADIENT_PITCH"]),
        "products": private(result, "products", plan.points * constants["PRODUCT_PITCH"]),
    }
    names, support = _transforms(plan, setup, "inputs", "output_grads", "kernel_grad")
    job = Job(
        kernel_name(kernel),
        [*kernel_summary(kernel), _note(plan), tile.describe("channels", setup)],
        "winograd_gradient",
        constants,
        {"image": op.image, "windows": op.windows},
        writes,
        {"plan": names},
        support,
        wanted_samples=plan.samples,
        whole_batch=not plan.per_task,
    )
    return [job, sum_tasks(kernel, target)] if plan.per_task else [job]

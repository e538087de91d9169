"""Direct plans for a weight gradient: a tile of weights in registers, summed over pixels."""

from dataclasses import dataclass
from functools import cache

from convgen.backends.common.names import kernel_name, kernel_summary
from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.conv_shape import Problem
from convgen.backends.cpu.kernels.job import Job, per_task
from convgen.backends.cpu.kernels.padding import pad
from convgen.backends.cpu.kernels.tiles import LOOP_CYCLES, Tile, largest_divisor
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import WeightGradient
from convgen.graph.state import aligned
from convgen.graph.tensor import Shape, Tensor


@dataclass(frozen=True)
class Plan:
    """With `per_task`, each thread sums its own samples into its own copy. Otherwise threads split the weights."""

    tile: Tile
    fold: int
    per_task: bool
    cycles: float  # per sample


def _runs(problem: Problem) -> tuple[int, int]:
    """How many contiguous stretches of the image one kernel row reads, and how long each is."""
    width = problem.kernel_width
    return (1, width * problem.depth) if problem.taps_adjoin else (width, problem.depth)


def _pixel_rows(problem: Problem) -> tuple[int, int]:
    """The windows' rows and columns. Where pixels follow each other evenly, each is a row of its own."""
    return (problem.pixels, 1) if problem.is_matrix_product else (problem.rows.result_size, problem.columns.result_size)


def _band(problem: Problem, setup: Setup) -> int:
    """Rows enough to pay for storing a tile, and more while their operands fit the first cache."""
    pixels = max(128, setup.l1_reals // 2 // (problem.groups * (problem.depth + problem.filters)))
    return ceil_div(pixels, _pixel_rows(problem)[1])


@cache
def candidates(problem: Problem, has_copies: bool, setup: Setup) -> list[Plan]:
    plans = []
    for fold in problem.folds(setup) if has_copies else [1]:
        folded = problem.folded(fold)
        for tile in tiles.tiles(folded.kernel_height, _runs(folded)[1], folded.filters, setup):
            plans.append(Plan(tile, fold, has_copies, _cycles(folded, tile, has_copies, setup)))
    return tiles.best_of_each_kind(plans, lambda p: (p.fold, p.tile.vectors, p.tile.rows > 1), lambda p: p.cycles)


def _cycles(problem: Problem, tile: Tile, has_copies: bool, setup: Setup) -> float:
    (runs, run), (height, width) = _runs(problem), _pixel_rows(problem)
    count = problem.groups * ceil_div(problem.filters, tile.vectors * setup.lanes)
    count *= ceil_div(problem.kernel_height, tile.rows) * runs * ceil_div(run, tile.columns)
    rows_at_once = min(
        _band(problem, setup), height * (problem.wanted_samples(setup) if has_copies else setup.options.batch)
    )
    in_l1 = rows_at_once * width * problem.groups * (problem.depth + problem.filters) <= setup.l1_reals
    row = width * tile.step_cycles(setup, in_l1) + (LOOP_CYCLES if width > 1 else 0)
    return count * height * (row + tile.ending_cycles / rows_at_once)


def jobs(kernel: Kernel, op: WeightGradient, original: Problem, plan: Plan, setup: Setup) -> list[Job]:
    (result,) = kernel.members
    rows, columns = original.rows, original.columns
    problem, tile = original.folded(plan.fold), plan.tile
    image, planned = pad(op.image, rows, columns, result)
    (runs, run), (height, width), kernel_height = _runs(problem), _pixel_rows(problem), problem.kernel_height
    pitches = _pitches(image.shape, problem)
    row_pitch = image.shape.channels if problem.is_matrix_product else pitches["ROW_PITCH"]
    constants = {
        **tile.constants,
        "GROUPS": op.groups,
        "FILTERS": problem.filters,
        "PANELS": ceil_div(problem.filters, tile.vectors * setup.lanes),
        "KERNEL_HEIGHT": kernel_height,
        "ROW_TILES": ceil_div(kernel_height, tile.rows),
        "RUNS": runs,
        "RUN": run,
        "RUN_TILES": ceil_div(run, tile.columns),
        "HEIGHT": height,
        "WIDTH": width,
        "BAND": _band(problem, setup),
        **tiles.segments(width, op.groups * (problem.depth + problem.filters), setup),
        **pitches,
        "ROW_PITCH": row_pitch,
        "SAMPLE_GAP": image.shape.size - height * row_pitch,
        "ACCUMULATES": int(plan.per_task),
    }
    target = per_task(result, f"{result.role}_parts", problem.weights) if plan.per_task else result
    # A tile takes a few values from each pixel of a wide image, which defeats the processor's own prefetching.
    is_narrowing = problem.is_matrix_product and problem.depth > problem.filters
    notes = [tile.describe("weights", setup)]
    if plan.fold > 1:
        notes.append(f"{plan.fold} neighbouring pixels count as one, with a wider kernel, to fill the lanes.")
    planned.append(
        Job(
            kernel_name(kernel),
            kernel_summary(kernel) + notes,
            "weight_gradient",
            constants,
            {"image": image, "windows": op.windows},
            {"result": target},
            {"plan": {"fetches_bands": is_narrowing and image.shape.size > setup.l2_reals // 4}},
            wanted_samples=original.wanted_samples(setup),
            whole_batch=not plan.per_task,
            overread=(tile.rows - 1) * pitches["ROW_TAP_PITCH"] + tile.columns + tile.vectors * setup.lanes,
        )
    )
    if plan.fold > 1:
        unfolding = {
            "FOLD": plan.fold,
            "FILTERS": original.filters,
            "KERNEL_HEIGHT": kernel_height,
            "RUN": _runs(original)[1],
            "FOLDED_RUN": run,
            "PIXEL_PITCH": columns.stride * original.depth,
        }
        planned.append(combine(kernel, target, "unfold", unfolding))
    elif plan.per_task:
        planned.append(sum_tasks(kernel, target))
    return planned


def plan_depthwise_gradient(kernel: Kernel, op: WeightGradient, setup: Setup) -> list[Job]:
    (result,) = kernel.members
    rows, columns = op.window.rows.reads(), op.window.columns.reads()
    problem = Problem(rows, columns, op.groups, 1, 1)
    height, width = problem.kernel_height, problem.kernel_width
    room = setup.machine.registers - 2
    tile_columns = largest_divisor(width, room)
    tile = Tile(largest_divisor(height, room // tile_columns), tile_columns, 1)
    band = min(_band(problem, setup), rows.result_size)
    constants = {
        **tile.constants,
        "CHANNELS": op.groups,
        "KERNEL_HEIGHT": height,
        "KERNEL_WIDTH": width,
        "HEIGHT": rows.result_size,
        "WIDTH": columns.result_size,
        "BAND": band,
        "BANDS": ceil_div(rows.result_size, band),
        "SOURCE_HEIGHT": rows.source_size,
        "SOURCE_WIDTH": columns.source_size,
        **{
            f"{name}_{field.upper()}": getattr(axis, field)
            for name, axis in (("ROW", op.window.rows), ("COLUMN", op.window.columns))
            for field in ("stride", "dilation", "before")
        },
    }
    parts = per_task(result, f"{result.role}_parts", result.shape.size)
    reads = {"image": op.image, "windows": op.windows}
    job = Job(kernel_name(kernel), kernel_summary(kernel), "depthwise_gradient", constants, reads, {"result": parts})
    return [job, sum_tasks(kernel, parts)]


def _pitches(image: Shape, problem: Problem) -> dict[str, int]:
    """How far apart, in the image, neighbouring windows and neighbouring taps lie."""
    row = image.width * image.channels
    return {
        "ROW_PITCH": problem.rows.stride * row,
        "PIXEL_PITCH": problem.columns.stride * image.channels,
        "ROW_TAP_PITCH": problem.rows.tap_step * row,
        "COLUMN_TAP_PITCH": problem.columns.tap_step * image.channels,
    }


def sum_tasks(kernel: Kernel, parts: Tensor) -> Job:
    return combine(kernel, parts, "sum_tasks", {"SIZE": kernel.domain.size})


def combine(kernel: Kernel, parts: Tensor, template: str, constants: dict[str, int]) -> Job:
    name, comments = f"{kernel_name(kernel)}_total", ["Adds up the tasks' weight gradients, in a fixed order."]
    constants = constants | {"TASK_PITCH": aligned(parts.shape.size)}
    return Job(name, comments, template, constants, {"parts": parts}, {"result": kernel.members[0]})

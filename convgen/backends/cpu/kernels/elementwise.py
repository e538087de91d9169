"""Jobs that move or transform data with little arithmetic: maps, reductions, splices, resampling."""

from dataclasses import replace
from itertools import accumulate
from math import prod

from convgen.backends.common.formulas import literal, uses
from convgen.backends.common.names import kernel_name, kernel_summary
from convgen.backends.cpu.kernels.epilogue import can_fold, is_one_pixel, write_epilogue
from convgen.backends.cpu.kernels.fused import fused_jobs
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.kernels.per_sample import SampleWriter, goes_by_sample
from convgen.backends.cpu.kernels.tiles import segments
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.expr import SAMPLES
from convgen.graph.geometry import BandMatrix
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Concat, GridSample, Over, Permute, Resample

_PIXELS_TO_REPEAT = 128  # that pay for repeating the values of many channels once
_PIXELS_AHEAD = 16


def plan_map(kernel: Kernel, setup: Setup) -> list[Job]:
    domain, by_sample = kernel.domain, goes_by_sample(kernel)
    fold = _best_fold(domain.pixels, domain.channels, setup.lanes) if can_fold(kernel, by_sample) else 1
    strip = _strip(kernel, domain.channels * fold, setup)
    constants = {"PIXELS": domain.pixels // fold, "CHANNELS": domain.channels * fold, "STRIP": strip}
    if by_sample:
        writer = SampleWriter(kernel, setup, fold, strip)
        template, epilogue = "map_by_sample", writer.write()
        constants["SEGMENTS"] = writer.segments
    else:
        plain = "map_channels" if is_one_pixel(kernel) else "map"
        template = "reduce_channels" if kernel.over is Over.CHANNELS else plain
        epilogue = write_epilogue(kernel, setup, fold, strip)
    plan = {"pixels": "samples * PIXELS" if domain.batched else "PIXELS"}
    notes = [f"{fold} pixels lie side by side in the lanes."] if fold > 1 else []
    # Putting sums away pays only for a whole strip.
    wanted = min(ceil_div(strip, domain.pixels), setup.task_samples) if kernel.over is Over.BATCH else 1
    job, *finishers = fused_jobs(kernel, epilogue, template, constants, {}, plan, notes, wanted_samples=wanted)
    return [replace(job, prepares=not kernel.reductions and SAMPLES not in uses(kernel.steps)), *finishers]


def _best_fold(pixels: int, channels: int, lanes: int) -> int:
    """The fewest pixels that, taken together, waste the fewest lanes."""
    most = lanes if channels < 2 * lanes else min(lanes, pixels // _PIXELS_TO_REPEAT)
    folds = [1, *(fold for fold in range(2, most + 1) if pixels % fold == 0)]
    return min(folds, key=lambda fold: ceil_div(fold * channels, lanes) / fold)


def _strip(kernel: Kernel, channels: int, setup: Setup) -> int:
    """Enough pixels to pay for putting sums away, but few enough that their operands stay in the first cache.

    With no sums, one pixel at a time goes straight through memory.
    """
    return 1 if channels > setup.lanes and not kernel.reductions else max(8, min(64, setup.l1_reals // 4 // channels))


def plan_splice(kernel: Kernel, op: Concat, setup: Setup) -> list[Job]:
    reads = {f"part_{number}": part for number, part in enumerate(op.parts, 1)}
    firsts = accumulate(map(len, op.channels), initial=0)
    parts = [
        {"pointer": name, "pitch": part.shape.channels, "skipped": taken.start, "channels": len(taken), "first": first}
        for (name, part), taken, first in zip(reads.items(), op.channels, firsts, strict=False)
    ]
    constants = {
        "PIXELS": kernel.domain.pixels,
        "PARTS": len(parts),
        "STRIP": _strip(kernel, kernel.domain.channels, setup),
    }
    # Reading a part of each pixel defeats the processor's own prefetching.
    plan = {"parts": parts, "ahead": _PIXELS_AHEAD if setup.is_far(kernel.domain) else 0}
    return fused_jobs(kernel, write_epilogue(kernel, setup), "splice", constants, reads, plan)


def plan_resample(kernel: Kernel, op: Resample, setup: Setup) -> list[Job]:
    def table(blend: BandMatrix) -> dict[str, object]:
        weights = [literal(weight, setup.options.precision) for band in blend.weights for weight in band]
        offsets = list(accumulate(map(len, blend.weights), initial=0))
        return {"starts": blend.starts, "offsets": offsets, "weights": weights or ["0"]}

    domain, source = kernel.domain, op.source.shape
    constants = {
        "HEIGHT": domain.height,
        "WIDTH": domain.width,
        "CHANNELS": domain.channels,
        "SOURCE_HEIGHT": source.height,
        "SOURCE_WIDTH": source.width,
        "STRIP": min(domain.width, _strip(kernel, domain.channels, setup)),
        **segments(domain.width, domain.channels, setup),
    }
    row_shift, column_shift = op.rows.shift, op.columns.shift
    if len(kernel.members) == 1 and row_shift is not None and column_shift is not None:
        constants |= {"ROW_SHIFT": row_shift, "COLUMN_SHIFT": column_shift}
        reads, writes = {"source": op.source}, {"result": kernel.members[0]}
        return [Job(kernel_name(kernel), kernel_summary(kernel), "shift", constants, reads, writes)]
    for axis, blend in (("ROW", op.rows), ("COLUMN", op.columns)):
        lengths = set(map(len, blend.weights))
        constants[f"{axis}_TAPS"] = max(lengths) if len(lengths) == 1 else 0
    plan = {"tables": {"row": table(op.rows), "column": table(op.columns)}}
    return fused_jobs(kernel, write_epilogue(kernel, setup), "resample", constants, {"source": op.source}, plan)


def plan_warp(kernel: Kernel, op: GridSample) -> list[Job]:
    shape = kernel.domain
    constants = {"HEIGHT": shape.height, "WIDTH": shape.width, "PIXELS": shape.pixels, "CHANNELS": shape.channels}
    reads, writes = {"source": op.source, "rows": op.rows, "columns": op.columns}, {"result": kernel.members[0]}
    plan = {"blends": op.interpolates}
    return [Job(kernel_name(kernel), kernel_summary(kernel), "warp", constants, reads, writes, {"plan": plan})]


def plan_permute(kernel: Kernel, op: Permute, setup: Setup, destination: str = "") -> list[Job]:
    """`destination` is C for where `sample` goes, if not to the kernel's own tensor."""
    shape, axes, order = op.source.shape, op.axes, op.order
    plan = {
        "samples": "samples" if shape.batched else "1",
        "destination": destination or "result + sample * SIZE",
        "axes": [{"index": f"i{axis}", "size": axes[axis]} for axis in order],
        "offset": " + ".join(f"i{axis} * {prod(axes[axis + 1 :])}" for axis in range(len(axes))),
    }
    writes = {} if destination else {"result": kernel.members[0]}
    name, comments = kernel_name(kernel), kernel_summary(kernel)
    template, constants = "permute", {"SIZE": shape.size}
    if order == (1, 0) and min(axes) >= setup.lanes:
        template = "transpose"
        constants |= {"ROWS": axes[0], "COLUMNS": axes[1], "BAND": 4 * setup.lanes}
    return [Job(name, comments, template, constants, {"source": op.source}, writes, {"plan": plan})]

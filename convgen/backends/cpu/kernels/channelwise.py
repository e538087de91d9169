"""Jobs that slide a window over each channel by itself: max-pooling and depthwise convolution."""

from dataclasses import replace

from convgen.backends.cpu.kernels.epilogue import write_epilogue
from convgen.backends.cpu.kernels.fused import fused_jobs
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.kernels.tiles import segments
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import Axis, AxisReads
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, MaxPool, PoolGather

_MOST_UNROLLED_TAPS = 49


def plan_window(kernel: Kernel, op: MaxPool | PoolGather | Conv, setup: Setup) -> list[Job]:
    transposed = not isinstance(op, MaxPool) and op.transposed
    rows, columns = (_sweep(axis, transposed) for axis in (op.window.rows, op.window.columns))
    reads = {"source": op.source}
    plan: dict[str, object] = {}
    if isinstance(op, Conv):
        template = "depthwise"
        reads["weights"] = op.weights
    elif isinstance(op, PoolGather):
        template = "route"
        reads["winners"] = op.indices
        plan["winner_index"] = "at" if transposed else "pixel * CHANNELS + c"
    else:
        template = "max_pool"

    source = op.source.shape
    constants = {
        "HEIGHT": kernel.domain.height,
        "WIDTH": kernel.domain.width,
        "CHANNELS": source.channels,
        "SOURCE_HEIGHT": source.height,
        "SOURCE_WIDTH": source.width,
        "KERNEL_WIDTH": op.window.columns.kernel,
        "COLUMN_PHASES": len(columns.phases),
        **segments(columns.phases[0].results, source.channels, setup),
        **_axis_constants("ROW", rows),
        **_axis_constants("COLUMN", columns),
    }
    unrolled = constants["MOST_ROW_TAPS"] * constants["MOST_COLUMN_TAPS"] <= _MOST_UNROLLED_TAPS
    plan |= {
        "rows": _phases(rows),
        "columns": _phases(columns),
        "tap_loop": "UNROLL " if unrolled else "",
        "phase_loop": "UNROLL " if len(columns.phases) == 2 else "",
    }
    return fused_jobs(
        kernel, write_epilogue(kernel, setup, lookahead=kernel.domain.width), template, constants, reads, plan
    )


def _sweep(axis: Axis, transposed: bool) -> AxisReads:
    """A lone window has no use for its stride, which would give its transpose a phase for each cell."""
    is_long_and_alone = axis.windows == 1 and axis.kernel > _MOST_UNROLLED_TAPS
    return (replace(axis, stride=1) if is_long_and_alone else axis).reads(transposed)


def _axis_constants(axis: str, sweep: AxisReads) -> dict[str, int]:
    """TAPS is the number of taps where every result has as many, all inside the source, and otherwise 0."""
    counts = {len(phase.taps) for phase in sweep.phases}
    return {
        f"{axis}_STEP": sweep.result_step,
        f"{axis}_STRIDE": sweep.stride,
        f"{axis}_TAP_STEP": sweep.tap_step,
        f"{axis}_KERNEL_STEP": next((p.taps[1] - p.taps[0] for p in sweep.phases if len(p.taps) > 1), 1),
        f"MOST_{axis}_TAPS": max(1, *counts),
        f"{axis}_TAPS": counts.pop() if len(counts) == 1 and sweep.halo == (0, 0) else 0,
    }


def _phases(sweep: AxisReads) -> list[dict[str, int]]:
    return [
        {
            "first": phase.first,
            "results": phase.results,
            "first_tap": phase.taps[0] if phase.taps else 0,
            "taps": len(phase.taps),
            "origin": phase.origin,
        }
        for phase in sweep.phases
    ]

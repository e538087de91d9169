"""Lays weights out as one contiguous panel for each tile's filters, in the order that the tile reads them."""

from convgen.backends.cpu.kernels.conv_shape import Problem
from convgen.backends.cpu.kernels.job import Job, helper
from convgen.backends.cpu.machine import Setup, ceil_div
from convgen.graph.primitives import Conv
from convgen.graph.tensor import Tensor, per_channel


def pack(
    head: Tensor, op: Conv, problem: Problem, width: int, setup: Setup, fold: int = 1, rarely_read: bool = True
) -> tuple[Tensor, dict[str, int], list[Job]]:
    """The weights in panels of `width` filters, the constants that address them, and the job that makes them.

    Where they already lie in the right order, and are `rarely_read`, they stay where they are.
    """
    folded = problem.folded(fold)
    panels = ceil_div(folded.filters, width)
    constants = {"GROUPS": problem.groups, "DEPTH": problem.depth, "FILTERS": folded.filters, "PANELS": panels}
    constants["PANEL_WIDTH"] = width
    in_order = not op.transposed and fold == 1 and problem.groups == 1
    if in_order and (rarely_read or problem.filters == width):
        return op.weights, constants | {"PANEL_PITCH": width, "WEIGHT_PITCH": problem.filters}, []

    row_taps, column_taps = ([k for phase in s.phases for k in phase.taps] for s in (problem.rows, problem.columns))
    taps = [ky * op.window.columns.kernel + kx for ky in row_taps for kx in column_taps]
    constants["PANEL_PITCH"] = folded.kernel_height * folded.kernel_width * problem.depth * width
    packed = helper(head, "panels", per_channel(problem.groups * panels * constants["PANEL_PITCH"]))
    if fold > 1:
        template, action = "pack_folded", "Spreads the weights over the widened kernel"
        own = {
            "FOLD": fold,
            "FILTERS": problem.filters,
            "STRIDE": problem.columns.stride,
            "KERNEL_HEIGHT": problem.kernel_height,
            "KERNEL_WIDTH": problem.kernel_width,
            "FOLDED_WIDTH": folded.kernel_width,
            "DEPTH_STEP": 1 if op.transposed else problem.filters,
            "FILTER_STEP": problem.depth if op.transposed else 1,
        }
    elif op.transposed:
        template, action = "pack_transposed", "Rotates the kernel and swaps channels with filters"
        own = {"TAPS": len(taps), "BLOCKS": ceil_div(problem.filters, setup.lanes)}
    else:
        template, action = "pack", "Copies the weights"
        own = {"TAPS": len(taps)}
    job = Job(
        f"{head.origin.name}_{template}",
        [f"{action}, into panels of {width} filters."],
        template,
        constants | own,
        {"weights": op.weights},
        {"packed": packed},
        {"plan": {"taps": taps}},
        prepares=True,
    )
    return packed, constants | {"WEIGHT_PITCH": width}, [job]

"""Picks the planner for each kernel."""

from convgen.backends.cpu.kernels.channelwise import plan_window
from convgen.backends.cpu.kernels.conv_selection import plan_contraction, plan_weight_gradient
from convgen.backends.cpu.kernels.elementwise import (
    plan_map,
    plan_permute,
    plan_resample,
    plan_splice,
    plan_warp,
)
from convgen.backends.cpu.kernels.input_output import plan_input, plan_output
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.kernels.planar import plan_planar, suits_planes
from convgen.backends.cpu.kernels.weight_gradient import plan_depthwise_gradient
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import (
    Concat,
    Conv,
    GridSample,
    Input,
    MaxPool,
    Output,
    Permute,
    PoolGather,
    Resample,
    WeightGradient,
    storage,
)
from convgen.graph.programs import Program
from convgen.graph.tensor import Shape


def plan_program(program: Program, setup: Setup) -> list[Job]:
    """A plan may read past a kernel to its operands, so kernels that nothing needs any more are left out."""
    needed = set(program.state_offsets)
    jobs: list[Job] = []
    for kernel in reversed(program.kernels):
        if isinstance(kernel.members[0].op, Output) or needed.intersection(kernel.writes):
            planned = _plan_kernel(kernel, setup)
            needed.update(storage(tensor) for job in planned for tensor in job.reads.values())
            jobs += reversed(planned)
    return jobs[::-1]


def _plan_kernel(kernel: Kernel, setup: Setup) -> list[Job]:
    """The jobs that compute a kernel, in order."""
    match op := kernel.head.op if kernel.head else None:
        case None:
            return plan_planar(kernel, setup) if suits_planes(kernel, setup) else plan_map(kernel, setup)
        case Conv() if not _is_depthwise(op.weights.shape, op.groups):
            return plan_contraction(kernel, op, setup)
        case Conv() | MaxPool() | PoolGather():
            return plan_window(kernel, op, setup)
        case WeightGradient() if _is_depthwise(kernel.domain, op.groups):
            return plan_depthwise_gradient(kernel, op, setup)
        case WeightGradient():
            return plan_weight_gradient(kernel, op, setup)
        case Concat():
            return plan_splice(kernel, op, setup)
        case Resample():
            return plan_resample(kernel, op, setup)
        case GridSample():
            return plan_warp(kernel, op)
        case Output():
            return plan_output(kernel, op, setup)
        case Permute():
            return plan_permute(kernel, op, setup)
        case Input():
            return plan_input(kernel, op, setup)
    raise AssertionError(f"no plan for {op}")


def _is_depthwise(weights: Shape, groups: int) -> bool:
    return groups > 1 and weights.width == 1 and weights.channels == groups

"""Chooses, by cost, among the algorithms for a convolution."""

from dataclasses import replace
from typing import Any, TypeAlias

from convgen.backends.common.names import kernel_name
from convgen.backends.cpu.kernels import (
    direct_conv,
    paired,
    polyphase,
    sparse,
    sparse_loops,
    tiles,
    transposed_gemm,
    weight_gradient,
    winograd,
    winograd_conv,
    winograd_gradient,
)
from convgen.backends.cpu.kernels.axes import window_reads
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.direct_conv import DirectPlan
from convgen.backends.cpu.kernels.epilogue import can_fold
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.kernels.paired import PairedPlan
from convgen.backends.cpu.kernels.polyphase import PolyphasePlan
from convgen.backends.cpu.kernels.sparse import SparsePlan
from convgen.backends.cpu.kernels.transposed_gemm import TransposedGemmPlan
from convgen.backends.cpu.kernels.weight_gradient import WeightGradientPlan
from convgen.backends.cpu.kernels.winograd import WinogradPlan
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import Window
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, WeightGradient

DataPlan: TypeAlias = DirectPlan | PairedPlan | TransposedGemmPlan | WinogradPlan | PolyphasePlan | SparsePlan
WeightPlan: TypeAlias = WeightGradientPlan | PairedPlan | WinogradPlan | PolyphasePlan | SparsePlan


def plan_conv(kernel: Kernel, op: Conv, setup: Setup) -> list[Job]:
    channels, filters = op.source.shape.channels // op.groups, kernel.domain.channels // op.groups
    problem = ConvProblem(window_reads(op.window, op.transposed), op.groups, channels, filters)
    plans: list[DataPlan] = [
        *direct_conv.candidates(problem, can_fold(kernel), op.transposed, setup),
        *paired.candidates(problem, op, setup),
        *winograd.candidates(problem, not kernel.origin.backward, setup),
        *polyphase.candidates(kernel, op, setup),
        *transposed_gemm.candidates(problem, op, setup),
        *sparse.data_candidates(kernel, op, setup),
    ]
    match plan := tiles.choose(sorted(plans, key=lambda plan: plan.cycles)):
        case WinogradPlan():
            jobs = winograd_conv.jobs(kernel, op, problem, plan, setup)
        case PolyphasePlan():
            jobs = polyphase.jobs(kernel, op, plan, setup)
        case SparsePlan():
            jobs = sparse_loops.data_jobs(kernel, op, plan, setup)
        case PairedPlan():
            jobs = paired.jobs(kernel, op, plan, setup)
        case TransposedGemmPlan():
            jobs = transposed_gemm.jobs(kernel, op, problem, plan, setup)
        case _:
            jobs = direct_conv.jobs(kernel, op, problem, plan, setup)
    return _with_cost(jobs, kernel, op.window, problem, plan, setup)


def plan_weight_gradient(kernel: Kernel, op: WeightGradient, setup: Setup) -> list[Job]:
    channels, filters = kernel.domain.width, kernel.domain.channels // op.groups
    problem = ConvProblem(window_reads(op.window), op.groups, channels, filters)
    prefers_copies = weight_gradient.affords_copies(problem, setup.shares, setup.shares, setup)
    # Sparse plans need copies, which many threads seldom prefer. There they compete with the preferred kind, by cost.
    sparse_kind = prefers_copies if setup.has_many_threads else True
    sparse_plans = sparse.weight_candidates(kernel, op, setup) if setup.splits_samples else []
    plans: list[WeightPlan] = []
    for has_copies in (prefers_copies, not prefers_copies):
        alike: list[WeightPlan] = [
            *weight_gradient.candidates(problem, has_copies, setup),
            *paired.gradient_candidates(problem, op, has_copies, setup),
            *winograd.gradient_candidates(problem, has_copies, setup),
            *polyphase.gradient_candidates(kernel, op, has_copies, setup),
            *(sparse_plans if has_copies == sparse_kind else ()),
        ]
        plans += sorted(alike, key=lambda plan: plan.cycles)
    match plan := tiles.choose(plans):
        case WinogradPlan():
            jobs = winograd_gradient.jobs(kernel, op, problem, plan, setup)
        case PolyphasePlan():
            jobs = polyphase.weight_jobs(kernel, op, plan, setup)
        case SparsePlan():
            jobs = sparse_loops.weight_jobs(kernel, op, plan, setup)
        case PairedPlan():
            jobs = paired.weight_jobs(kernel, op, plan, setup)
        case _:
            jobs = weight_gradient.jobs(kernel, op, problem, plan, setup)
    return _with_cost(jobs, kernel, op.window, problem, plan, setup)


def _with_cost(
    jobs: list[Job], kernel: Kernel, window: Window, problem: ConvProblem, plan: DataPlan | WeightPlan, setup: Setup
) -> list[Job]:
    problem, plan = (plan.problem, plan.plan) if isinstance(plan, PolyphasePlan) else (problem, plan)
    multiply_adds, speedup = window.positions * problem.weights, 1.0
    match plan:
        case WinogradPlan():
            multiply_adds, speedup = (
                winograd.multiply_adds(problem, plan),
                setup.machine.int16_dots if plan.in_int16 else 1,
            )
        case SparsePlan():
            multiply_adds = plan.pool.source.shape.pixels * problem.weights
        case PairedPlan():
            speedup = setup.machine.bfloat16_dots
    cycles, name = max(plan.cycles, multiply_adds / (2 * setup.lanes * speedup)), kernel_name(kernel)
    costs: dict[str, Any] = {"cycles": cycles, "multiply_adds": multiply_adds, "speedup": speedup}
    if not isinstance(plan, SparsePlan):
        costs["spare_cycles"] = multiply_adds / (2 * setup.lanes * speedup)
    return [replace(job, **costs) if job.name == name else job for job in jobs]

"""Chooses, by cost, among the algorithms for a contraction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from convgen.backends.common.names import kernel_name
from convgen.backends.cpu.kernels import direct_conv as convolution
from convgen.backends.cpu.kernels import pooled_gradients as sparse
from convgen.backends.cpu.kernels import tiles, weight_gradient, winograd
from convgen.backends.cpu.kernels import transposed_gemm as sideways
from convgen.backends.cpu.kernels.conv_shape import Problem
from convgen.backends.cpu.kernels.epilogue import can_fold
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, WeightGradient

DataPlan: TypeAlias = convolution.Plan | sideways.Plan | winograd.Plan | sparse.Plan
WeightPlan: TypeAlias = weight_gradient.Plan | winograd.Plan | sparse.Plan


def plan_contraction(kernel: Kernel, op: Conv, setup: Setup) -> list[Job]:
    rows, columns = op.window.rows.reads(op.transposed), op.window.columns.reads(op.transposed)
    depth, filters = op.source.shape.channels // op.groups, kernel.domain.channels // op.groups
    problem = Problem(rows, columns, op.groups, depth, filters)
    plans: list[DataPlan] = [
        *convolution.candidates(problem, can_fold(kernel), op.transposed, setup),
        *winograd.candidates(problem, not kernel.origin.backward, setup),
        *sideways.candidates(problem, op, setup),
        *sparse.data_candidates(kernel, op, setup),
    ]
    match plan := tiles.choose(sorted(plans, key=lambda plan: plan.cycles)):
        case winograd.Plan():
            jobs = winograd.jobs(kernel, op, problem, plan, setup)
        case sparse.Plan():
            jobs = sparse.data_jobs(kernel, op, plan, setup)
        case sideways.Plan():
            jobs = sideways.jobs(kernel, op, problem, plan, setup)
        case _:
            jobs = convolution.jobs(kernel, op, problem, plan, setup)
    return _with_cost(jobs, kernel, op, problem, plan, setup)


def plan_weight_gradient(kernel: Kernel, op: WeightGradient, setup: Setup) -> list[Job]:
    depth, filters = kernel.domain.width, kernel.domain.channels // op.groups
    problem = Problem(op.window.rows.reads(), op.window.columns.reads(), op.groups, depth, filters)
    # A copy of large weights for each thread costs more traffic, and memory, than sharing the operands does.
    operands = setup.task_samples * problem.pixels * op.groups * (depth + filters)
    prefers_copies = 4 * problem.weights <= operands
    plans: list[WeightPlan] = []
    for has_copies in (prefers_copies, not prefers_copies):
        alike: list[WeightPlan] = [
            *weight_gradient.candidates(problem, has_copies, setup),
            *winograd.gradient_candidates(problem, has_copies, setup),
            *(sparse.weight_candidates(kernel, op, setup) if has_copies and setup.splits_samples else ()),
        ]
        plans += sorted(alike, key=lambda plan: plan.cycles)
    match plan := tiles.choose(plans):
        case winograd.Plan():
            jobs = winograd.gradient_jobs(kernel, op, problem, plan, setup)
        case sparse.Plan():
            jobs = sparse.weight_jobs(kernel, op, plan, setup)
        case _:
            jobs = weight_gradient.jobs(kernel, op, problem, plan, setup)
    return _with_cost(jobs, kernel, op, problem, plan, setup)


def _with_cost(
    jobs: Sequence[Job],
    kernel: Kernel,
    op: Conv | WeightGradient,
    problem: Problem,
    plan: DataPlan | WeightPlan,
    setup: Setup,
) -> list[Job]:
    match plan:
        case winograd.Plan():
            multiply_adds = winograd.multiply_adds(problem, plan)
        case sparse.Plan():
            multiply_adds = plan.route.source.shape.pixels * problem.weights
        case _:
            multiply_adds = op.window.positions * problem.weights
    return [
        replace(job, cycles=max(plan.cycles, multiply_adds / (2 * setup.lanes)), multiply_adds=multiply_adds)
        if job.name == kernel_name(kernel)
        else job
        for job in jobs
    ]

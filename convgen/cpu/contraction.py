"""Chooses, by cost, among the algorithms for a contraction."""

from convgen.cpu import convolution, sparse, tiles, weight_gradient, winograd
from convgen.cpu.epilogue import can_fold
from convgen.cpu.job import Job
from convgen.cpu.machine import Setup
from convgen.cpu.problem import Problem
from convgen.graph.fusion import Kernel
from convgen.graph.primitives import Contract, WeightGradient


def plan_contraction(kernel: Kernel, op: Contract, setup: Setup) -> list[Job]:
    rows, columns = op.window.rows.sweep(op.transposed), op.window.columns.sweep(op.transposed)
    depth, filters = op.source.shape.channels // op.groups, kernel.domain.channels // op.groups
    problem = Problem(rows, columns, op.groups, depth, filters)
    plans: list[convolution.Plan | winograd.Plan | sparse.Plan] = [
        *convolution.candidates(problem, can_fold(kernel), setup),
        *winograd.candidates(problem, setup),
        *sparse.data_candidates(kernel, op, setup),
    ]
    plan = tiles.choose(sorted(plans, key=lambda plan: plan.cycles))
    if isinstance(plan, winograd.Plan):
        return winograd.jobs(kernel, op, problem, plan, setup)
    if isinstance(plan, sparse.Plan):
        return sparse.data_jobs(kernel, op, plan, setup)
    return convolution.jobs(kernel, op, problem, plan, setup)


def plan_weight_gradient(kernel: Kernel, op: WeightGradient, setup: Setup) -> list[Job]:
    depth, filters = kernel.domain.width, kernel.domain.channels // op.groups
    problem = Problem(op.window.rows.sweep(), op.window.columns.sweep(), op.groups, depth, filters)
    # A copy of large weights for each thread costs more traffic, and memory, than sharing the operands does.
    operands = setup.task_samples * problem.pixels * op.groups * (depth + filters)
    prefers_copies = 4 * problem.weights <= operands
    plans: list[weight_gradient.Plan | winograd.Plan | sparse.Plan] = []
    for has_copies in (prefers_copies, not prefers_copies) if setup.splits_samples else (False,):
        alike: list[weight_gradient.Plan | winograd.Plan | sparse.Plan] = [
            *weight_gradient.candidates(problem, has_copies, setup),
            *winograd.gradient_candidates(problem, has_copies, setup),
            *(sparse.weight_candidates(kernel, op, setup) if has_copies else ()),
        ]
        plans += sorted(alike, key=lambda plan: plan.cycles)
    plan = tiles.choose(plans)
    if isinstance(plan, winograd.Plan):
        return winograd.gradient_jobs(kernel, op, problem, plan, setup)
    if isinstance(plan, sparse.Plan):
        return sparse.weight_jobs(kernel, op, plan, setup)
    return weight_gradient.jobs(kernel, op, problem, plan, setup)

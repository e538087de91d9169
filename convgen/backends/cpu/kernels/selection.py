"""Picks the planner for each kernel."""

from dataclasses import replace
from functools import partial

from convgen.backends.cpu.kernels import rowwise
from convgen.backends.cpu.kernels.code import Code
from convgen.backends.cpu.kernels.conv_selection import plan_conv, plan_weight_gradient
from convgen.backends.cpu.kernels.copies import plan_concat, plan_permute
from convgen.backends.cpu.kernels.depthwise import is_depthwise, plan_depthwise, plan_depthwise_gradient
from convgen.backends.cpu.kernels.history import plan_history
from convgen.backends.cpu.kernels.index import as_index
from convgen.backends.cpu.kernels.input_output import plan_input, plan_output
from convgen.backends.cpu.kernels.job import Body, Job
from convgen.backends.cpu.kernels.maps import plan_map
from convgen.backends.cpu.kernels.planar import plan_planar, suits_planes
from convgen.backends.cpu.kernels.pools import plan_pool
from convgen.backends.cpu.kernels.resampling import plan_grid_sample, plan_resample
from convgen.backends.cpu.kernels.sharing import divided, for_sample_loops
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import (
    Concat,
    Conv,
    GridSample,
    History,
    Input,
    Map,
    MaxPool,
    Output,
    Permute,
    PoolGather,
    Resample,
    WeightGradient,
    storage,
)
from convgen.graph.programs import Program
from convgen.graph.tensor import DType, Tensor


def plan_program(program: Program, setup: Setup) -> list[Job]:
    """Plans the kernels last to first and drops dead ones: a sparse plan bypasses the max-pool's backward kernel."""
    needed = set(program.state_offsets)
    jobs: list[Job] = []
    setup = for_sample_loops(program, setup)
    for kernel in reversed(program.kernels):
        if isinstance(kernel.members[0].op, Output) or needed.intersection(kernel.writes):
            planned = divided(kernel, partial(_plan_with_conversions, kernel), setup)
            needed.update(storage(tensor) for job in planned for tensor in job.reads.values())
            jobs += reversed(planned)
    return jobs[::-1]


def _plan_with_conversions(kernel: Kernel, setup: Setup) -> list[Job]:
    return [each for job in _plan_kernel(kernel, setup) for each in _with_conversions(job, setup)]


def _plan_kernel(kernel: Kernel, setup: Setup) -> list[Job]:
    """The jobs that compute a kernel, in order."""
    op = kernel.head.op if kernel.head else None
    if isinstance(op, Conv | WeightGradient) and op.is_exact:
        setup = replace(setup, options=replace(setup.options, products="exact"))
    match op:
        case Conv() | WeightGradient() if not op.sources[0].shape.batched:
            return _plan_matrix_product(kernel, op, setup)
        case None:
            return plan_planar(kernel, setup) if suits_planes(kernel, setup) else plan_map(kernel, setup)
        case Conv() | MaxPool() if rowwise.suits(kernel, setup):
            return rowwise.plan(kernel, op, setup)
        case Conv() if not is_depthwise(op.weights.shape, op.groups):
            return plan_conv(kernel, op, setup)
        case Conv():
            return plan_depthwise(kernel, op, setup)
        case MaxPool() | PoolGather():
            return plan_pool(kernel, op, setup)
        case WeightGradient() if is_depthwise(kernel.domain, op.groups):
            return plan_depthwise_gradient(kernel, op, setup)
        case WeightGradient():
            return plan_weight_gradient(kernel, op, setup)
        case Concat():
            return plan_concat(kernel, op, setup)
        case Resample():
            return plan_resample(kernel, op, setup)
        case GridSample():
            return plan_grid_sample(kernel, op)
        case Output():
            return plan_output(kernel, op, setup)
        case Permute():
            return plan_permute(kernel, op, setup)
        case History():
            return plan_history(kernel, op, setup)
        case Input():
            return plan_input(kernel, op, setup)
    raise AssertionError(f"no plan for {op}")


def _plan_matrix_product(kernel: Kernel, op: Conv | WeightGradient, setup: Setup) -> list[Job]:
    """A product with no samples is planned as that of a single one."""

    def on_one_sample(body: Body, code: Code) -> None:
        code.samples = as_index(1)
        body(code)
        code.limit_samples(setup.options.batch)

    own = replace(setup, options=replace(setup.options, batch=1))
    jobs = plan_conv(kernel, op, own) if isinstance(op, Conv) else plan_weight_gradient(kernel, op, own)
    batch = setup.options.batch
    return [
        replace(
            job,
            body=partial(on_one_sample, job.body),
            cycles=job.cycles / batch,
            multiply_adds=job.multiply_adds / batch,
        )
        for job in jobs
    ]


def _with_conversions(job: Job, setup: Setup) -> list[Job]:
    """The job, behind a conversion to reals of each operand whose element type it cannot load."""
    copies = {
        name: Tensor(tensor.shape, Map(tensor), tensor.origin, f"{tensor.role}_real")
        for name, tensor in job.reads.items()
        if tensor.dtype is not DType.REAL and name not in job.converts
    }
    kernels = (Kernel(copy.shape, None, (copy,), (), (copy,), {}) for copy in copies.values())
    conversions = [each for kernel in kernels for each in plan_map(kernel, setup)]
    return [*conversions, replace(job, reads={**job.reads, **copies}) if copies else job]

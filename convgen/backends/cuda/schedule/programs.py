"""Turns each program into launches, and gives each buffer its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convgen.backends.common.arena import place
from convgen.backends.cuda.feed import feed_jobs, state_argument
from convgen.backends.cuda.kernels.plan import Buffer, CudaOptions, Job, LaunchPlan, buffer_size
from convgen.backends.cuda.schedule.jobs import plan_jobs
from convgen.backends.cuda.schedule.launches import pack_launches
from convgen.graph.primitives import Output
from convgen.graph.programs import Program
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda.module import Argument


@dataclass(frozen=True)
class Placed:
    """A launch, with an argument for each parameter."""

    job: Job
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Schedule:
    """Programs run one at a time, and share the arena. Sizes are in bytes."""

    options: CudaOptions
    launches: dict[str, list[Placed]]
    arena_size: int
    output_offsets: dict[Tensor, int]  # where programs leave their per-sample outputs in the arena


def choose(candidates: Sequence[LaunchPlan]) -> LaunchPlan:
    """Tests replace this, to force each candidate."""
    return min(candidates, key=lambda plan: plan.cost)


def schedule(
    programs: Sequence[Program],
    options: CudaOptions,
    chooser: Callable[[Sequence[LaunchPlan]], LaunchPlan] | None = None,
) -> Schedule:
    launches, arena_size = {}, 0
    output_offsets: dict[Tensor, int] = {}
    for program in programs:
        jobs = plan_jobs(program, options, chooser or choose)
        jobs += feed_jobs(program, jobs)
        results = [k.head for k in program.kernels if k.head and isinstance(k.head.op, Output)]
        packed = pack_launches(jobs, {*program.state_offsets, *results}, options)
        launches[program.name], offsets, size = _place(packed, program, results, options)
        arena_size = max(arena_size, size)
        output_offsets |= {tensor: offsets[tensor] for tensor in results}
    return Schedule(options, launches, arena_size, output_offsets)


def _place(
    jobs: list[Job], program: Program, results: list[Tensor], options: CudaOptions
) -> tuple[list[Placed], dict[Buffer, int], int]:
    moments = [[parameter.buffer for parameter in job.call.parameters] for job in jobs]
    sizes: dict[Buffer, int] = {
        buffer: buffer_size(buffer, options.batch) * options.real_bytes
        for buffers in moments
        for buffer in buffers
        if not isinstance(buffer, Argument) and buffer not in program.state_offsets
    }
    offsets, arena_size = place([*moments, results], sizes)

    def argument(buffer: Buffer) -> Argument:
        if isinstance(buffer, Argument):
            return buffer
        if isinstance(buffer, Tensor) and buffer in program.state_offsets:
            return state_argument(buffer, program)
        return Argument("arena", offsets[buffer])

    placed = [Placed(job, tuple(map(argument, buffers))) for job, buffers in zip(jobs, moments, strict=True)]
    return placed, offsets, arena_size

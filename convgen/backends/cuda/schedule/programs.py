"""Turns each program into launches, and gives each buffer its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from convgen.backends.common.arena import place
from convgen.backends.cuda.kernels.plan import FEED, WARP, Buffer, Call, CudaOptions, Job, Parameter, Plan, buffer_size
from convgen.backends.cuda.schedule.jobs import plan_jobs
from convgen.backends.cuda.schedule.launches import pack_launches
from convgen.graph.primitives import Output
from convgen.graph.programs import Program, Programs
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda.module import Argument, Grid


@dataclass(frozen=True)
class Placed:
    """A launch, with an argument for each parameter."""

    job: Job
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Schedule:
    """Programs run one at a time, and share the arena. Sizes are in elements."""

    programs: Programs
    options: CudaOptions
    launches: dict[str, list[Placed]]
    arena_size: int
    result_offset: int | None  # where `predict` leaves a batch's outputs in the arena, if it has any


def choose(candidates: Sequence[Plan]) -> Plan:
    """Tests replace this, to force each candidate."""
    return min(candidates, key=lambda plan: plan.cost)


def schedule(
    programs: Programs, options: CudaOptions, chooser: Callable[[Sequence[Plan]], Plan] | None = None
) -> Schedule:
    launches, arena_size, result_offset = {}, 0, None
    for program in programs.all:
        jobs = plan_jobs(program, options, chooser or choose)
        jobs.append(_bookkeeping(program, programs, jobs))
        results = [k.head for k in program.kernels if k.head and isinstance(k.head.op, Output)]
        packed = pack_launches(jobs, {*program.state_offsets, *results}, options)
        launches[program.name], offsets, size = _place(packed, program, results, options.batch)
        arena_size, result_offset = max(arena_size, size), offsets[results[0]] if results else result_offset
    return Schedule(programs, options, launches, arena_size, result_offset)


def _place(
    jobs: list[Job], program: Program, results: list[Tensor], batch: int
) -> tuple[list[Placed], dict[Buffer, int], int]:
    moments = [[parameter.buffer for parameter in job.call.parameters] for job in jobs]
    sizes: dict[Buffer, int] = {
        buffer: buffer_size(buffer, batch)
        for buffers in moments
        for buffer in buffers
        if not isinstance(buffer, Argument) and buffer not in program.state_offsets
    }
    offsets, arena_size = place([*moments, results], sizes)

    def argument(buffer: Buffer) -> Argument:
        if isinstance(buffer, Argument):
            return buffer
        if isinstance(buffer, Tensor) and buffer in program.state_offsets:
            return Argument("state", program.state_offsets[buffer])
        return Argument("arena", offsets[buffer])

    placed = [Placed(job, tuple(map(argument, buffers))) for job, buffers in zip(jobs, moments, strict=True)]
    return placed, offsets, arena_size


def _bookkeeping(program: Program, programs: Programs, jobs: list[Job]) -> Job:
    """`gradients` leaves the step's controls in the state for `update`. The others end by moving the feed on.

    So the optimiser does not read the feed, and the end of a training step can share its launch.
    """
    layout = programs.layout
    if program is programs.gradients:
        name, summary = "keep_controls", "Puts this step's rate and other controls where the optimiser reads them."
        controls = Parameter("real*", "controls", Argument("state", layout.controls.start))
        parameters = controls, Parameter("const Feed*", "feed", FEED)
    else:
        name, summary = "end_step", "Files this step's loss and other metrics, and moves on to the next batch."
        metrics = Parameter("const real*", "metrics", Argument("state", layout.metrics.start))
        parameters = Parameter("Feed*", "feed", FEED), metrics
    call = Call(
        name, {"trains": program is programs.update}, parameters, Grid(0, 1), WARP, light=True, any_threads=True
    )
    return Job(name, [summary], call, needs=set(jobs) if program in (programs.predict, programs.evaluate) else set())

"""Plans a model's programs for one thread, and lays out the weights that they read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256

import numpy as np

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cpu.kernels.job import Job, is_batched
from convgen.backends.cpu.library import library_source
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.schedule.in_place import compacted
from convgen.backends.cpu.schedule.memory import Buffer, ScheduledProgram, assign_memory, tensors_of
from convgen.backends.cpu.schedule.prefetch import PrefetchGroup
from convgen.backends.cpu.schedule.regions import ParallelRegion, SampleLoop, Schedule, schedule
from convgen.backends.cpu.target import open_engine
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.graph.alignment import aligned
from convgen.graph.module import Graph, Module
from convgen.graph.primitives import Input, Output, storage
from convgen.graph.tensor import DType, Tensor
from convgen.graph.training import TRAINING_STEP
from convgen.runtime.engine import Array


@dataclass(frozen=True)
class Weights:
    """One array of the export."""

    values: Array
    starts: dict[int, Tensor]  # the tensor at each index

    @staticmethod
    def of(offsets: Mapping[Tensor, int], values: Mapping[Tensor, Array], setup: Setup, slack: int = 0) -> "Weights":
        starts = {offset // setup.real_bytes: tensor for tensor, offset in offsets.items()}
        end = max((start + aligned(tensor.shape.size) for start, tensor in starts.items()), default=0)
        weights = np.zeros(end + slack, setup.options.precision)
        for start, tensor in starts.items():
            weights[start : start + tensor.shape.size] = values[tensor]
        return Weights(weights, starts)


@dataclass(frozen=True)
class Bundle:
    plans: list[ScheduledProgram]
    weights: dict[str, Weights]  # by the end of the array's name
    ends: dict[str, Buffer] = field(default_factory=dict)  # one sample's inputs and outputs, if those stay in the arena


def for_inference(request: BuildRequest, setup: Setup, values: Mapping[Tensor, Array]) -> Bundle:
    (plan,), offsets, weights = _baked([schedule(request.program("predict"), setup)], setup, values)
    plan = replace(plan, program=replace(plan.program, state_offsets=offsets))
    placed, ends = _predicting(plan, setup)
    return Bundle([placed], {"weights": weights}, ends)


def _predicting(
    plan: Schedule, setup: Setup, frozen: Mapping[Tensor, int] = {}
) -> tuple[ScheduledProgram, dict[str, Buffer]]:
    """With the buffers of its inputs and outputs, if it takes one sample and leaves those in the arena."""
    if setup.options.batch > 1 or not (ends := _ends(plan)):
        return assign_memory(_small(plan, setup), setup, frozen), {}
    plan = _small(_with_ends_apart(plan, setup), setup)
    # The caller writes the inputs before any weights are packed, so they need their memory from then on.
    early = _one_by_one([*filter(_takes_input, plan.jobs)]) if plan.preparation else []
    placed = assign_memory(replace(plan, preparation=[*early, *plan.preparation]), setup, frozen)
    # The jobs that would copy the outputs out have kept them from being overwritten.
    placed = replace(placed, schedule=_without(plan, [*filter(_gives_output, plan.jobs)]))
    return placed, {name: placed.buffers[end] for name, end in ends.items()}


def _ends(plan: Schedule) -> dict[str, Tensor]:
    """By their arrays' names, what the program reads from the caller and gives back, if a single job does each."""
    members = [member for kernel in plan.program.kernels for member in kernel.members]
    ends = [(each.op.name, each) for each in members if isinstance(each.op, Input)]
    ends += [(each.op.name, storage(each.op.source)) for each in members if isinstance(each.op, Output)]
    is_plain = len(dict(ends)) == len(ends) and all(end.dtype is DType.REAL for _, end in ends)
    return dict(ends) if is_plain else {}


def _takes_input(job: Job) -> bool:
    return any(isinstance(tensor.op, Input) for tensor in job.writes.values())


def _gives_output(job: Job) -> bool:
    """Such a job writes to the caller's memory, and so to no tensor."""
    return not job.writes


def _with_ends_apart(plan: Schedule, setup: Setup) -> Schedule:
    """The inputs are all read first, and the outputs all written last, so that each keeps its memory."""

    def stage(job: Job) -> int:
        return -1 if _takes_input(job) else _gives_output(job)

    if (jobs := sorted(_jobs(plan.regions), key=stage)) == _jobs(plan.regions):
        return plan
    loops = [loop for region in plan.regions for loop in region.loops]
    if setup.machine.saves_memory and sum(len(loop.jobs) for loop in loops) == len(jobs):
        return replace(plan, regions=[ParallelRegion(loops=[SampleLoop(1, jobs, [PrefetchGroup(jobs)])])])
    return replace(plan, regions=_one_by_one(jobs))


def for_training(request: BuildRequest, training: Setup, values: Mapping[Tensor, Array]) -> Bundle:
    """The weights that change are the start of the state. A microcontroller has no room for packed copies of them."""
    one_sample, state = replace(training.options, batch=1), request.interface.state
    predicting = replace(training, options=one_sample, reuses_weights=not training.machine.saves_memory)
    setups = {**dict.fromkeys(TRAINING_STEP, training), "predict": predicting}
    schedules = [schedule(request.program(name), setup) for name, setup in setups.items()]
    schedules, offsets, frozen = _baked(schedules, training, {t: each for t, each in values.items() if t not in state})
    steps = [assign_memory(_small(plan, training), training, offsets) for plan in schedules[:-1]]
    predict, ends = _predicting(schedules[-1], predicting, offsets)
    changing = Weights.of({tensor: state[tensor].start for tensor in values if tensor in state}, values, training)
    return Bundle([*steps, predict], {"weights": changing, "frozen_weights": frozen}, ends)


def _baked(
    plans: list[Schedule], setup: Setup, values: Mapping[Tensor, Array]
) -> tuple[list[Schedule], dict[Tensor, int], Weights]:
    """Runs now the jobs that depend on `values` alone, so that the device can keep their results in read-only memory.

    Gives the plans without them, and the offsets and the array of what those read. Equal tensors are stored once.
    """
    known, baked = set(values), []
    for job, state in ((job, plan.program.state_offsets) for plan in plans for job in plan.jobs):
        is_constant = job.runs_late and not is_batched(job) and known.issuperset(map(storage, job.reads.values()))
        if is_constant and state.keys().isdisjoint(job.writes.values()):
            baked.append(job)
            known.update(job.writes.values())
    plans = [_without(plan, baked) for plan in plans]
    jobs = [job for plan in plans for job in plan.jobs]
    read = [tensor for tensor in dict.fromkeys(tensors_of(jobs)) if tensor in known]
    if wanted := [tensor for tensor in read if tensor not in values]:
        values = {**values, **_prepare(baked, setup, values, wanted)}
    offsets, places, end = {}, dict[bytes, int](), 0
    for tensor in read:
        offsets[tensor] = places.setdefault(sha256(values[tensor].tobytes()).digest(), end)
        end = max(end, offsets[tensor] + aligned(tensor.shape.size) * setup.real_bytes)
    return plans, offsets, Weights.of(offsets, values, setup, SLACK + max(job.overread for job in jobs))


def _without(plan: Schedule, jobs: list[Job]) -> Schedule:
    dropped = set(jobs)

    def kept(own: list[Job]) -> list[Job]:
        return [job for job in own if job not in dropped]

    def shorter(loop: SampleLoop) -> SampleLoop:
        return SampleLoop(loop.chunk, kept(loop.jobs), [replace(each, jobs=kept(each.jobs)) for each in loop.groups])

    def regions(own: list[ParallelRegion]) -> Iterator[ParallelRegion]:
        for old in own:
            loops = [shorter(loop) for loop in old.loops if kept(loop.jobs)]
            single = {thread: kept(each) for thread, each in old.single.items()}
            if (region := ParallelRegion(kept(old.replicated), kept(old.parallel), single, loops)).jobs:
                yield region

    return Schedule(plan.program, [*regions(plan.preparation)], [*regions(plan.regions)])


def _small(plan: Schedule, setup: Setup) -> Schedule:
    """In less memory. Buffers are reused only between regions, so one sample gets a region for each job."""
    if setup.machine.saves_memory:
        return compacted(plan, setup)
    if setup.options.batch > 1 or not setup.reuses_weights:
        return plan
    return Schedule(plan.program, _one_by_one(_jobs(plan.preparation)), _one_by_one(_jobs(plan.regions)))


def _prepare(
    jobs: list[Job], setup: Setup, values: Mapping[Tensor, Array], wanted: list[Tensor]
) -> dict[Tensor, Array]:
    """Runs the jobs on this machine, which can emulate any other's vectors. They stand in for an empty graph's."""
    module = Module("weights", {"prepare": Graph()}, dict.fromkeys([*values, *wanted], ()))
    request = BuildRequest(module, setup.options)
    plan = assign_memory(Schedule(request.program("prepare"), [], _one_by_one(jobs)), setup)
    engine = open_engine(request, lambda _: find_toolchain().build(library_source(request, [plan])))
    for tensor, stored in values.items():
        engine.write(tensor, stored)
    engine.run(("prepare",))
    return {tensor: engine.read(tensor) for tensor in wanted}


def _jobs(regions: list[ParallelRegion]) -> list[Job]:
    return [job for region in regions for job in region.jobs]


def _one_by_one(jobs: list[Job]) -> list[ParallelRegion]:
    """Only a sample loop has bands and a prefetcher."""
    return [ParallelRegion(parallel=[replace(job, band=0, prefetch_rate=0)]) for job in jobs]

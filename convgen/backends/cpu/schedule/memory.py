"""Gives each tensor of a schedule a buffer. Offsets and sizes are in bytes.

A tensor that lives only inside one sample loop holds one chunk, in the thread's scratch, and stays in its cache.
Other temporary tensors hold the whole batch, in the arena.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, TypeAlias

from convgen.backends.common.arena import Lead, place
from convgen.backends.cpu.kernels.job import Job, PartialSums, Private, Ring
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.schedule.bands import sample_pixels
from convgen.backends.cpu.schedule.regions import ParallelRegion, SampleLoop, Schedule
from convgen.graph.alignment import aligned
from convgen.graph.primitives import Stored, storage
from convgen.graph.tensor import DType, Tensor

Leads: TypeAlias = Mapping[tuple[Tensor, Tensor], Lead]  # by a result and a source


@dataclass(frozen=True)
class Buffer:
    space: Literal["state", "frozen", "arena", "scratch"]
    shape: tuple[int, ...]  # of a row
    rows: int = 1  # one for each sample of the batch, or for each share's partial sums
    offset: int = 0
    is_band: bool = False  # it holds only the pixels that its jobs are at


@dataclass(frozen=True)
class ScheduledProgram:
    """A schedule with its buffers."""

    schedule: Schedule
    setup: Setup
    buffers: dict[Tensor, Buffer]  # of each tensor that owns memory
    arena_size: int
    scratch_size: int
    overread: int


def assign_memory(schedule: Schedule, setup: Setup, frozen: Mapping[Tensor, int] = {}) -> ScheduledProgram:
    """`frozen` has the offsets of tensors in read-only memory, beside the state."""
    users = users_of(schedule.jobs)
    leads = leads_of(schedule.jobs, setup) if setup.machine.saves_memory else {}
    buffers = {tensor: _arena_buffer(tensor, setup) for tensor in users}
    for tensor in users.keys() & schedule.program.state_offsets:
        buffers[tensor] = replace(buffers[tensor], space="state", offset=schedule.program.state_offsets[tensor])
    for tensor in users.keys() & frozen:
        buffers[tensor] = replace(buffers[tensor], space="frozen", offset=frozen[tensor])

    def allocate(
        steps: list[list[Tensor]], wanted: dict[Tensor, Buffer], start: int = 0, leads: Leads | None = None
    ) -> int:
        """Gives the end of the memory that they take."""
        itemsizes = {tensor: tensor.dtype.itemsize(setup.options.precision) for tensor in wanted}
        offsets, size = place(steps, {t: b.rows * prod(b.shape) * itemsizes[t] for t, b in wanted.items()}, leads or {})
        buffers.update({tensor: replace(wanted[tensor], offset=start + offset) for tensor, offset in offsets.items()})
        return start + size

    def allocate_scratch(region: ParallelRegion) -> int:
        """The thread's own packed weights come first. After them, each loop reuses the same memory."""
        packed = {tensor: _scratch_buffer(tensor) for job in region.replicated for tensor in job.writes.values()}
        end = start = allocate([list(packed)], packed)
        for loop in (*region.loops, SampleLoop(0, region.whole_batch_jobs)):
            jobs, wanted = set(loop.jobs), {}
            for tensor in tensors_of(loop.jobs):
                if isinstance(tensor.op, Private):
                    wanted[tensor] = _scratch_buffer(tensor)
                elif loop.chunk and tensor.shape.batched and buffers[tensor].space == "arena" and users[tensor] <= jobs:
                    wanted[tensor] = _scratch_buffer(tensor, loop.chunk)
            steps = {job: tensors_of([job]) for job in loop.jobs}
            for group in (group for group in loop.groups if group.band):
                used, pixels = tensors_of(group.jobs), sample_pixels(group.jobs[0])
                steps |= dict.fromkeys(group.jobs, used)  # its jobs take turns, so no two of its tensors may overlap
                for tensor in (t for t in used if t in wanted and t.shape.batched and users[t] <= set(group.jobs)):
                    wanted[tensor] = Buffer("scratch", (group.band, tensor.shape.size // pixels), is_band=True)
            end = max(end, allocate(list(steps.values()), wanted, start, leads if loop.chunk else None))
        return end

    regions = (*schedule.preparation, *schedule.regions)
    scratch_size = max(map(allocate_scratch, regions), default=0)
    # Threads drift apart within a region, so the arena's memory is reused only after a barrier.
    steps = [tensors_of(region.jobs) for region in regions]
    prepared = {tensor for region in schedule.preparation for tensor in tensors_of(region.jobs)}
    steps.append([tensor for region in schedule.regions for tensor in tensors_of(region.jobs) if tensor in prepared])
    histories = [tensor for tensor in users if type(tensor.op) is Stored]  # in the arena where the state is read-only
    steps = [histories, *steps, histories]
    arena_size = allocate(steps, {tensor: buffer for tensor, buffer in buffers.items() if buffer.space == "arena"})
    overread = max((job.overread for job in schedule.jobs), default=0) * setup.real_bytes
    return ScheduledProgram(schedule, setup, buffers, arena_size, scratch_size, overread)


def workspace_sizes(programs: list[ScheduledProgram]) -> dict[str, int]:
    """Programs never run at once, so they share the arena and the scratch. Vector loads may pass the last buffer."""
    arena, scratch = max(each.arena_size for each in programs), max(each.scratch_size for each in programs)
    setup, overread = programs[0].setup, max(each.overread for each in programs)
    slack = setup.lanes - 1 if setup.machine.saves_memory else SLACK
    total = arena + setup.options.threads * scratch + overread + slack * setup.real_bytes
    return {"ARENA_SIZE": arena, "SCRATCH_SIZE": scratch, "WORKSPACE_SIZE": total}


def users_of(jobs: Iterable[Job]) -> dict[Tensor, set[Job]]:
    users: defaultdict[Tensor, set[Job]] = defaultdict(set)
    for job in jobs:
        for tensor in tensors_of([job]):
            users[tensor].add(job)
    return users


def leads_of(jobs: Iterable[Job], setup: Setup) -> Leads:
    """A job may read one tensor as several operands, and then each must allow the overlap."""
    leads: dict[tuple[Tensor, Tensor], Lead] = {}
    for job in jobs:
        results = [t for t in job.writes.values() if t.dtype is DType.REAL and not isinstance(t.op, Ring)]
        for source in (storage(job.reads[name]) for name in job.leads):
            names = [name for name, tensor in job.reads.items() if storage(tensor) is source]
            if source.dtype is DType.REAL and job.leads.keys() >= set(names):
                exact = tuple(job.exact_leads[name] * setup.real_bytes for name in names if name in job.exact_leads)
                lead = Lead(max(job.leads[name] for name in names) * setup.real_bytes, exact * (len(names) == 1))
                leads |= {(result, source): lead for result in results}
    return leads


def tensors_of(jobs: Iterable[Job]) -> list[Tensor]:
    return [storage(tensor) for job in jobs for tensor in job.tensors]


def _arena_buffer(tensor: Tensor, setup: Setup) -> Buffer:
    shape = tensor.shape
    if isinstance(tensor.op, PartialSums):
        return Buffer("arena", (aligned(shape.size),), tensor.op.copies)
    return Buffer("arena", (*shape.spatial, shape.channels), setup.options.batch if shape.batched else 1)


def _scratch_buffer(tensor: Tensor, samples: int = 1) -> Buffer:
    return Buffer("scratch", (samples, *tensor.shape.spatial, tensor.shape.channels))

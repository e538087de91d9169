"""Gives each tensor of a schedule its place.

What lives only inside one pass is the thread's scratch, holds one chunk, and stays in the thread's cache.
The rest holds the whole batch, in the arena.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from convgen.backends.common.arena import place
from convgen.backends.cpu.kernels.job import Job, PerTask, Private
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.schedule.regions import ParallelRegion, SampleLoop, Schedule
from convgen.graph.primitives import storage
from convgen.graph.state import aligned
from convgen.graph.tensor import Tensor


@dataclass(frozen=True)
class Place:
    region: Literal["state", "arena", "scratch"]
    offset: int  # in bytes, like all sizes here


@dataclass(frozen=True)
class Memory:
    places: dict[Tensor, Place]  # of each tensor that owns memory
    arena_size: int
    scratch_size: int
    overread: int


def assign_memory(plan: Schedule, setup: Setup) -> Memory:
    users: defaultdict[Tensor, set[Job]] = defaultdict(set)
    for job in plan.jobs:
        for tensor in _touched([job]):
            users[tensor].add(job)
    state_offsets, regions = plan.program.state_offsets, (*plan.preparation, *plan.regions)
    places = {tensor: Place("state", state_offsets[tensor]) for tensor in users if tensor in state_offsets}

    scratch_size = 0
    for region in regions:
        offsets, size = _scratch(region, users, places, setup)
        places |= {tensor: Place("scratch", offset) for tensor, offset in offsets.items()}
        scratch_size = max(scratch_size, size)

    # Threads drift apart within a region, so shared memory changes hands only at barriers.
    moments = [_touched(region.jobs) for region in regions]
    prepared = set(_touched([job for region in plan.preparation for job in region.jobs]))
    moments.append([tensor for region in plan.regions for tensor in _touched(region.jobs) if tensor in prepared])
    offsets, arena_size = place(
        moments, {t: _buffer_bytes(t, setup.options.batch, setup) for t in users if t not in places}
    )
    places |= {tensor: Place("arena", offset) for tensor, offset in offsets.items()}
    overread = max((job.overread for job in plan.jobs), default=0) * setup.real_bytes
    return Memory({tensor: places[tensor] for tensor in users}, arena_size, scratch_size, overread)


def workspace_sizes(memories: list[Memory], setup: Setup) -> dict[str, int]:
    """Programs never run at once, so they share the arena and the scratch."""
    arena, scratch = max(one.arena_size for one in memories), max(one.scratch_size for one in memories)
    total = arena + setup.options.threads * scratch + max(one.overread for one in memories) + SLACK * setup.real_bytes
    return {"ARENA_SIZE": arena, "SCRATCH_SIZE": scratch, "WORKSPACE_SIZE": total}


def _touched(jobs: list[Job]) -> list[Tensor]:
    return [storage(tensor) for job in jobs for tensor in job.tensors]


def _scratch(
    region: ParallelRegion, users: dict[Tensor, set[Job]], placed: dict[Tensor, Place], setup: Setup
) -> tuple[dict[Tensor, int], int]:
    """A thread's own packed weights come first. Behind them, each pass reuses the same memory."""
    own_weights = {tensor: _buffer_bytes(tensor, 1, setup) for job in region.each for tensor in job.writes.values()}
    offsets, start = place([own_weights], own_weights)
    end = start
    for one in (*region.loops, SampleLoop(0, region.unchunked)):
        members, sizes = set(one.jobs), {}
        for tensor in _touched(one.jobs):
            if isinstance(tensor.op, Private):
                sizes[tensor] = _buffer_bytes(tensor, 1, setup)
            elif one.chunk and tensor.shape.batched and tensor not in placed and users[tensor] <= members:
                sizes[tensor] = _buffer_bytes(tensor, one.chunk, setup)
        inside, size = place([_touched([job]) for job in one.jobs], sizes)
        offsets |= {tensor: start + offset for tensor, offset in inside.items()}
        end = max(end, start + size)
    return offsets, end


def _buffer_bytes(tensor: Tensor, samples: int, setup: Setup) -> int:
    if isinstance(tensor.op, PerTask):
        return setup.options.threads * aligned(tensor.shape.size) * setup.real_bytes
    return tensor.shape.size * (samples if tensor.shape.batched else 1) * setup.real_bytes

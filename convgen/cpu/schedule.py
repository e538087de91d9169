"""Orders a program's jobs into phases, which barriers separate, and gives each tensor its memory.

Within a phase a thread takes its own samples, a chunk at a time, through a pass of many jobs. What lives
only inside one pass is the thread's scratch, and stays in its cache. A phase ends only where the batch
must be combined.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from convgen.codegen.placement import place
from convgen.cpu.job import Job, PerTask, Private
from convgen.cpu.machine import Setup
from convgen.cpu.planning import plan_kernel
from convgen.graph.primitives import storage
from convgen.graph.programs import Program
from convgen.graph.state import aligned
from convgen.graph.tensor import Tensor

SLACK = 64  # elements behind the last tensor, for vectors that start inside it
_SOLO_ELEMENTS = 4096  # below this, one thread is done before a second could help


class Split(Enum):
    SAMPLES = "each thread does its own samples"
    SHARED = "each thread does a share of the outer loop"
    SOLO = "the first thread does it all"


@dataclass
class Pass:
    chunk: int
    jobs: list[Job]


@dataclass
class Phase:
    """Nothing in one of these lists depends on another list, so they run without waiting."""

    shared: list[Job] = field(default_factory=list)
    solo: list[Job] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)

    @property
    def jobs(self) -> list[Job]:
        return [*self.shared, *self.solo, *(job for one in self.passes for job in one.jobs)]


@dataclass(frozen=True)
class Place:
    region: Literal["state", "arena", "scratch"]
    offset: int


@dataclass(frozen=True)
class Schedule:
    name: str
    phases: list[Phase]
    places: dict[Tensor, Place]  # of each tensor that owns memory
    arena_size: int
    scratch_size: int

    def __str__(self) -> str:
        lines = [f"{self.name}:"]
        for phase in self.phases:
            groups = [("shared", phase.shared), ("solo", phase.solo)]
            groups += [(f"chunks of {one.chunk}", one.jobs) for one in phase.passes]
            lines += [f"{title}: {', '.join(job.name for job in jobs)}" for title, jobs in groups if jobs]
            lines.append("barrier")
        return "\n  ".join(lines)


def schedule(program: Program, setup: Setup) -> Schedule:
    jobs = [job for kernel in program.kernels for job in plan_kernel(kernel, setup)]
    splits = {job: _split(job, setup) for job in jobs}
    levels = _levels(jobs, splits)
    phases = [Phase() for _ in range(max(levels.values(), default=-1) + 1)]
    for job in jobs:
        phase = phases[levels[job]]
        if splits[job] is Split.SAMPLES:
            _join_pass(phase.passes, job, setup)
        else:
            (phase.solo if splits[job] is Split.SOLO else phase.shared).append(job)
    return _assign_memory(program, phases, setup)


def workspace_sizes(schedules: list[Schedule], setup: Setup) -> dict[str, int]:
    """Programs never run at once, so they share the arena and the scratch."""
    arena, scratch = max(one.arena_size for one in schedules), max(one.scratch_size for one in schedules)
    overread = max((job.overread for one in schedules for phase in one.phases for job in phase.jobs), default=0)
    total = arena + setup.options.threads * scratch + overread + SLACK
    return {"ARENA_SIZE": arena, "SCRATCH_SIZE": scratch, "WORKSPACE_SIZE": total}


def _split(job: Job, setup: Setup) -> Split:
    if any(tensor.shape.batched for tensor in job.tensors):
        return Split.SAMPLES if setup.splits_samples and not job.whole_batch else Split.SHARED
    small = all(tensor.shape.size <= _SOLO_ELEMENTS for tensor in job.tensors)
    needs_every_task = any(isinstance(tensor.op, PerTask) for tensor in job.writes.values())
    return Split.SOLO if small and not needs_every_task else Split.SHARED


def _levels(jobs: list[Job], splits: dict[Job, Split]) -> dict[Job, int]:
    """Each job's phase: as early as its operands allow, but as late as possible for one that only prepares."""
    makers = {tensor: job for job in jobs for tensor in job.writes.values()}
    needs = {job: [makers[t] for t in map(storage, job.reads.values()) if t in makers] for job in jobs}

    def gap(maker: Job, reader: Job) -> int:
        same_thread = splits[maker] is splits[reader] and splits[reader] is not Split.SHARED
        return 0 if same_thread else 1

    levels: dict[Job, int] = {}
    for job in jobs:
        levels[job] = max((levels[maker] + gap(maker, job) for maker in needs[job]), default=0)
    for job in jobs:
        for maker in needs[job]:
            if maker.prepares:
                levels[maker] = levels[job] - gap(maker, job)
    return levels


def _join_pass(passes: list[Pass], job: Job, setup: Setup) -> None:
    """Extends the last pass, unless a common chunk would push some job's tensors out of the first cache."""

    def tolerates(member: Job, chunk: int) -> bool:
        footprint = sum(tensor.shape.size for tensor in member.tensors if tensor.shape.batched)
        return chunk <= 2 * member.wanted_samples or chunk * footprint <= setup.l1_reals * 2

    if passes:
        last = passes[-1]
        chunk = max(last.chunk, job.wanted_samples)
        if tolerates(job, chunk) and (chunk == last.chunk or all(tolerates(other, chunk) for other in last.jobs)):
            last.chunk = chunk
            last.jobs.append(job)
            return
        # A padded copy goes with the job that reads it.
        if last.jobs[-1].prepares and set(last.jobs[-1].writes.values()) & set(job.reads.values()):
            passes.append(Pass(job.wanted_samples, [last.jobs.pop(), job]))
            passes[:] = [one for one in passes if one.jobs]
            return
    passes.append(Pass(job.wanted_samples, [job]))


def _assign_memory(program: Program, phases: list[Phase], setup: Setup) -> Schedule:
    def memory(job: Job) -> list[Tensor]:
        return [storage(tensor) for tensor in job.tensors]

    users: defaultdict[Tensor, set[Job]] = defaultdict(set)
    for phase in phases:
        for job in phase.jobs:
            for tensor in memory(job):
                users[tensor].add(job)
    places = {tensor: Place("state", program.homes[tensor]) for tensor in users if tensor in program.homes}

    scratch_size = 0
    for one in (one for phase in phases for one in (*phase.passes, Pass(0, phase.shared))):
        members = set(one.jobs)
        moments = [memory(job) for job in one.jobs]
        sizes = {}
        for tensor in (tensor for tensors in moments for tensor in tensors if tensor not in places):
            if isinstance(tensor.op, Private):
                sizes[tensor] = tensor.shape.size
            elif one.chunk and tensor.shape.batched and users[tensor] <= members:
                sizes[tensor] = one.chunk * tensor.shape.size
        offsets, size = place(moments, sizes)
        places |= {tensor: Place("scratch", offset) for tensor, offset in offsets.items()}
        scratch_size = max(scratch_size, size)

    # Threads drift apart within a phase, so shared memory changes hands only at barriers.
    moments = [[tensor for job in phase.jobs for tensor in memory(job)] for phase in phases]
    offsets, arena_size = place(moments, {t: _arena_elements(t, setup) for t in users if t not in places})
    places |= {tensor: Place("arena", offset) for tensor, offset in offsets.items()}
    return Schedule(program.name, phases, {tensor: places[tensor] for tensor in users}, arena_size, scratch_size)


def _arena_elements(tensor: Tensor, setup: Setup) -> int:
    if isinstance(tensor.op, PerTask):
        return setup.options.threads * aligned(tensor.shape.size)
    return tensor.shape.size * (setup.options.batch if tensor.shape.batched else 1)

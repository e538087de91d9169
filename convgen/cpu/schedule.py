"""Orders a program's jobs into phases, which barriers separate, and gives each tensor its memory.

Within a phase a thread takes its own samples, a chunk at a time, through a pass of many jobs. What lives
only inside one pass is the thread's scratch, and stays in its cache. A phase ends only where the batch
must be combined.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from convgen.codegen.placement import place
from convgen.cpu.job import Job, PerTask, Private
from convgen.cpu.machine import Setup
from convgen.cpu.planning import plan_program
from convgen.cpu.recompute import recompute_in_backward
from convgen.graph.primitives import storage
from convgen.graph.programs import Program
from convgen.graph.state import aligned
from convgen.graph.tensor import Tensor

MOST_STREAMS = 4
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

    def streams(self, setup: Setup) -> list[Tensor]:
        """What it reads from beyond the second cache, and so should fetch a chunk ahead."""
        made = {tensor for job in self.jobs for tensor in job.writes.values()}
        read = dict.fromkeys(storage(tensor) for job in self.jobs for tensor in job.reads.values())
        return [t for t in read if t not in made and setup.is_far(t.shape)][:MOST_STREAMS]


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
    jobs = recompute_in_backward(plan_program(program, setup), program.homes)
    splits = {job: _split(job, setup) for job in jobs}
    makers = {tensor: job for job in jobs for tensor in job.writes.values()}
    needs = {job: [makers[t] for t in map(storage, job.reads.values()) if t in makers] for job in jobs}
    levels = _levels(needs, splits)
    wanted = _wanted_samples(needs)
    phases = [Phase() for _ in range(max(levels.values(), default=-1) + 1)]
    for job in jobs:
        phase = phases[levels[job]]
        if splits[job] is Split.SAMPLES:
            _join_pass(phase.passes, job, wanted, setup)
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


def _levels(needs: dict[Job, list[Job]], splits: dict[Job, Split]) -> dict[Job, int]:
    """Each job's phase: as early as its operands allow, but as late as possible for one that only prepares."""

    def gap(maker: Job, reader: Job) -> int:
        same_thread = splits[maker] is splits[reader] and splits[reader] is not Split.SHARED
        return 0 if same_thread else 1

    levels: dict[Job, int] = {}
    for job, makers in needs.items():
        levels[job] = max((levels[maker] + gap(maker, job) for maker in makers), default=0)
    latest: dict[Job, int] = {}
    for job in reversed(needs):
        if job.prepares:
            levels[job] = latest.get(job, levels[job])
        for maker in needs[job]:
            latest[maker] = min(latest.get(maker, levels[job]), levels[job] - gap(maker, job))
    return levels


def _wanted_samples(needs: dict[Job, list[Job]]) -> dict[Job, int]:
    """A job that prepares an operand goes with the first job that reads it."""
    wanted = {job: job.wanted_samples for job in needs}
    for job in reversed(needs):
        wanted |= {maker: wanted[job] for maker in needs[job] if maker.prepares}
    return wanted


def _join_pass(passes: list[Pass], job: Job, wanted: dict[Job, int], setup: Setup) -> None:
    """Jobs share a pass, and its chunk, unless a new pass keeps their tensors in a nearer cache."""

    def per_sample(tensors: Iterable[Tensor]) -> int:
        return sum(tensor.shape.size for tensor in tensors if tensor.shape.batched)

    if passes:
        last = passes[-1]
        chunk = max(last.chunk, wanted[job])
        stretched = [one for one in (last.jobs if chunk > last.chunk else [job]) if chunk > 2 * wanted[one]]
        footprint = chunk * max((per_sample(one.tensors) for one in stretched), default=0)
        handed_over = setup.task_samples * per_sample(last.jobs[-1].writes.values())
        room = 2 * setup.l1_reals if handed_over <= setup.l2_reals // 4 else 2 * setup.l2_reals
        if footprint <= room:
            last.chunk = chunk
            last.jobs.append(job)
            return
    passes.append(Pass(wanted[job], [job]))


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

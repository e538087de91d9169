"""Orders a program's jobs into regions, which barriers separate.

Within a region a thread takes its own samples, a chunk at a time, through a pass of many jobs. A region ends
only where the batch must be combined.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from convgen.backends.cpu.kernels.job import Helper, Job, PerTask
from convgen.backends.cpu.kernels.selection import plan_program
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule.nontemporal import streamed
from convgen.backends.cpu.schedule.recompute import recompute_in_backward
from convgen.graph.primitives import storage
from convgen.graph.programs import Program
from convgen.graph.tensor import Tensor

_CALL_CYCLES = 500  # for a small job's first operands to arrive from other cores
_SOLO_CYCLES = 6000  # below this, one thread is done before its operands could reach another


class Split(Enum):
    SAMPLES = "each thread does its own samples"
    SHARED = "each thread does a share of the outer loop"
    SOLO = "one thread does it all"
    EACH = "each thread does it all, for itself"


@dataclass(eq=False)
class SampleLoop:
    chunk: int
    jobs: list[Job]


@dataclass
class ParallelRegion:
    """The jobs for `each` thread come first. No other list depends on another, so none waits."""

    each: list[Job] = field(default_factory=list)
    parallel: list[Job] = field(default_factory=list)
    solo: dict[int, list[Job]] = field(default_factory=dict)  # by thread
    loops: list[SampleLoop] = field(default_factory=list)

    @property
    def jobs(self) -> list[Job]:
        return [*self.each, *self.unchunked, *(job for one in self.loops for job in one.jobs)]

    @property
    def unchunked(self) -> list[Job]:
        return [*self.parallel, *(job for jobs in self.solo.values() for job in jobs)]

    def __str__(self) -> str:
        groups = [("each", self.each), ("shared", self.parallel)]
        groups += [(f"thread {thread}", jobs) for thread, jobs in self.solo.items()]
        groups += [(f"chunks of {one.chunk}", one.jobs) for one in self.loops]
        return "\n".join(f"{title}: {', '.join(job.name for job in jobs)}" for title, jobs in groups if jobs)


@dataclass(frozen=True)
class Schedule:
    """The `preparation` needs only the weights, so it runs again only when they have changed."""

    program: Program
    preparation: list[ParallelRegion]
    regions: list[ParallelRegion]

    @property
    def jobs(self) -> list[Job]:
        return [job for region in (*self.preparation, *self.regions) for job in region.jobs]

    def __str__(self) -> str:
        return f"{self.program.name}:\n" + "\nbarrier\n".join(map(str, (*self.preparation, *self.regions)))


def schedule(program: Program, setup: Setup) -> Schedule:
    jobs = recompute_in_backward(plan_program(program, setup), program.state_offsets)
    once: dict[Job, None] = {}
    for job, makers in _needs(jobs).items():
        on_weights = not any(tensor.shape.batched for tensor in job.tensors) and all(m in once for m in makers)
        if setup.reuses_weights and job.prepares and on_weights:
            once[job] = None
    return Schedule(program, _regions(list(once), setup), _regions([job for job in jobs if job not in once], setup))


def estimated_cycles(job: Job, setup: Setup) -> float:
    """For a whole batch, on one thread."""
    samples = setup.options.batch
    elements = sum(tensor.shape.size * (samples if tensor.shape.batched else 1) for tensor in job.tensors)
    return job.cycles * samples or 2 * elements / setup.lanes


def _needs(jobs: list[Job]) -> dict[Job, list[Job]]:
    makers = {tensor: job for job in jobs for tensor in job.writes.values()}
    return {job: [makers[t] for t in map(storage, job.reads.values()) if t in makers] for job in jobs}


def _regions(jobs: list[Job], setup: Setup) -> list[ParallelRegion]:
    needs = _needs(jobs)
    splits = _splits(needs, setup)
    levels, wanted = _levels(needs, splits), _wanted_samples(needs)
    regions = [ParallelRegion() for _ in range(max(levels.values(), default=-1) + 1)]
    solos: list[list[Job]] = [[] for _ in regions]
    for job in jobs:
        region = regions[levels[job]]
        if splits[job] is Split.SAMPLES:
            _join_pass(region.loops, job, wanted, setup)
        else:
            lists = {Split.EACH: region.each, Split.SHARED: region.parallel, Split.SOLO: solos[levels[job]]}
            lists[splits[job]].append(job)
    for region, alone in zip(regions, solos, strict=True):
        region.solo = _deal(alone, needs, setup)
        region.loops = [SampleLoop(one.chunk, streamed(one.jobs)) for one in region.loops]
    return [region for region in regions if region.jobs]


def _deal(jobs: list[Job], needs: dict[Job, list[Job]], setup: Setup) -> dict[int, list[Job]]:
    """Spreads a region's solo jobs over the threads. Jobs that need each other stay together."""
    chains: dict[Job, list[Job]] = {}
    for job in jobs:
        chain, *others = {id(chains[maker]): chains[maker] for maker in needs[job] if maker in chains}.values() or [[]]
        newcomers = [*(member for other in others for member in other), job]
        chain += newcomers
        chains |= dict.fromkeys(newcomers, chain)
    loads = [0.0] * setup.options.threads
    dealt: dict[int, list[Job]] = {}
    for chain in {id(chain): chain for chain in chains.values()}.values():
        thread = loads.index(min(loads))
        loads[thread] += sum(_CALL_CYCLES + estimated_cycles(job, setup) for job in chain)
        dealt.setdefault(thread, []).extend(chain)
    return dealt


def _splits(needs: dict[Job, list[Job]], setup: Setup) -> dict[Job, Split]:
    splits: dict[Job, Split] = {}
    readers: dict[Job, Split] = {}  # a job that packs weights has only one
    for job in reversed(needs):
        results = job.writes.values()
        if any(tensor.shape.batched for tensor in job.tensors) and setup.splits_samples and not job.whole_batch:
            splits[job] = Split.SAMPLES
        elif readers.get(job) in (Split.SAMPLES, Split.EACH) and all(
            # Packing small weights again is quicker than fetching them from another core's cache.
            isinstance(t.op, Helper) and not t.shape.batched and t.shape.size <= setup.l2_reals // 3
            for t in results
        ):
            splits[job] = Split.EACH
        elif estimated_cycles(job, setup) <= _SOLO_CYCLES and not any(isinstance(t.op, PerTask) for t in results):
            splits[job] = Split.SOLO
        else:
            splits[job] = Split.SHARED
        readers |= dict.fromkeys(needs[job], splits[job])
    return splits


def _levels(needs: dict[Job, list[Job]], splits: dict[Job, Split]) -> dict[Job, int]:
    """Each job's region: as early as its operands allow, but as late as possible for one that only prepares."""

    def gap(maker: Job, reader: Job) -> int:
        same_thread = splits[maker] is splits[reader] and splits[reader] is not Split.SHARED
        return 0 if same_thread or splits[maker] is Split.EACH else 1

    # Samples wait for the few numbers that need nothing, or the barrier behind those would cut a pass in two.
    openers = {job for job, makers in needs.items() if not makers and not job.prepares and splits[job] is Split.SOLO}
    start = int(any(maker in openers for job, makers in needs.items() for maker in makers if gap(maker, job)))
    levels: dict[Job, int] = {}
    for job, makers in needs.items():
        earliest = start if splits[job] is Split.SAMPLES else 0
        levels[job] = max([earliest, *(levels[maker] + gap(maker, job) for maker in makers)])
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


def _join_pass(passes: list[SampleLoop], job: Job, wanted: dict[Job, int], setup: Setup) -> None:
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
    passes.append(SampleLoop(wanted[job], [job]))

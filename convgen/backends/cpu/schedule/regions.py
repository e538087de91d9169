"""Orders a program's jobs into parallel regions, each of which ends in a barrier.

Within a region a thread takes its own samples, a chunk at a time, through a loop of many jobs. A region ends
only where results must be combined across the batch.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum

from convgen.backends.cpu.kernels.depthwise import fuse_depthwise_gradients
from convgen.backends.cpu.kernels.job import Helper, Job, PartialSums, estimated_cycles, is_batched
from convgen.backends.cpu.kernels.selection import plan_program
from convgen.backends.cpu.kernels.sharing import shares_per_thread, splits_odd_sample
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule.bands import with_bands
from convgen.backends.cpu.schedule.nontemporal import with_nontemporal_stores
from convgen.backends.cpu.schedule.prefetch import PrefetchGroup, prefetch_groups
from convgen.backends.cpu.schedule.recompute import recompute_in_backward, recompute_in_epilogues
from convgen.graph.primitives import storage
from convgen.graph.programs import Program
from convgen.graph.tensor import Tensor

_CALL_CYCLES = 500  # for a small job's first operands to arrive from other cores
_SINGLE_CYCLES = 6000  # below this, one thread finishes a job before its operands could reach another
_SINGLE_TOTALS_CYCLES = 400  # the same for partial sums, which already lie with other cores


class Parallelism(Enum):
    """How threads divide a job."""

    SAMPLES = "each share has whole samples"
    PARALLEL = "each share has a part of the outer loop"
    CHANNELS = "each thread does the same vectors of channels in each job"
    SINGLE = "one thread does it all"
    REPLICATED = "each thread does it all, for itself"


@dataclass(eq=False)
class SampleLoop:
    """A loop over a thread's samples, which takes `chunk` of them at a time through all its jobs."""

    chunk: int
    jobs: list[Job]
    groups: list[PrefetchGroup] = field(default_factory=list)  # the same jobs, by what they prefetch


@dataclass
class ParallelRegion:
    """Jobs by their `Parallelism`. The other lists may read results of `replicated`, but none of each other.

    `parallel` ends with the jobs that can be stolen, so that they even out what came before.
    """

    replicated: list[Job] = field(default_factory=list)
    parallel: list[Job] = field(default_factory=list)
    single: dict[int, list[Job]] = field(default_factory=dict)  # by thread
    loops: list[SampleLoop] = field(default_factory=list)
    splits_odd_sample: bool = False  # both threads take an odd last sample through the loops, in step

    @property
    def jobs(self) -> list[Job]:
        return [*self.replicated, *self.whole_batch_jobs, *(job for loop in self.loops for job in loop.jobs)]

    @property
    def whole_batch_jobs(self) -> list[Job]:
        return [*self.parallel, *(job for jobs in self.single.values() for job in jobs)]

    def __str__(self) -> str:
        groups = [("replicated", self.replicated), ("parallel", self.parallel)]
        groups += [(f"thread {thread}", jobs) for thread, jobs in self.single.items()]
        groups += [(f"chunks of {loop.chunk}", loop.jobs) for loop in self.loops]
        return "\n".join(f"{title}: {', '.join(job.name for job in jobs)}" for title, jobs in groups if jobs)


@dataclass(frozen=True)
class Schedule:
    """`preparation` packs and transforms weights. It runs again only when they have changed."""

    program: Program
    preparation: list[ParallelRegion]
    regions: list[ParallelRegion]

    @property
    def jobs(self) -> list[Job]:
        return [job for region in (*self.preparation, *self.regions) for job in region.jobs]

    def __str__(self) -> str:
        return f"{self.program.name}:\n" + "\nbarrier\n".join(map(str, (*self.preparation, *self.regions)))


def schedule(program: Program, setup: Setup) -> Schedule:
    kernels = recompute_in_epilogues(fuse_depthwise_gradients(program.kernels, setup), program.state_offsets)
    jobs = recompute_in_backward(plan_program(replace(program, kernels=tuple(kernels)), setup), program.state_offsets)
    preparation: dict[Job, None] = {}
    for job, producers in _dependencies(jobs).items():
        on_weights = not is_batched(job) and all(producer in preparation for producer in producers)
        if setup.reuses_weights and job.runs_late and on_weights:
            preparation[job] = None
    others = [job for job in jobs if job not in preparation]
    return Schedule(program, _regions(list(preparation), setup), _regions(others, setup))


def _dependencies(jobs: list[Job]) -> dict[Job, list[Job]]:
    producers = {tensor: job for job in jobs for tensor in job.writes.values()}
    return {job: [producers[t] for t in map(storage, job.reads.values()) if t in producers] for job in jobs}


def _regions(jobs: list[Job], setup: Setup) -> list[ParallelRegion]:
    deps = _dependencies(jobs)
    splits = _splits(deps, setup)
    shares = {job: _shares(job, splits[job], setup) for job in jobs}
    stealable = {job for job in jobs if shares[job] > setup.options.threads}
    levels, wanted = _levels(deps, splits, stealable), _wanted_samples(deps)
    regions = [ParallelRegion() for _ in range(max(levels.values(), default=-1) + 1)]
    singles: list[list[Job]] = [[] for _ in regions]
    for job in jobs:
        region = regions[levels[job]]
        if splits[job] is Parallelism.SAMPLES:
            _add_to_loop(region.loops, job, wanted, setup)
        elif splits[job] is Parallelism.SINGLE:
            singles[levels[job]].append(job)
        elif splits[job] is Parallelism.REPLICATED:
            region.replicated.append(job)
        else:
            region.parallel.append(replace(job, shares=shares[job]))
    for region, single in zip(regions, singles, strict=True):
        region.parallel.sort(key=lambda job: job.shares)
        region.single = _assign_threads(single, deps, setup)
        region.loops = [_with_cache_hints(loop, jobs, setup) for loop in region.loops]
        region.splits_odd_sample = splits_odd_sample([job for loop in region.loops for job in loop.jobs], setup)
    return [region for region in regions if region.jobs]


def _with_cache_hints(loop: SampleLoop, all_jobs: list[Job], setup: Setup) -> SampleLoop:
    inside = set(loop.jobs)
    local = {tensor for job in inside for tensor in job.writes.values()}
    local -= {storage(tensor) for job in all_jobs if job not in inside for tensor in job.reads.values()}
    groups = prefetch_groups(
        with_bands(with_nontemporal_stores(loop.jobs), loop.chunk, setup), loop.chunk, local, setup
    )
    return SampleLoop(loop.chunk, [job for group in groups for job in group.jobs], groups)


def _shares(job: Job, split: Parallelism, setup: Setup) -> int:
    if split is Parallelism.PARALLEL and not job.shares:
        return setup.options.threads * shares_per_thread(estimated_cycles(job, setup), setup, has_totals=False)
    return job.shares if split in (Parallelism.PARALLEL, Parallelism.SAMPLES) else setup.options.threads


def _assign_threads(jobs: list[Job], deps: dict[Job, list[Job]], setup: Setup) -> dict[int, list[Job]]:
    """Spreads a region's single-thread jobs over the threads. Jobs that depend on each other stay together."""
    chains: dict[Job, list[Job]] = {}
    for job in jobs:
        joined = {id(chains[producer]): chains[producer] for producer in deps[job] if producer in chains}
        chain, *others = joined.values() or [[]]
        newcomers = [*(member for other in others for member in other), job]
        chain += newcomers
        chains |= dict.fromkeys(newcomers, chain)
    loads = [0.0] * setup.options.threads
    assigned: dict[int, list[Job]] = {}
    for chain in {id(chain): chain for chain in chains.values()}.values():
        thread = loads.index(min(loads))
        loads[thread] += sum(_CALL_CYCLES + estimated_cycles(job, setup) for job in chain)
        assigned.setdefault(thread, []).extend(chain)
    return assigned


def _splits(deps: dict[Job, list[Job]], setup: Setup) -> dict[Job, Parallelism]:
    splits: dict[Job, Parallelism] = {}
    readers: dict[Job, Parallelism] = {}  # how a job's reader is split; a job that packs weights has only one reader
    for job in reversed(deps):
        results = job.writes.values()
        if is_batched(job) and not job.whole_batch:
            splits[job] = Parallelism.SAMPLES
        elif readers.get(job) in (Parallelism.SAMPLES, Parallelism.REPLICATED) and all(
            # Packing small weights again is quicker than fetching them from another core's cache.
            isinstance(t.op, Helper) and not t.shape.batched and t.shape.size <= setup.l2_reals // 3
            for t in results
        ):
            splits[job] = Parallelism.REPLICATED
        elif estimated_cycles(job, setup) <= _SINGLE_CYCLES and not any(isinstance(t.op, PartialSums) for t in results):
            splits[job] = Parallelism.SINGLE
        else:
            splits[job] = Parallelism.PARALLEL
        readers |= dict.fromkeys(deps[job], splits[job])
    for job, producers in deps.items():  # such as batch norm's totals, and the scales that follow from them
        adds_up = any(isinstance(t.op, PartialSums) and t.op.copies > 1 for t in job.reads.values())
        is_long = adds_up and estimated_cycles(job, setup) > _SINGLE_TOTALS_CYCLES
        followed = (each.split_channels for each in producers if splits[each] is Parallelism.CHANNELS)
        if job.split_channels > setup.lanes and (is_long or job.split_channels in followed):
            splits[job] = Parallelism.CHANNELS
    return splits


def _levels(deps: dict[Job, list[Job]], splits: dict[Job, Parallelism], stealable: set[Job]) -> dict[Job, int]:
    """Each job's region: the earliest that its operands allow, or the latest if it only prepares an operand."""

    def barriers(producer: Job, reader: Job) -> int:
        same_thread = splits[producer] is splits[reader] and splits[reader] is not Parallelism.PARALLEL
        if splits[reader] is Parallelism.CHANNELS:
            same_thread &= producer.split_channels == reader.split_channels
        return 0 if same_thread or splits[producer] is Parallelism.REPLICATED else 1

    # Input-free scalar jobs get their own region, so that their barrier does not split a sample loop.
    scalars = {job for job in deps if not deps[job] and not job.runs_late and splits[job] is Parallelism.SINGLE}
    start = int(any(producer in scalars and barriers(producer, job) for job in deps for producer in deps[job]))
    levels = {job: start if splits[job] is Parallelism.SAMPLES else 0 for job in deps}

    def follow_producers() -> None:
        for job, producers in deps.items():
            levels[job] = max([levels[job], *(levels[producer] + barriers(producer, job) for producer in producers)])

    follow_producers()
    levels |= _delayed(levels, splits, stealable)
    follow_producers()
    latest: dict[Job, int] = {}
    for job in reversed(deps):
        if job.runs_late:
            levels[job] = latest.get(job, levels[job])
        for producer in deps[job]:
            latest[producer] = min(latest.get(producer, levels[job]), levels[job] - barriers(producer, job))
    return levels


def _delayed(levels: dict[Job, int], splits: dict[Job, Parallelism], stealable: set[Job]) -> dict[Job, int]:
    """Weight gradients that cannot be stolen wait one region for work that can, which evens out fast and slow cores."""
    balanced = {levels[job] for job in stealable if is_batched(job) and not job.runs_late}
    fixed = (job for job in levels if splits[job] is Parallelism.PARALLEL and job not in stealable)
    gradients = (job for job in fixed if job.multiply_adds and not any(t.shape.batched for t in job.writes.values()))
    return {job: levels[job] + 1 for job in gradients if levels[job] not in balanced and levels[job] + 1 in balanced}


def _wanted_samples(deps: dict[Job, list[Job]]) -> dict[Job, int]:
    """Each job's preferred chunk. A job that prepares an operand takes that of its first reader."""
    wanted = {job: job.wanted_samples for job in deps}
    for job in reversed(deps):
        wanted |= {producer: wanted[job] for producer in deps[job] if producer.runs_late}
    return wanted


def _add_to_loop(loops: list[SampleLoop], job: Job, wanted: dict[Job, int], setup: Setup) -> None:
    """A job joins the last loop and shares its chunk, unless a new loop keeps its tensors in a nearer cache."""

    def per_sample(tensors: Iterable[Tensor]) -> int:
        return sum(tensor.shape.size for tensor in tensors if tensor.shape.batched)

    if loops:
        last = loops[-1]
        chunk = max(last.chunk, wanted[job])
        oversized = [one for one in (last.jobs if chunk > last.chunk else [job]) if chunk > 2 * wanted[one]]
        footprint = chunk * max((per_sample(one.tensors) for one in oversized), default=0)
        carried = setup.thread_samples * per_sample(last.jobs[-1].writes.values())
        capacity = 2 * setup.l1_reals if carried <= setup.l2_reals // 4 else 2 * setup.l2_reals
        if footprint <= capacity:
            last.chunk = chunk
            last.jobs.append(job)
            return
    loops.append(SampleLoop(wanted[job], [job]))

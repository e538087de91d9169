"""Decides what a sample loop prefetches into the L2 cache while its arithmetic runs.

Its jobs are cut into groups. Each prefetches the next group's cache misses, and the last those of the next chunk.
Jobs that go band by band are a group of their own, which prefetches its next band.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule.bands import sample_pixels
from convgen.graph.primitives import storage
from convgen.graph.tensor import Tensor

MAX_STREAMS = 6  # tensors that one group prefetches
_CACHE_LINE = 64


@dataclass
class PrefetchGroup:
    jobs: list[Job] = field(default_factory=list)
    misses: list[Tensor] = field(default_factory=list)  # what the jobs use that is not in the cache
    prefetched: list[Tensor] = field(default_factory=list)

    @property
    def band(self) -> int:
        return self.jobs[0].band


def prefetch_budget(setup: Setup) -> int:
    """In reals. What overflows the L2 cache waits in the L3 cache, which is still much nearer than memory."""
    return 4 * setup.l2_reals


def prefetch_groups(jobs: Sequence[Job], chunk: int, local: Container[Tensor], setup: Setup) -> list[PrefetchGroup]:
    """The `local` tensors live only inside the loop, so each chunk writes them to the same memory."""
    groups: list[PrefetchGroup] = []
    for job, misses in _cache_misses(jobs, chunk, local, setup).items():
        if not groups or not _joins(groups[-1], job, misses, chunk, setup):
            groups.append(PrefetchGroup())
        groups[-1].jobs.append(job)
        groups[-1].misses += [tensor for tensor in misses if tensor not in groups[-1].misses]
    for group, following in zip(groups, [*groups[1:], groups[0]], strict=True):
        cycles = sum(job.spare_cycles for job in group.jobs)
        has_successor = not following.band and (group is not groups[-1] or chunk < setup.thread_samples)
        if cycles and (group.band or has_successor) and not setup.machine.saves_memory:
            following = group if group.band else following
            writers = jobs if group is groups[-1] and not group.band else following.jobs
            unwritten = {tensor for job in writers for tensor in job.writes.values() if tensor in local}
            group.prefetched = [tensor for tensor in following.misses if tensor not in unwritten][:MAX_STREAMS]
            size = min(sum(t.shape.size for t in group.prefetched), prefetch_budget(setup) / chunk)
            rate = size * setup.real_bytes / _CACHE_LINE / cycles
            group.jobs = [replace(job, prefetch_rate=rate) if job.spare_cycles else job for job in group.jobs]
    return groups


def _joins(group: PrefetchGroup, job: Job, misses: list[Tensor], chunk: int, setup: Setup) -> bool:
    if group.band or job.band:
        return group.band == job.band and sample_pixels(group.jobs[0]) == sample_pixels(job)
    streams = group.misses + misses
    is_full = len(streams) > MAX_STREAMS or chunk * sum(t.shape.size for t in streams) > setup.l2_reals // 2
    return not (misses and is_full and any(earlier.spare_cycles for earlier in group.jobs))


def _cache_misses(jobs: Sequence[Job], chunk: int, local: Container[Tensor], setup: Setup) -> dict[Job, list[Tensor]]:
    """Simulates an LRU cache of whole tensors. An ordinary store misses too, as it first loads its line."""
    cached: dict[Tensor, int] = {}  # sizes, in the order of their last use
    evicted: set[Tensor] = set()
    misses = {}
    for job in jobs:
        reads = [storage(tensor) for tensor in job.reads.values()]
        writes = [tensor for name, tensor in job.writes.items() if name not in job.nontemporal]
        loaded = dict.fromkeys(t for t in (*reads, *(t for t in writes if t not in local)) if t.shape.batched)
        misses[job] = [t for t in loaded if t not in cached and (t in evicted or setup.exceeds_l2(t.shape))]
        while sum(cached.values()) > setup.l2_reals:
            oldest = next(iter(cached))
            del cached[oldest]
            evicted |= {oldest} if chunk * oldest.shape.size > setup.l1_reals else set()
        for tensor in (t for t in (*reads, *writes) if t.shape.batched):
            cached[tensor] = cached.pop(tensor, chunk * tensor.shape.size)
    return misses

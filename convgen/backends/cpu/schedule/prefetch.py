"""Decides what a sample loop prefetches into the L2 cache while its arithmetic runs.

Its jobs are cut into groups. Each prefetches the next group's cache misses, and the last those of the next chunk.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule.regions import SampleLoop
from convgen.graph.primitives import storage
from convgen.graph.tensor import Tensor

MAX_STREAMS = 4  # tensors that one group prefetches


@dataclass
class PrefetchGroup:
    jobs: list[Job] = field(default_factory=list)
    misses: list[Tensor] = field(default_factory=list)  # what the jobs read that is not in the cache
    prefetched: list[Tensor] = field(default_factory=list)


def prefetch_budget(setup: Setup) -> int:
    """In reals. The running group needs the rest of the cache."""
    return setup.l2_reals // 3


def prefetch_groups(loop: SampleLoop, prefetchers: Container[Job], setup: Setup) -> list[PrefetchGroup]:
    """`prefetchers` are the jobs with enough arithmetic to hide prefetches."""
    groups = [PrefetchGroup()]
    for job, misses in _cache_misses(loop, setup).items():
        streams = groups[-1].misses + misses
        is_full = len(streams) > MAX_STREAMS or loop.chunk * sum(t.shape.size for t in streams) > prefetch_budget(setup)
        if misses and is_full and any(earlier in prefetchers for earlier in groups[-1].jobs):
            groups.append(PrefetchGroup())
        groups[-1].jobs.append(job)
        groups[-1].misses += misses
    for group, following in zip(groups, [*groups[1:], groups[0]], strict=True):
        if any(job in prefetchers for job in group.jobs):
            writers = loop.jobs if group is groups[-1] else following.jobs
            unwritten = {tensor for job in writers for tensor in job.writes.values()}
            group.prefetched = [tensor for tensor in following.misses if tensor not in unwritten][:MAX_STREAMS]
    return groups


def _cache_misses(loop: SampleLoop, setup: Setup) -> dict[Job, list[Tensor]]:
    """Simulates an LRU cache of whole tensors."""
    cached: dict[Tensor, int] = {}  # sizes, in the order of their last use
    evicted: set[Tensor] = set()
    misses = {}
    for job in loop.jobs:
        reads = dict.fromkeys(storage(tensor) for tensor in job.reads.values() if tensor.shape.batched)
        misses[job] = [t for t in reads if t not in cached and (t in evicted or setup.exceeds_l2(t.shape))]
        while sum(cached.values()) > setup.l2_reals:
            oldest = next(iter(cached))
            del cached[oldest]
            evicted |= {oldest} if loop.chunk * oldest.shape.size > setup.l1_reals else set()
        for tensor in (*reads, *(t for t in job.writes.values() if t.shape.batched)):
            cached[tensor] = cached.pop(tensor, loop.chunk * tensor.shape.size)
    return misses

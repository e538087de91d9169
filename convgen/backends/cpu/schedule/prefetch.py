"""Decides what to fetch into a thread's cache while its arithmetic runs.

A pass is cut into stages. Each fetches what the next will read from afar, and the last does so for the next chunk.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.schedule.regions import SampleLoop
from convgen.graph.primitives import storage
from convgen.graph.tensor import Tensor

MOST_STREAMS = 4


@dataclass
class Stage:
    jobs: list[Job] = field(default_factory=list)
    cold: list[Tensor] = field(default_factory=list)  # what they read that is not in the cache
    fetched: list[Tensor] = field(default_factory=list)


def room(setup: Setup) -> int:
    """For what is fetched. The stage at work needs the rest of the cache."""
    return setup.l2_reals // 3


def stages(one: SampleLoop, fetchers: Container[Job], setup: Setup) -> list[Stage]:
    """`fetchers` are the jobs with the arithmetic to hide fetching."""
    cut = [Stage()]
    for job, cold in _cold_reads(one, setup).items():
        together = cut[-1].cold + cold
        is_full = len(together) > MOST_STREAMS or one.chunk * sum(each.shape.size for each in together) > room(setup)
        if cold and is_full and any(earlier in fetchers for earlier in cut[-1].jobs):
            cut.append(Stage())
        cut[-1].jobs.append(job)
        cut[-1].cold += cold
    made: set[Tensor] = {tensor for job in one.jobs for tensor in job.writes.values()}
    for stage, following in zip(cut, [*cut[1:], cut[0]], strict=True):
        if any(job in fetchers for job in stage.jobs):
            unready = made if stage is cut[-1] else {tensor for job in following.jobs for tensor in job.writes.values()}
            stage.fetched = [tensor for tensor in following.cold if tensor not in unready][:MOST_STREAMS]
    return cut


def _cold_reads(one: SampleLoop, setup: Setup) -> dict[Job, list[Tensor]]:
    """A tensor leaves the cache when a cacheful of others has been used since."""
    recent: dict[Tensor, int] = {}  # sizes, in the order of their last use
    gone: set[Tensor] = set()
    cold = {}
    for job in one.jobs:
        reads = dict.fromkeys(storage(tensor) for tensor in job.reads.values() if tensor.shape.batched)
        cold[job] = [each for each in reads if each not in recent and (each in gone or setup.is_far(each.shape))]
        while sum(recent.values()) > setup.l2_reals:
            oldest = next(iter(recent))
            del recent[oldest]
            gone |= {oldest} if one.chunk * oldest.shape.size > setup.l1_reals else set()
        for tensor in (*reads, *(each for each in job.writes.values() if each.shape.batched)):
            recent[tensor] = recent.pop(tensor, one.chunk * tensor.shape.size)
    return cold

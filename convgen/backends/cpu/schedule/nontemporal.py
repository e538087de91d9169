"""Chooses non-temporal stores for large results that nothing reads soon.

An ordinary store first loads the cache line that it overwrites, and that line evicts more useful data.
"""

from dataclasses import replace

from convgen.backends.cpu.kernels.job import Job
from convgen.graph.primitives import storage


def with_nontemporal_stores(jobs: list[Job]) -> list[Job]:
    """The jobs of one sample loop, changed for the results that the loop does not read."""
    read = {storage(tensor) for job in jobs for tensor in job.reads.values()}
    return [
        replace(job, nontemporal=tuple(name for name in job.may_be_nontemporal if job.writes[name] not in read))
        for job in jobs
    ]

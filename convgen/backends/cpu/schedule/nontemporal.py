"""Writes large results past the caches, where nothing reads them soon.

An ordinary store first fetches the line that it is about to overwrite, and later pushes out something of more use.
"""

from dataclasses import replace

from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.job import Job
from convgen.graph.primitives import storage


def streamed(jobs: list[Job]) -> list[Job]:
    """The jobs of one pass."""
    read = {storage(tensor) for job in jobs for tensor in job.reads.values()}

    def changed(job: Job) -> Job:
        epilogue = job.values.get("epilogue")
        if not isinstance(epilogue, Epilogue):
            return job
        pointers = [name for name in epilogue.streamable if job.writes[name] not in read]
        return replace(job, values={**job.values, "epilogue": epilogue.streaming(pointers)})

    return [changed(job) for job in jobs]

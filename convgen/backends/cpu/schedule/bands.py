"""Takes a run of pointwise jobs through a band of pixels at a time, where whole samples would leave the L2 cache.

What lies between those jobs then stays in the cache, and each band's arithmetic hides the prefetching of the next.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from math import lcm

from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.graph.primitives import storage
from convgen.util.arithmetic import ceil_div

_LEAST_PIXELS = 128  # to pay for storing a tile of a weight gradient


def with_bands(jobs: Sequence[Job], chunk: int, setup: Setup) -> list[Job]:
    runs = ((pixels, list(run)) for pixels, run in groupby(jobs, lambda job: job.band_unit and sample_pixels(job)))
    bands = ((_band(run, chunk * pixels, setup) if pixels else 0, run) for pixels, run in runs)
    return [replace(job, band=band) if band else job for band, run in bands for job in run]


def sample_pixels(job: Job) -> int:
    """Of a pointwise job."""
    return next(tensor.shape.pixels for tensor in job.tensors if tensor.shape.batched)


def _band(jobs: list[Job], pixels: int, setup: Setup) -> int:
    """In pixels, or 0 if the jobs do better with all of a chunk's `pixels`."""
    tensors = {storage(tensor) for job in jobs for tensor in job.tensors if tensor.shape.batched}
    per_pixel = sum(tensor.shape.size for tensor in tensors) // sample_pixels(jobs[0])
    unit = lcm(*(job.band_unit for job in jobs))
    band = ceil_div(max(_LEAST_PIXELS, setup.l2_reals // 8 // per_pixel), unit) * unit
    is_large = pixels * per_pixel > setup.l2_reals // 2 and pixels >= 2 * band
    has_arithmetic = len(jobs) > 1 and any(job.spare_cycles for job in jobs)
    return band if is_large and has_arithmetic and not setup.machine.saves_memory else 0

"""Activation checkpointing: recomputes a map in the backward pass, where that saves keeping its result.

Behind batch norm the backward pass needs the convolution's output anyway. Normalising it again, in cache,
is faster than writing the activations to memory and reading them back, and needs half the memory.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from convgen.backends.cpu.kernels.job import Job, helper
from convgen.graph.primitives import storage
from convgen.graph.tensor import Tensor


def recompute_in_backward(jobs: list[Job], state_offsets: Container[Tensor]) -> list[Job]:
    backward = {job for job in jobs if any(tensor.origin.backward for tensor in job.writes.values())}
    read_as: defaultdict[Tensor, set[Tensor]] = defaultdict(set)  # a tensor may be read through reshapes
    for job in backward:
        for tensor in job.reads.values():
            read_as[storage(tensor)].add(tensor)

    repeats: dict[Tensor, Job] = {}
    for job in jobs:
        operands = [storage(tensor) for tensor in job.reads.values() if tensor.shape.batched]
        if job not in backward and job.runs_late and len(operands) == len(job.writes) == 1:
            ((name, result),) = job.writes.items()
            kept_anyway = operands[0] in read_as and operands[0] not in repeats
            if kept_anyway and read_as.get(result) == {result} and result not in state_offsets:
                copy = helper(result, f"{result.role}_recomputed", result.shape, result.dtype)
                repeats[result] = replace(job, writes={name: copy})

    planned: dict[Job, None] = {}
    for job in jobs:
        needed = {name: repeats[tensor] for name, tensor in job.reads.items() if job in backward and tensor in repeats}
        planned |= dict.fromkeys(needed.values())
        copies = {name: tensor for name, repeat in needed.items() for tensor in repeat.writes.values()}
        planned[replace(job, reads={**job.reads, **copies})] = None
    return list(planned)

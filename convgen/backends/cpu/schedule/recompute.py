"""Activation checkpointing: recomputes a map in the backward pass, where that saves keeping its result.

Behind batch norm the backward pass needs the convolution's output anyway. Normalising it again, in cache,
is faster than writing the activations to memory and reading them back, and needs half the memory.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from convgen.backends.common.formulas import uses
from convgen.backends.cpu.kernels.job import Job, helper
from convgen.graph.expr import Builtin
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import storage
from convgen.graph.tensor import Tensor

_CHEAP = {"add", "subtract", "multiply", "negate", "less", "less_equal", "equal", "select", "clamp_min", "clamp_max"}
_MOST_STEPS = 4


def recompute_in_epilogues(kernels: Sequence[Kernel], state_offsets: Container[Tensor]) -> list[Kernel]:
    """An activation's derivative needs batch norm's result. That follows from the input, which it loads anyway."""
    makers = {tensor: kernel for kernel in kernels if not kernel.head for tensor in kernel.stores}
    changed = []
    for kernel in kernels:
        for operand in kernel.operands if kernel.origin.backward else ():
            if (maker := makers.get(operand)) and not maker.origin.backward and maker.domain == kernel.domain:
                steps = _steps_for(operand, maker)
                kernel = kernel.recomputing(steps) if _can_recompute(steps, kernel) else kernel
        changed.append(kernel)
    read = {storage(tensor) for kernel in changed for tensor in kernel.reads}
    return [
        replace(k, stores=tuple(t for t in k.stores if t in read or t in state_offsets or t not in makers))
        for k in changed
    ]


def _steps_for(result: Tensor, kernel: Kernel) -> list[Tensor]:
    needed = {result}
    for step in reversed(kernel.steps):
        needed.update(step.sources if step in needed else ())
    return [step for step in kernel.steps if step in needed]


def _can_recompute(steps: list[Tensor], kernel: Kernel) -> bool:
    """They may add only loads of one value for each channel. Costly ones must spare a map that does the same."""
    sources = {source for step in steps for source in step.sources}.difference(steps, kernel.operands)
    used = uses(steps)
    is_cheap = len(steps) <= _MOST_STEPS and all(each in _CHEAP for each in used if isinstance(each, str))
    spares_a_map = any(steps[-1] in step.sources for step in kernel.recomputed) and "uniform" not in used
    adds_no_map = all(not source.shape.batched and source.shape.pixels == 1 for source in sources)
    return (is_cheap or spares_a_map) and adds_no_map and not any(isinstance(each, Builtin) for each in used)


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

"""Chooses a plan for each kernel of a program, and finds out which of the resulting calls depend on which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import TypeAlias

from convgen.codegen.names import comment, kernel_name, kernel_summary
from convgen.cuda.contract import contract_plans
from convgen.cuda.direct import convolution_plan, weight_gradient_plan
from convgen.cuda.elementwise import elementwise_plan
from convgen.cuda.inlining import Unit, inline_maps, units_of
from convgen.cuda.plan import (
    CHAIN_THREADS,
    LAUNCH_CYCLES,
    MULTIPROCESSORS,
    Buffer,
    Call,
    CudaOptions,
    Plan,
    divide_up,
)
from convgen.cuda.reductions import Merge
from convgen.cuda.weight_gradient import weight_gradient_plans
from convgen.graph.fusion import Kernel
from convgen.graph.primitives import Contract, WeightGradient, storage
from convgen.graph.programs import Program
from convgen.graph.tensor import Tensor

Choice: TypeAlias = Callable[[Sequence[Plan]], Plan]

_MOST_REPEATED = 16384  # partial results that every block of a chain may merge for itself, to save a launch
_MOST_CHANNELS = 2048  # likewise, of a map without samples


@dataclass(eq=False)
class Job:
    """A call that has no launch yet.

    Those that `lead` take samples through the network, and go in order. The others wait for a launch with room.
    """

    name: str
    summary: list[str]
    call: Call
    leads: bool = False
    carried: Kernel | None = None  # if its call is for one sample, in a chain
    prelude: Call | None = None  # the same work for one block, if it is so small that each block of a chain may do it
    needs: set[Job] = field(default_factory=set)


def plan_jobs(program: Program, options: CudaOptions, choose: Choice) -> list[Job]:
    units = units_of(program.kernels)
    _mark_chains(units, options)
    units = inline_maps(units, program.homes)
    places = {tensor: place for place, unit in enumerate(units) for tensor in unit.kernel.writes}
    carried = {tensor for unit in units if unit.carried for tensor in unit.kernel.writes}
    takers: defaultdict[Tensor, list[Unit]] = defaultdict(list)
    for unit in filter(_is_map_without_samples, units):
        for operand in unit.kernel.operands:
            takers[operand].append(unit)

    jobs: list[Job] = []
    folded: set[Unit] = set()
    rounded: set[Hashable] = set()
    for place, unit in enumerate(units):
        if unit in folded:
            continue
        kernel, name, summary = unit.kernel, kernel_name(unit.original), kernel_summary(unit.original)
        plan = choose(plans(unit, options, carried))
        for call in plan.calls():
            merge = call.values.get("merge")
            if isinstance(merge, Merge):
                followers = _followers(merge, takers, lambda tensor, end=place: places.get(tensor, -1) < end)  # type: ignore[misc]
                folded.update(followers)
                places |= {tensor: place for follower in followers for tensor in follower.kernel.writes}
                jobs.append(_merge_job(f"{name}_merge", summary[:1], merge, followers, options))
            elif call.template == "contract_round":
                if call.parameters not in rounded:
                    rounded.add(call.parameters)
                    jobs.append(Job(f"{name}_round", summary[:1], replace(call, light=True)))
            elif not kernel.domain.batched:
                is_small = _is_map_without_samples(unit) and kernel.domain.size <= _MOST_CHANNELS
                prelude = elementwise_plan(replace(unit, carried=True), options).calls()[0] if is_small else None
                jobs.append(Job(name, summary, call, prelude=prelude))
            else:
                inlined = dict.fromkeys(t.origin.name for map_ in unit.on_load.values() for t in map_.steps)
                on_load = [comment(f"Applies {', '.join(inlined)} as it loads.")] if inlined else []
                is_carried = plan.name == "carried" or (unit.carried and plan.name == "elementwise")
                jobs.append(Job(name, summary + on_load, call, True, kernel if is_carried else None))
    _link(jobs, program)
    return jobs


def plans(unit: Unit, options: CudaOptions, carried: Container[Tensor] = ()) -> list[Plan]:
    """`carried` has the results of chains."""
    kernel = unit.kernel
    match kernel.head:
        case Tensor(op=Contract() as op):
            direct = convolution_plan(replace(unit, carried=False), op, options)
            if unit.on_load:
                return [direct]
            candidates = [direct, *(p for p in contract_plans(kernel, op, options) if p.name != "direct")]
            if kernel.domain.batched:
                in_chain = convolution_plan(replace(unit, carried=True), op, options)
                candidates.append(replace(in_chain, cost=-inf if unit.carried else inf))
            return candidates
        case Tensor(op=WeightGradient() as op) as result:
            direct = weight_gradient_plan(unit, result, op, options)
            if storage(op.windows) in carried:  # it will share a launch with the others behind that chain
                direct = replace(direct, cost=direct.cost - LAUNCH_CYCLES)
            return [direct] if unit.on_load else [direct, *(p for p in weight_gradient_plans(result, op, options) if p.name != "direct")]
    return [elementwise_plan(unit, options)]


def _mark_chains(units: list[Unit], options: CudaOptions) -> None:
    """A chain saves launches, but leaves each sample to one multiprocessor. This finds the stretches where it pays."""
    rounds = divide_up(options.batch, MULTIPROCESSORS)
    leading = [unit for unit in units if unit.kernel.domain.batched]
    # The least cycles so far, if the last kernel is in a chain and if it is not, and which way each was reached.
    inside, outside = inf, 0.0
    came_from_chain = []
    for unit in leading:
        op, stage = unit.kernel.head and unit.kernel.head.op, replace(unit, carried=True)
        in_chain = (
            convolution_plan(stage, op, options) if isinstance(op, Contract) else elementwise_plan(stage, options)
        )
        alone = LAUNCH_CYCLES + min(plan.cost for plan in plans(unit, options))
        came_from_chain.append({True: inside < outside + LAUNCH_CYCLES, False: inside < outside})
        inside, outside = min(inside, outside + LAUNCH_CYCLES) + rounds * in_chain.cost, min(inside, outside) + alone
    is_inside = inside < outside
    for unit, before in zip(reversed(leading), reversed(came_from_chain), strict=True):
        unit.carried, is_inside = is_inside, before[is_inside]


def _is_map_without_samples(unit: Unit) -> bool:
    kernel = unit.kernel
    return not (kernel.domain.batched or kernel.head or kernel.reductions) and kernel.domain.pixels == 1


def _followers(merge: Merge, takers: Mapping[Tensor, list[Unit]], is_earlier: Callable[[Tensor], bool]) -> list[Unit]:
    """The maps that need only a merge's results for their own channel, and what was there before it."""
    at_hand = list(merge.results)
    followers: list[Unit] = []
    for tensor in at_hand:
        for unit in takers[tensor]:
            kernel = unit.kernel
            is_ready = all(operand in at_hand or is_earlier(storage(operand)) for operand in kernel.operands)
            if unit not in followers and kernel.domain == tensor.shape and is_ready:
                followers.append(unit)
                at_hand += kernel.stores
    return followers


def _merge_job(name: str, summary: list[str], merge: Merge, followers: list[Unit], options: CudaOptions) -> Job:
    merge = replace(merge, precision=options.precision)
    if followers:
        steps = tuple(step for unit in followers for step in unit.kernel.steps)
        stores = tuple(tensor for unit in followers for tensor in unit.kernel.stores)
        merge = replace(merge, follower=replace(followers[0].kernel, steps=steps, stores=stores))
    is_small = merge.parts.grid and sum(partial.scratch.size for partial in merge.partials) <= _MOST_REPEATED
    is_small = is_small and merge.parts.columns <= _MOST_CHANNELS
    return Job(name, summary, merge.call(), prelude=merge.call(CHAIN_THREADS) if is_small else None)


def _link(jobs: list[Job], program: Program) -> None:
    """A job needs the last one that wrote what it touches, and those that have since read what it writes."""
    writer: dict[Hashable, Job] = {}
    readers: defaultdict[Hashable, list[Job]] = defaultdict(list)

    def memory(buffer: Buffer) -> Hashable:
        return program.homes.get(buffer, buffer) if isinstance(buffer, Tensor) else buffer

    for job in jobs:
        touched = [(memory(parameter.buffer), parameter.is_written) for parameter in job.call.parameters]
        for place, is_written in touched:
            job.needs.update([writer[place]] if place in writer else [], readers[place] if is_written else [])
        for place, is_written in touched:
            if is_written:
                writer[place], readers[place] = job, []
            else:
                readers[place].append(job)

"""Chooses a plan for each kernel of a program, and finds out which of the resulting calls depend on which."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from convgen.backends.common.names import comment, kernel_name, kernel_summary, tensor_name
from convgen.backends.cuda.kernels.elementwise import elementwise_plan
from convgen.backends.cuda.kernels.plan import CHAIN_THREADS, Buffer, Call, CudaOptions, Job, Plan
from convgen.backends.cuda.kernels.reductions import Merge
from convgen.backends.cuda.kernels.selection import MOST_REPEATED, can_load, mark_chains, plans
from convgen.backends.cuda.schedule.inlining import Unit, inline_maps, units_of
from convgen.backends.cuda.schedule.rounding import fold_rounding
from convgen.graph.primitives import Input, storage
from convgen.graph.programs import Program
from convgen.graph.tensor import Tensor

_MOST_CHANNELS = 2048  # of a map without samples that every block of a chain may work out for itself


def plan_jobs(program: Program, options: CudaOptions, choose: Callable[[Sequence[Plan]], Plan]) -> list[Job]:
    units = units_of(program.kernels)
    mark_chains(units, options)
    units = inline_maps(units, program.state_offsets, partial(can_load, options=options))
    carried = {tensor for unit in units if unit.carried for tensor in unit.kernel.writes}
    unmade = {tensor for unit in units for tensor in unit.kernel.writes}
    takers: defaultdict[Tensor, list[Unit]] = defaultdict(list)
    for unit in filter(_is_map_without_samples, units):
        for operand in unit.kernel.operands:
            takers[operand].append(unit)

    jobs: list[Job] = []
    folded: set[Unit] = set()
    for unit in units:
        if unit in folded:
            continue
        name, summary = kernel_name(unit.original), kernel_summary(unit.original)
        plan = choose(plans(unit, options, carried))
        for call in plan.calls():
            if isinstance(merge := call.values.get("merge"), Merge):
                followers = _followers(merge, takers, unmade)
                folded.update(followers)
                unmade -= {tensor for follower in followers for tensor in follower.kernel.writes}
                jobs.append(_merge_job(merge, followers, options))
            elif call.template == "round":
                jobs.append(Job(f"{call.parameters[1].buffer_name}_round", [], call))
            else:
                jobs.append(_main_job(name, summary, unit, plan, call, options))
        unmade -= set(unit.kernel.writes)
    jobs = fold_rounding(jobs, program.state_offsets.keys())
    _link(jobs, program)
    return jobs


def _main_job(name: str, summary: list[str], unit: Unit, plan: Plan, call: Call, options: CudaOptions) -> Job:
    kernel = unit.kernel
    if inlined := dict.fromkeys(step.origin.name for maps in unit.on_load.values() for step in maps.members):
        summary = [*summary, comment(f"Applies {', '.join(inlined)} as it loads.")]
    if kernel.domain.batched:
        is_carried = plan.name == "carried" or (unit.carried and plan.name == "elementwise")
        is_root = is_carried or not (kernel.head and isinstance(kernel.head.op, Input))  # labels can wait
        return Job(name, summary, call, is_root, carried=kernel.domain if is_carried else None)
    is_small = _is_map_without_samples(unit) and kernel.domain.size <= _MOST_CHANNELS
    prelude = elementwise_plan(replace(unit, carried=True), options).calls()[0] if is_small else None
    return Job(name, summary, call, prelude=prelude)


def _is_map_without_samples(unit: Unit) -> bool:
    kernel = unit.kernel
    return not (kernel.domain.batched or kernel.head or kernel.reductions) and kernel.domain.pixels == 1


def _followers(merge: Merge, takers: Mapping[Tensor, list[Unit]], unmade: Container[Tensor]) -> list[Unit]:
    """The maps that need only a merge's results for their own channel, and what was there before it."""
    at_hand = list(merge.results)
    followers: list[Unit] = []
    for tensor in at_hand:
        for unit in takers[tensor]:
            kernel = unit.kernel
            is_ready = all(operand in at_hand or storage(operand) not in unmade for operand in kernel.operands)
            if unit not in followers and kernel.domain == tensor.shape and is_ready:
                followers.append(unit)
                at_hand += kernel.stores
    return followers


def _merge_job(merge: Merge, followers: list[Unit], options: CudaOptions) -> Job:
    merge = replace(merge, precision=options.precision)
    if followers:
        steps = tuple(step for unit in followers for step in unit.kernel.steps)
        stores = tuple(tensor for unit in followers for tensor in unit.kernel.stores)
        merge = replace(merge, follower=replace(followers[0].kernel, steps=steps, stores=stores))
    name = f"{tensor_name(merge.results[0])}_merge"
    summary = [comment(f"Joins the partial results for {', '.join(map(tensor_name, merge.results))}.")]
    is_small = merge.parts.grid and merge.size <= MOST_REPEATED and merge.parts.columns <= _MOST_CHANNELS
    return Job(name, summary, merge.call(), prelude=merge.call(CHAIN_THREADS) if is_small else None)


def _link(jobs: list[Job], program: Program) -> None:
    """A job needs the last one that wrote what it touches, and those that have since read what it writes."""
    writer: dict[Hashable, Job] = {}
    readers: defaultdict[Hashable, list[Job]] = defaultdict(list)

    def memory(buffer: Buffer) -> Hashable:
        return program.state_offsets.get(buffer, buffer) if isinstance(buffer, Tensor) else buffer

    for job in jobs:
        touched = [(memory(parameter.buffer), parameter.is_written) for parameter in job.call.parameters]
        for place, is_written in touched:
            job.needs.update([writer[place]] if place in writer else [], readers[place] if is_written else [])
        for place, is_written in touched:
            if is_written:
                writer[place], readers[place] = job, []
            else:
                readers[place].append(job)

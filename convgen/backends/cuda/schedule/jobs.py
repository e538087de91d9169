"""Chooses a plan for each kernel of a program, and finds out which of the resulting calls depend on which."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from convgen.backends.common.names import comment, kernel_name, kernel_summary, tensor_name
from convgen.backends.cuda.kernels.elementwise import elementwise_plan
from convgen.backends.cuda.kernels.plan import MEGAKERNEL_THREADS, Buffer, Call, CudaOptions, Job, LaunchPlan
from convgen.backends.cuda.kernels.reductions import Merge
from convgen.backends.cuda.kernels.selection import MOST_REPEATED, can_load, mark_megakernels, plans
from convgen.backends.cuda.schedule.inlining import Node, inline_maps, nodes_of
from convgen.backends.cuda.schedule.rounding import fold_rounding
from convgen.graph.primitives import Input, storage
from convgen.graph.programs import Program
from convgen.graph.tensor import Tensor

_MOST_CHANNELS = 2048  # of a map without samples that every block of a megakernel may work out for itself


def plan_jobs(
    program: Program, options: CudaOptions, choose: Callable[[Sequence[LaunchPlan]], LaunchPlan]
) -> list[Job]:
    nodes = nodes_of(program.kernels)
    mark_megakernels(nodes, options)
    nodes = inline_maps(nodes, program.state_offsets, partial(can_load, options=options))
    in_megakernel = {tensor for node in nodes if node.in_megakernel for tensor in node.kernel.writes}
    unmade = {tensor for node in nodes for tensor in node.kernel.writes}
    takers: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in filter(_is_map_without_samples, nodes):
        for operand in node.kernel.operands:
            takers[operand].append(node)

    jobs: list[Job] = []
    folded: set[Node] = set()
    for node in nodes:
        if node in folded:
            continue
        name, summary = kernel_name(node.original), kernel_summary(node.original)
        plan = choose(plans(node, options, in_megakernel))
        for call in plan.calls():
            if isinstance(merge := call.values.get("merge"), Merge):
                followers = _followers(merge, takers, unmade)
                folded.update(followers)
                unmade -= {tensor for follower in followers for tensor in follower.kernel.writes}
                jobs.append(_merge_job(merge, followers, options))
            elif call.template == "round":
                jobs.append(Job(f"{call.parameters[1].buffer_name}_round", [], call))
            else:
                jobs.append(_main_job(name, summary, node, plan, call, options))
        unmade -= set(node.kernel.writes)
    jobs = fold_rounding(jobs, program.state_offsets.keys())
    _link(jobs, program)
    return jobs


def _main_job(name: str, summary: list[str], node: Node, plan: LaunchPlan, call: Call, options: CudaOptions) -> Job:
    kernel = node.kernel
    if inlined := dict.fromkeys(step.origin.name for maps in node.on_load.values() for step in maps.members):
        summary = [*summary, comment(f"Applies {', '.join(inlined)} as it loads.")]
    if kernel.domain.batched:
        in_megakernel = plan.name == "megakernel" or (node.in_megakernel and plan.name == "elementwise")
        is_root = in_megakernel or not (kernel.head and isinstance(kernel.head.op, Input))  # labels can wait
        return Job(name, summary, call, is_root, in_megakernel=kernel.domain if in_megakernel else None)
    is_small = _is_map_without_samples(node) and kernel.domain.size <= _MOST_CHANNELS
    prologue = elementwise_plan(replace(node, in_megakernel=True), options).calls()[0] if is_small else None
    return Job(name, summary, call, prologue=prologue)


def _is_map_without_samples(node: Node) -> bool:
    kernel = node.kernel
    return not (kernel.domain.batched or kernel.head or kernel.reductions) and kernel.domain.pixels == 1


def _followers(merge: Merge, takers: Mapping[Tensor, list[Node]], unmade: Container[Tensor]) -> list[Node]:
    """The maps that need only a merge's results for their own channel, and what was there before it."""
    in_registers = list(merge.results)
    followers: list[Node] = []
    for tensor in in_registers:
        for node in takers[tensor]:
            kernel = node.kernel
            is_ready = all(operand in in_registers or storage(operand) not in unmade for operand in kernel.operands)
            if node not in followers and kernel.domain == tensor.shape and is_ready:
                followers.append(node)
                in_registers += kernel.stores
    return followers


def _merge_job(merge: Merge, followers: list[Node], options: CudaOptions) -> Job:
    merge = replace(merge, precision=options.precision)
    if followers:
        steps = tuple(step for node in followers for step in node.kernel.steps)
        stores = tuple(tensor for node in followers for tensor in node.kernel.stores)
        merge = replace(merge, follower=replace(followers[0].kernel, steps=steps, stores=stores))
    name = f"{tensor_name(merge.results[0])}_merge"
    summary = [comment(f"Joins the partial results for {', '.join(map(tensor_name, merge.results))}.")]
    is_small = merge.parts.grid and merge.size <= MOST_REPEATED and merge.parts.columns <= _MOST_CHANNELS
    return Job(name, summary, merge.call(), prologue=merge.call(MEGAKERNEL_THREADS) if is_small else None)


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

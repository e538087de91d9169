"""The candidate plans for a kernel, and which kernels go into megakernels."""

from collections.abc import Container
from dataclasses import replace
from math import inf

from convgen.backends.cuda.kernels.direct import convolution_plans, weight_gradient_plan
from convgen.backends.cuda.kernels.elementwise import elementwise_plan, memory_cycles
from convgen.backends.cuda.kernels.gathers import gather_width
from convgen.backends.cuda.kernels.gpu import LAUNCH_CYCLES, MEMORY_CYCLES, MULTIPROCESSORS
from convgen.backends.cuda.kernels.grids import vector_width
from convgen.backends.cuda.kernels.implicit_gemm import implicit_gemm_plans
from convgen.backends.cuda.kernels.plan import CudaOptions, LaunchPlan, Node, is_depthwise
from convgen.backends.cuda.kernels.reductions import Merge
from convgen.backends.cuda.kernels.tiles import MOST_AXES
from convgen.backends.cuda.kernels.weight_gradient import weight_gradient_plans
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, Input, MaxPool, Over, PoolGather, Resample, WeightGradient, storage
from convgen.graph.tensor import Tensor
from convgen.util.arithmetic import ceil_div

MOST_REPEATED = 16384  # partial results that every block of a megakernel may merge for itself, to save a launch
_ENTRY_CYCLES = LAUNCH_CYCLES + 2 * MEMORY_CYCLES  # to start a megakernel, and wait for its first operands
_ON_LOAD_SLOWING = 1.5  # of a weight gradient that computes its operand as it loads
_MERGE_SAVING = LAUNCH_CYCLES * 3 // 4


def plans(node: Node, options: CudaOptions, from_megakernels: Container[Tensor] = ()) -> list[LaunchPlan]:
    kernel = node.kernel
    if kernel.head and isinstance(kernel.head.op, Conv | WeightGradient) and kernel.head.op.is_exact:
        options = replace(options, products="exact")
    match kernel.head:
        case Tensor(op=Conv() as op):
            candidates = convolution_plans(replace(node, in_megakernel=False), op, options)
            candidates += implicit_gemm_plans(kernel, op, options) if _allows_gemm(node, op) else []
            if kernel.domain.batched and not node.on_load:
                cost = -inf if node.in_megakernel else inf  # `mark_megakernels` has weighed it, with its neighbours
                candidates.append(LaunchPlan("megakernel", cost, lambda: _megakernel_plan(node, options).calls()))
            return candidates
        case Tensor(op=WeightGradient() as op) as result:
            direct = weight_gradient_plan(node, result, op, options)
            if storage(op.windows) in from_megakernels:  # it will share a launch with the other weight gradients
                direct = replace(direct, cost=direct.cost - LAUNCH_CYCLES)
            return [direct, *weight_gradient_plans(result, op, options)] if _allows_gemm(node, op) else [direct]
    return [elementwise_plan(node, options)]


def _allows_gemm(node: Node, op: Conv | WeightGradient) -> bool:
    return not node.on_load and len(op.window.axes) <= MOST_AXES


def can_load(reader: Node, producer: Kernel, options: CudaOptions) -> bool:
    """Whether a head can compute a source as it loads, and gains by it. A thread must read only its own channels."""
    assert reader.kernel.head
    op, (source,) = reader.kernel.head.op, producer.stores
    if gather_width(producer, options.precision) < vector_width(source.shape.channels, options.precision):
        return False
    if not isinstance(op, WeightGradient):  # a pool's gradient would be recomputed for each tap
        is_pool_gather = producer.head and isinstance(producer.head.op, PoolGather)
        return not is_pool_gather and (isinstance(op, MaxPool | Resample) or is_depthwise(op))
    if source is op.image:
        return is_depthwise(op) and not producer.head
    direct, *others = plans(replace(reader, on_load={}), options)
    separate = min(plan.cost for plan in (direct, *others)) + LAUNCH_CYCLES + memory_cycles(producer, options.batch)
    return is_depthwise(op) or direct.cost * _ON_LOAD_SLOWING < separate


def mark_megakernels(nodes: list[Node], options: CudaOptions) -> None:
    """A megakernel saves launches, but leaves each sample to one multiprocessor. This finds where that pays."""
    rounds = ceil_div(options.batch, MULTIPROCESSORS)
    batched = [node for node in nodes if node.kernel.domain.batched]
    awaited = _awaited_reductions(nodes)
    # The least cycles so far, if the last kernel is in a megakernel and if it is not, and which way each was reached.
    inside, outside = inf, 0.0
    after_megakernel = []
    alone: dict[Node, LaunchPlan] = {}
    for node in batched:
        alone[node] = min(plans(node, options), key=lambda plan: plan.cost)
        entry, continuing = _ENTRY_CYCLES, 0
        if awaited[node]:  # that ends any megakernel, but the next can do a small merge in its prologue
            if sum(_partial_size(alone[reducer]) for reducer in awaited[node]) <= MOST_REPEATED:
                entry -= _MERGE_SAVING
            size = sum(_partial_size(_megakernel_plan(reducer, options)) for reducer in awaited[node])
            continuing = _ENTRY_CYCLES - (size <= MOST_REPEATED) * _MERGE_SAVING
        after_megakernel.append({True: inside + continuing < outside + entry, False: inside < outside})
        inside, outside = (
            min(inside + continuing, outside + entry) + rounds * _megakernel_plan(node, options).cost,
            min(inside, outside) + LAUNCH_CYCLES + alone[node].cost,
        )
    is_inside = inside < outside
    for node, before in zip(reversed(batched), reversed(after_megakernel), strict=True):
        node.in_megakernel, is_inside = is_inside, before[is_inside]
    for place, node in enumerate(batched):  # a lone kernel that reads samples can join another launch instead
        if node.kernel.head and isinstance(node.kernel.head.op, Input):
            node.in_megakernel &= sum(near.in_megakernel for near in batched[max(0, place - 1) : place + 2]) > 1


def _megakernel_plan(node: Node, options: CudaOptions) -> LaunchPlan:
    op, stage = node.kernel.head and node.kernel.head.op, replace(node, in_megakernel=True)
    return convolution_plans(stage, op, options)[0] if isinstance(op, Conv) else elementwise_plan(stage, options)


def _awaited_reductions(nodes: list[Node]) -> dict[Node, set[Node]]:
    """For each kernel with samples: the reductions over the batch that it is the first to need."""
    sources: dict[Tensor, set[Node]] = {}  # the reductions that a tensor without samples comes from
    merged: set[Node] = set()
    awaited = {}
    for node in nodes:
        kernel = node.kernel
        needed = {reducer for tensor in kernel.reads for reducer in sources.get(storage(tensor), ())}
        if kernel.domain.batched:
            awaited[node] = needed - merged
            merged |= needed
            needed = {node} if kernel.over is Over.BATCH else set()
        sources |= {tensor: needed for tensor in kernel.writes if not tensor.shape.batched}
    return awaited


def _partial_size(plan: LaunchPlan) -> int:
    merges = [call.values.get("merge") for call in plan.calls()]
    return sum(merge.size for merge in merges if isinstance(merge, Merge))

"""The candidate plans for a kernel, and which kernels go into chains."""

from collections.abc import Container
from dataclasses import replace
from math import inf

from convgen.backends.cuda.kernels.direct import convolution_plan, weight_gradient_plan
from convgen.backends.cuda.kernels.elementwise import elementwise_plan, spread_cycles
from convgen.backends.cuda.kernels.heads import head_width
from convgen.backends.cuda.kernels.implicit_gemm import contract_plans
from convgen.backends.cuda.kernels.plan import (
    LAUNCH_CYCLES,
    MEMORY_CYCLES,
    MULTIPROCESSORS,
    CudaOptions,
    Plan,
    divide_up,
    pack_width,
)
from convgen.backends.cuda.kernels.reductions import Merge
from convgen.backends.cuda.kernels.weight_gradient import weight_gradient_plans
from convgen.backends.cuda.schedule.inlining import Unit, is_depthwise
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, Input, MaxPool, Over, PoolGather, Resample, WeightGradient, storage
from convgen.graph.tensor import Tensor

MOST_REPEATED = 16384  # partial results that every block of a chain may merge for itself, to save a launch
_ENTRY_CYCLES = LAUNCH_CYCLES + 2 * MEMORY_CYCLES  # to start a chain, and wait for its first operands
_ON_LOAD_SLOWING = 1.5  # of a weight gradient that works out its operand
_MERGE_SAVING = LAUNCH_CYCLES * 3 // 4


def plans(unit: Unit, options: CudaOptions, carried: Container[Tensor] = ()) -> list[Plan]:
    """`carried` has the results of chains."""
    kernel = unit.kernel
    match kernel.head:
        case Tensor(op=Conv() as op):
            direct = convolution_plan(replace(unit, carried=False), op, options)
            if unit.on_load:
                return [direct]
            candidates = [direct, *contract_plans(kernel, op, options)]
            if kernel.domain.batched:
                cost = -inf if unit.carried else inf  # `mark_chains` has weighed it, with its neighbours
                candidates.append(Plan("carried", cost, lambda: _carried_plan(unit, options).calls()))
            return candidates
        case Tensor(op=WeightGradient() as op) as result:
            direct = weight_gradient_plan(unit, result, op, options)
            if storage(op.windows) in carried:  # it will share a launch with the others behind that chain
                direct = replace(direct, cost=direct.cost - LAUNCH_CYCLES)
            return [direct] if unit.on_load else [direct, *weight_gradient_plans(result, op, options)]
    return [elementwise_plan(unit, options)]


def can_load(reader: Unit, producer: Kernel, options: CudaOptions) -> bool:
    """Whether a head can work a source out as it loads, and gains by it. Only a thread's own channels will do."""
    assert reader.kernel.head
    op, (source,) = reader.kernel.head.op, producer.stores
    if head_width(producer, options.precision) < pack_width(source.shape.channels, options.precision):
        return False
    if not isinstance(op, WeightGradient):  # a route would be worked out again for each tap
        is_route = producer.head and isinstance(producer.head.op, PoolGather)
        return not is_route and (isinstance(op, MaxPool | Resample) or is_depthwise(op))
    if source is op.image:
        return is_depthwise(op) and not producer.head
    direct, *others = plans(replace(reader, on_load={}), options)
    apart = min(plan.cost for plan in (direct, *others)) + LAUNCH_CYCLES + spread_cycles(producer, options.batch)
    return is_depthwise(op) or direct.cost * _ON_LOAD_SLOWING < apart


def mark_chains(units: list[Unit], options: CudaOptions) -> None:
    """A chain saves launches, but leaves each sample to one multiprocessor. This finds the stretches where it pays."""
    rounds = divide_up(options.batch, MULTIPROCESSORS)
    leading = [unit for unit in units if unit.kernel.domain.batched]
    awaited = _awaited_reductions(units)
    # The least cycles so far, if the last kernel is in a chain and if it is not, and which way each was reached.
    inside, outside = inf, 0.0
    came_from_chain = []
    alone: dict[Unit, Plan] = {}
    for unit in leading:
        alone[unit] = min(plans(unit, options), key=lambda plan: plan.cost)
        entry, going_on = _ENTRY_CYCLES, 0
        if awaited[unit]:  # that ends any chain, but the next may take over the launch of a small merge
            if sum(_partial_size(alone[reducer]) for reducer in awaited[unit]) <= MOST_REPEATED:
                entry -= _MERGE_SAVING
            is_small = sum(_partial_size(_carried_plan(reducer, options)) for reducer in awaited[unit]) <= MOST_REPEATED
            going_on = _ENTRY_CYCLES - is_small * _MERGE_SAVING
        came_from_chain.append({True: inside + going_on < outside + entry, False: inside < outside})
        inside, outside = (
            min(inside + going_on, outside + entry) + rounds * _carried_plan(unit, options).cost,
            min(inside, outside) + LAUNCH_CYCLES + alone[unit].cost,
        )
    is_inside = inside < outside
    for unit, before in zip(reversed(leading), reversed(came_from_chain), strict=True):
        unit.carried, is_inside = is_inside, before[is_inside]
    for place, unit in enumerate(leading):  # alone, one that only reads samples can ride in another launch instead
        if unit.kernel.head and isinstance(unit.kernel.head.op, Input):
            unit.carried &= sum(near.carried for near in leading[max(0, place - 1) : place + 2]) > 1


def _carried_plan(unit: Unit, options: CudaOptions) -> Plan:
    op, stage = unit.kernel.head and unit.kernel.head.op, replace(unit, carried=True)
    return convolution_plan(stage, op, options) if isinstance(op, Conv) else elementwise_plan(stage, options)


def _awaited_reductions(units: list[Unit]) -> dict[Unit, set[Unit]]:
    """For each kernel with samples: the reductions over the batch that it is the first to need."""
    behind: dict[Tensor, set[Unit]] = {}  # the reductions that a tensor without samples comes from
    merged: set[Unit] = set()
    awaited = {}
    for unit in units:
        kernel = unit.kernel
        needed = {reducer for tensor in kernel.reads for reducer in behind.get(storage(tensor), ())}
        if kernel.domain.batched:
            awaited[unit] = needed - merged
            merged |= needed
            needed = {unit} if kernel.over is Over.BATCH else set()
        behind |= {tensor: needed for tensor in kernel.writes if not tensor.shape.batched}
    return awaited


def _partial_size(plan: Plan) -> int:
    merges = [call.values.get("merge") for call in plan.calls()]
    return sum(merge.size for merge in merges if isinstance(merge, Merge))

"""Moves cheap maps into the kernels that read them, so that their results need not cross memory.

Behind batch norm, a depthwise convolution or a pool normalises and activates as it loads, and the backward pass works
a ReLU's mask out again from the convolution's output, which it loads anyway. A first layer's weight gradient works
out the gradient that only it needs.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from convgen.backends.common.formulas import uses
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Concat, Conv, Input, PoolGather, Stored, WeightGradient, storage
from convgen.graph.tensor import Tensor

_MOST_STEPS = 4
_MOST_STREAMS = 2  # operands of full size; with more, loading them in each reader costs more than one store


@dataclass(eq=False)
class Node:
    """A kernel on its way to launches. `original` names it, and `on_load` has the maps that make its head's sources."""

    original: Kernel
    kernel: Kernel
    in_megakernel: bool = False  # a block takes one sample through it and its neighbours
    on_load: dict[Tensor, Kernel] = field(default_factory=dict)


def nodes_of(kernels: Sequence[Kernel]) -> list[Node]:
    """The map that scales the input joins the kernel that reads the samples."""
    readers = _readers([Node(kernel, kernel) for kernel in kernels])
    joined: dict[int, Kernel | None] = {}
    for kernel in kernels:
        if kernel.head and isinstance(kernel.head.op, Input) and len(readers[kernel.head]) == 1:
            after = readers[kernel.head][0].kernel
            others = [operand for operand in after.operands if operand is not kernel.head]
            is_map = not after.head and not after.reductions and after.domain == kernel.domain
            if is_map and all(isinstance(operand.op, Stored) for operand in others):
                joined |= {id(kernel): replace(after, head=kernel.head), id(after): None}
    return [Node(new, new) for kernel in kernels if (new := joined.get(id(kernel), kernel))]


def is_depthwise(op: object) -> bool:
    """One channel in, and one out, for each group."""
    if isinstance(op, Conv):
        return op.groups == op.source.shape.channels and op.weights.shape.size == op.groups * op.window.taps
    return isinstance(op, WeightGradient) and op.groups == op.image.shape.channels == op.windows.shape.channels


def inline_maps(
    nodes: list[Node], state_offsets: Container[Tensor], can_load: Callable[[Node, Kernel], bool]
) -> list[Node]:
    """`can_load` says whether a node's head may take a kernel in. Chains are left alone: they hold their tensors."""
    readers = _readers(nodes)
    dropped: set[Node] = set()
    needed: set[Tensor] = set()  # by maps that have been moved
    for node in reversed(nodes):
        producer = node.kernel
        if node.in_megakernel or not _is_cheap_map(producer):
            continue
        (result,), streams = producer.stores, _streams(producer)
        able = [reader for reader in readers[result] if _can_inline(reader, producer, can_load)]
        if len(able) == len(readers[result]) and result not in state_offsets and result not in needed:
            dropped.add(node)
        else:
            able = [r for r in able if result not in _head_sources(r.kernel) and streams <= set(r.kernel.operands)]
        for reader in able:
            needed |= {storage(operand) for operand in producer.reads}
            if result in _head_sources(reader.kernel):
                reader.on_load[result] = producer
            if result in reader.kernel.operands:
                reader.kernel = replace(reader.kernel, steps=(*producer.steps, *reader.kernel.steps))
    return [node for node in nodes if node not in dropped]


def _readers(nodes: Sequence[Node]) -> Mapping[Tensor, list[Node]]:
    readers: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in nodes:
        for tensor in {storage(tensor) for tensor in node.kernel.reads}:
            readers[tensor].append(node)
    return readers


def _head_sources(kernel: Kernel) -> tuple[Tensor, ...]:
    return kernel.head.sources if kernel.head else ()


def _streams(kernel: Kernel) -> set[Tensor]:
    return {operand for operand in kernel.operands if operand.shape == kernel.domain}


def _is_cheap_map(kernel: Kernel) -> bool:
    """It reads a stream or two, or only moves values, and otherwise reads only numbers for each channel."""
    streams, op = _streams(kernel), kernel.head and kernel.head.op
    only_moves = isinstance(op, Concat) or (isinstance(op, PoolGather) and op.transposed)
    return (
        kernel.domain.batched
        and (op is None or only_moves)
        and not kernel.reductions
        and len(kernel.stores) == 1
        and len(kernel.steps) <= _MOST_STEPS
        and len(streams) <= _MOST_STREAMS
        and all(o in streams or (not o.shape.batched and o.shape.pixels == 1) for o in kernel.operands)
        and "uniform" not in uses(kernel.steps)
    )


def _can_inline(reader: Node, producer: Kernel, can_load: Callable[[Node, Kernel], bool]) -> bool:
    kernel, (tensor,) = reader.kernel, producer.stores
    if reader.in_megakernel or any(storage(read) is tensor and read is not tensor for read in kernel.reads):
        return False
    if tensor in kernel.operands and (kernel.domain != tensor.shape or producer.head or len(_streams(producer)) > 1):
        return False
    return tensor not in _head_sources(kernel) or can_load(reader, producer)

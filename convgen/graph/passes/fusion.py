"""Groups primitives into kernels, by structure alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from convgen.graph.primitives import (
    Cast,
    Concat,
    Conv,
    Map,
    MaxPool,
    Over,
    PoolGather,
    Reduce,
    Resample,
    Reshape,
    SecondOutput,
    Stored,
    storage,
)
from convgen.graph.tensor import Origin, Shape, Tensor, ancestry, consumers

_TAKES_EPILOGUE = (Conv, MaxPool, PoolGather, Resample, Concat)
_MOST_PASSED = 4  # kernels that a reduction looks back through, so that fusion takes linear time
_MOST_MEMBERS = 24  # C compilers slow down on longer loop bodies, and registers run out


@dataclass(frozen=True)
class Kernel:
    """For each element of `domain`: the head's value, then each of the maps in `steps`, then the reductions.

    Reductions are all over the same axes. With a head, that can only be the batch.
    """

    domain: Shape
    head: Tensor | None  # made by a primitive that is not elementwise
    steps: tuple[Tensor, ...]  # maps, in order
    reductions: tuple[Tensor, ...]
    stores: tuple[Tensor, ...]  # those of the head and the steps that must reach memory
    second_outputs: dict[Tensor, Tensor]  # second results that are needed, by their first
    recomputed: tuple[Tensor, ...] = ()  # those of the steps that belong to other kernels

    @property
    def members(self) -> tuple[Tensor, ...]:
        own = (step for step in self.steps if step not in self.recomputed) if self.recomputed else self.steps
        return (*([self.head] if self.head else []), *own, *self.reductions)

    @property
    def origin(self) -> Origin:
        return self.members[0].origin

    @property
    def over(self) -> Over | None:
        return next((tensor.op.over for tensor in self.reductions if isinstance(tensor.op, Reduce)), None)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """What the steps and reductions read from memory."""
        sources = (source for tensor in (*self.steps, *self.reductions) for source in tensor.sources)
        computed = {self.head, *self.steps, *self.reductions}
        return tuple(dict.fromkeys(source for source in sources if source not in computed))

    def recomputing(self, steps: Sequence[Tensor]) -> Kernel:
        """With other kernels' maps in front of its own, so that it need not read their results."""
        own = (step for step in self.steps if step not in steps)
        return replace(self, steps=(*steps, *own), recomputed=(*steps, *self.recomputed))

    @property
    def reads(self) -> tuple[Tensor, ...]:
        """These may be reshapes: see `storage`."""
        return tuple(dict.fromkeys((*(self.head.sources if self.head else ()), *self.operands)))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return (*self.stores, *self.reductions, *self.second_outputs.values())

    def __str__(self) -> str:
        return f"{self.domain}: {list(self.reads)} -> {list(self.members)} -> {list(self.writes)}"


@dataclass
class _Group:
    domain: Shape
    members: list[Tensor] = field(default_factory=list)

    def accepts(self, bundle: list[Tensor]) -> bool:
        members = self.members + bundle
        head = self.members[0].op
        axes = {tensor.op.over for tensor in members if isinstance(tensor.op, Reduce)}
        if not isinstance(head, Map | Reduce):
            if not isinstance(head, _TAKES_EPILOGUE):
                return False
            axes.add(Over.BATCH)
        # Only values of the same element are at hand inside a kernel.
        at_hand = all(
            source in members and not isinstance(source.op, Reduce)
            for tensor in bundle
            for source in tensor.sources
            if _maker(source) in members
        )
        return at_hand and len(axes) <= 1 and _domain(bundle[-1]) == self.domain and len(members) <= _MOST_MEMBERS


def fuse(outputs: Sequence[Tensor]) -> tuple[Kernel, ...]:
    """Kernels that compute the outputs, in an order in which they can run."""
    tensors = _batch_independent_first(ancestry(outputs))
    readers = consumers(tensors)
    kept = set(outputs)
    groups: list[_Group] = []
    group_of: dict[Tensor, int] = {}
    waiting: dict[Tensor, list[Tensor]] = {}
    for tensor in tensors:
        if isinstance(tensor.op, Stored | Reshape | SecondOutput):
            continue
        bundle = [early for source in tensor.sources for early in waiting.pop(source, [])] + [tensor]
        if tensor not in kept and len(bundle) < _MOST_MEMBERS // 4 and _goes_with_reader(tensor, readers[tensor]):
            waiting[tensor] = bundle
            continue
        index = _host(bundle, groups, group_of) if isinstance(tensor.op, Map | Reduce) else None
        if index is None:
            index = len(groups)
            groups.append(_Group(_domain(tensor)))
        groups[index].members += bundle
        group_of |= dict.fromkeys(bundle, index)
    return tuple(_kernel(group, readers, kept) for group in groups)


def _batch_independent_first(tensors: list[Tensor]) -> list[Tensor]:
    """Moves tensors that do not depend on the batch to the front, so that any epilogue can read them."""
    needs_samples: set[Tensor] = set()
    for tensor in tensors:
        if tensor.shape.batched or needs_samples.intersection(tensor.sources):
            needs_samples.add(tensor)
    return sorted(tensors, key=needs_samples.__contains__)


def _domain(tensor: Tensor) -> Shape:
    return tensor.op.source.shape if isinstance(tensor.op, Reduce) else tensor.shape


def _maker(tensor: Tensor) -> Tensor:
    """The member of a kernel that puts this tensor in memory."""
    tensor = storage(tensor)
    return tensor.op.first if isinstance(tensor.op, SecondOutput) else tensor


def _goes_with_reader(tensor: Tensor, readers: list[Tensor]) -> bool:
    """A map with one elementwise reader is computed there, and never stored. A cast stays with its source."""
    if not isinstance(tensor.op, Map) or isinstance(tensor.op, Cast) or len(readers) != 1:
        return False
    return isinstance(readers[0].op, Map | Reduce) and _domain(readers[0]) == tensor.shape


def _host(bundle: list[Tensor], groups: list[_Group], group_of: dict[Tensor, int]) -> int | None:
    """The kernel that makes the bundle's last input, or else a later one that reads the same memory.

    The later one must be the newest kernel or, for a reduction, one of the last `_MOST_PASSED` that also reduces.
    """
    sources = {source for tensor in bundle for source in tensor.sources}
    latest = max((group_of.get(_maker(source), -1) for source in sources), default=-1)
    if latest >= 0 and groups[latest].accepts(bundle):
        return latest
    is_reduction = isinstance(bundle[-1].op, Reduce)
    for index in range(len(groups) - 1, latest, -1)[: _MOST_PASSED if is_reduction else 1]:
        group = groups[index]
        is_candidate = group is groups[-1] or any(isinstance(tensor.op, Reduce) for tensor in group.members)
        shared = {source for tensor in group.members for source in tensor.sources} & sources
        if is_candidate and any(source.shape == group.domain for source in shared) and group.accepts(bundle):
            return index
    return None


def _kernel(group: _Group, readers: dict[Tensor, list[Tensor]], kept: set[Tensor]) -> Kernel:
    first = group.members[0]
    head = None if isinstance(first.op, Map | Reduce) else first
    steps = tuple(tensor for tensor in group.members if isinstance(tensor.op, Map))
    reductions = tuple(tensor for tensor in group.members if isinstance(tensor.op, Reduce))

    def read_elsewhere(tensor: Tensor) -> bool:
        return any(r not in group.members and not isinstance(r.op, SecondOutput) for r in readers[tensor])

    elementwise = (tensor for tensor in group.members if tensor not in reductions)
    stores = tuple(tensor for tensor in elementwise if tensor in kept or read_elsewhere(tensor))
    second_outputs = {
        tensor: reader for tensor in group.members for reader in readers[tensor] if isinstance(reader.op, SecondOutput)
    }
    return Kernel(group.domain, head, steps, reductions, stores, second_outputs)

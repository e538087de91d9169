"""Packs temporary buffers with known lifetimes into one arena, where a result may overlap a source that it uses up."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from convgen.util.arithmetic import ceil_div

Buffer = TypeVar("Buffer", bound=Hashable)


class Lead(NamedTuple):
    """A result may overlap its source if it starts at `least` so many bytes in front of it, or at an `exact` number."""

    least: int
    exact: tuple[int, ...] = ()


def place(
    times: Sequence[Iterable[Buffer]],
    sizes: Mapping[Buffer, int],
    leads: Mapping[tuple[Buffer, Buffer], Lead] = {},
    alignment: int = 64,
) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer in `sizes`, and the arena's size, all in bytes.

    A buffer lives from the first to the last of the `times` that lists it. The largest go first, each into the
    lowest gap that stays free for its whole life.

    `leads` has pairs of a result and a source, and counts where the one's life begins as the other's ends. As results
    then lie lower than their sources, orders with the later buffers first are tried too.
    """
    lives = _Lives(times, sizes, leads, alignment)
    orders = [{buffer: (-sizes[buffer], 0) for buffer in lives.first}]
    if lives.leads:
        orders.append({buffer: (-sizes[buffer], -time) for buffer, time in lives.first.items()})
        orders += ({each: (-time, -sizes[each]) for each, time in ends.items()} for ends in (lives.first, lives.last))
    return min((lives.first_fit(sorted(keys, key=keys.__getitem__)) for keys in orders), key=lambda plan: plan[1])


def lead(first_reads: NDArray[np.intp], written: int, *, is_gathered: bool = False) -> int:
    """For a kernel that writes so many elements for each pixel in turn, and reads from `first_reads` on for it.

    With `is_gathered`, it has copied a pixel's inputs before it writes any of its results.
    """
    needed = np.minimum.accumulate(first_reads[::-1])[::-1]
    ends = written * np.arange(1, len(needed) + 1)
    return int((ends[:-1] - needed[1:] if is_gathered else ends - needed).max(initial=0))


class _Lives(Generic[Buffer]):
    def __init__(
        self,
        times: Sequence[Iterable[Buffer]],
        sizes: Mapping[Buffer, int],
        leads: Mapping[tuple[Buffer, Buffer], Lead],
        alignment: int,
    ) -> None:
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        for time, buffers in enumerate(times):
            for buffer in filter(sizes.__contains__, buffers):
                self.first.setdefault(buffer, time)
                self.last[buffer] = time
        self._times = len(times)
        self._sizes = {buffer: ceil_div(sizes[buffer], alignment) * alignment for buffer in self.first}
        self._alignment = alignment
        self.leads = {
            pair: each for pair, each in leads.items() if self.first.get(pair[0], -1) == self.last.get(pair[1])
        }

    def _distances(self, front: Buffer, behind: Buffer) -> list[int]:
        """How far behind one buffer's start the other's may lie: exactly so far, or the last number or more."""
        least, exact = self.leads.get((front, behind), Lead(self._sizes[front]))
        least = min(ceil_div(least, self._alignment) * self._alignment, self._sizes[front])
        return [*sorted(each for each in exact if each < least and each % self._alignment == 0), least]

    def _spans(self, buffer: Buffer, other: Buffer, at: int) -> Iterator[tuple[int, int]]:
        """The memory that `other`, which lies `at` an offset, keeps from `buffer`."""
        starts = [at - each for each in self._distances(buffer, other)[::-1]]
        starts += (at + each for each in self._distances(other, buffer))
        return ((low + self._sizes[buffer], high) for low, high in pairwise(starts))

    def first_fit(self, order: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
        """The timeline forgets whose memory it holds, so the times of an overlap also list their buffers."""
        offsets: dict[Buffer, int] = {}
        timeline, placed = _Timeline(self._times), defaultdict[int, list[Buffer]](list)
        shared = sorted({self.first[result] for result, _ in self.leads})
        for buffer in order:
            first, last, size, offset = self.first[buffer], self.last[buffer], self._sizes[buffer], 0
            listed = shared[bisect_left(shared, first) : bisect_right(shared, last)]
            ends = {first, last}.intersection(listed)
            taken = timeline.during(first + (first in ends), last - (last in ends))
            for other in (other for time in ends for other in placed[time]):
                taken += self._spans(buffer, other, offsets[other])
            for start, stop in sorted(taken):
                if start >= offset + size:
                    break
                offset = max(offset, stop)
            offsets[buffer] = offset
            timeline.add(first, last, (offset, offset + size))
            for time in listed:
                placed[time].append(buffer)
        return offsets, max((offset + self._sizes[buffer] for buffer, offset in offsets.items()), default=0)


class _Timeline:
    """A segment tree of the memory in use, as merged spans, so that deep networks place in near-linear time."""

    def __init__(self, times: int) -> None:
        self._leaves = 1 << times.bit_length()
        self._always: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._sometime: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def add(self, first: int, last: int, span: tuple[int, int]) -> None:
        covering, above = self._nodes(first, last)
        for node in covering:
            _merge(self._always[node], span)
        for node in (*covering, *above):
            _merge(self._sometime[node], span)

    def during(self, first: int, last: int) -> list[tuple[int, int]]:
        covering, above = self._nodes(first, last)
        lists = [self._sometime[node] for node in covering] + [self._always[node] for node in above]
        return [span for spans in lists for span in spans]

    def _nodes(self, first: int, last: int) -> tuple[list[int], set[int]]:
        """The nodes that tile an interval of time, and their ancestors."""
        covering = []
        low, high = first + self._leaves, last + 1 + self._leaves
        while low < high:
            if low & 1:
                covering.append(low)
            if high & 1:
                covering.append(high - 1)
            low, high = (low + 1) >> 1, high >> 1
        return covering, {node >> up for node in covering for up in range(1, node.bit_length())}


def _merge(spans: list[tuple[int, int]], span: tuple[int, int]) -> None:
    """Adds a span to sorted, disjoint ones."""
    start, stop = span
    low = bisect_left(spans, start, key=lambda other: other[1])
    high = bisect_right(spans, stop, key=lambda other: other[0])
    if low < high:
        start, stop = min(start, spans[low][0]), max(stop, spans[high - 1][1])
    spans[low:high] = [(start, stop)]

"""The spatial axes of a sliding window, as indices in the generated code. Kernels see outer axes and a last one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from convgen.backends.cpu.kernels.code import UNROLL, Code
from convgen.backends.cpu.kernels.index import Index, Integer, Range, between, call, is_index, product
from convgen.graph.geometry import AxisReads, Window

Sizes: TypeAlias = dict[str, Index]  # of nested loops, by their variables
_MOST_UNROLLED_TAPS = 49


def window_reads(window: Window, transposed: bool = False) -> tuple[AxisReads, ...]:
    """With at least two axes, so that there are always rows and columns."""
    return tuple(axis.reads(transposed) for axis in window.axes_in(max(2, len(window.axes))))


def kernel_size(reads: AxisReads) -> int:
    return sum(len(phase.taps) for phase in reads.phases)


def axis_names(rank: int) -> list[tuple[str, str]]:
    """Each axis's coordinate and size, as the generated code names them."""
    names = [("x", "WIDTH"), ("y", "HEIGHT"), ("z", "DEPTH"), *((f"z{n}", f"DEPTH{n}") for n in range(2, rank))]
    return names[:rank][::-1]


def axis_sizes(code: Code, sizes: Sequence[int], prefix: str = "") -> Sizes:
    """Constants for the sizes, by the name of each axis's coordinate."""
    names = axis_names(len(sizes))
    return {letter: code.constant(prefix + name, size) for (letter, name), size in zip(names, sizes, strict=True)}


def each_row(code: Code, sizes: Sizes, segments: Integer = 1) -> Iterator[tuple[Index, Index, list[Index], Index]]:
    """This share's segments of rows: the row's number, its sample, its outer coordinates, and the segment's number."""
    outer = dict(list(sizes.items())[:-1])
    for row, segment in code.parallel(row=code.samples * product(outer.values()), segment=segments):
        sample, *place = code.unravel(row, sample=code.samples, **outer)
        yield row, sample, place, segment


def axis_strides(sizes: Sizes, channels: Index) -> list[Index]:
    return [product(list(sizes.values())[at + 1 :]) * channels for at in range(len(sizes))]


def is_within(start: Index, offset: Index, size: Index, last_start: Index | None = None) -> Index:
    """Whether `start + offset` is an index below `size`. In an unrolled loop, most offsets then need no test."""
    is_certain = is_index(start + offset, size).value == 1
    return call("is_within", start, offset, last_start or start.high, size, low=int(is_certain), high=1)


@dataclass(frozen=True)
class Phase:
    """A `StridePhase`, whose first tap is number `first_tap` of the kernel."""

    first: Index
    results: Index
    first_tap: Index
    taps: Index
    origin: Index


class WindowAxis:
    """If it `is_packed`, the source is padded, and each stride phase's weights lie together in order of use."""

    def __init__(self, code: Code, reads: AxisReads, kernel: int, names: tuple[str, str], is_packed: bool) -> None:
        self.code, self.reads, self.is_packed = code, reads, is_packed
        self.letter, size, suffix = *names, names[0].upper()
        self.size = code.constant(size, reads.result_size)
        self.source_size = code.constant(f"SOURCE_{size}", reads.source_size)
        self.kernel = code.constant(f"KERNEL_{size}", kernel)
        self.padding = code.constant(f"PADDING_{suffix}", reads.halo[0] if is_packed else 0)
        self.stride = code.constant(f"STRIDE_{suffix}", reads.stride)
        self.dilation = code.constant(f"DILATION_{suffix}", reads.tap_step)
        self.result_step = code.constant(f"RESULT_STEP_{suffix}", reads.result_step)
        self.phases = code.constant(f"PHASES_{suffix}", len(reads.phases))
        self.most_taps = code.constant(f"TAPS_{suffix}", max(1, *(len(phase.taps) for phase in reads.phases)))

    def phase(self, number: Index) -> Phase:
        phases = self.reads.phases
        taps = [len(phase.taps) for phase in phases]
        first_taps = list(accumulate(taps[:-1], initial=0)) if self.is_packed else [(*p.taps, 0)[0] for p in phases]
        members = {
            "results": [phase.results for phase in phases],
            "first_tap": first_taps,
            "taps": taps,
            "origin": [phase.origin + self.padding.low for phase in phases],
        }
        found = {name: self.code.lookup(f"{name}_{self.letter}", values, number) for name, values in members.items()}
        found["results"] = self.size if len(phases) == 1 else found["results"]
        return Phase(number, **found | ({"taps": self.most_taps} if set(taps) == {self.most_taps.low} else {}))

    def window(self, phase: Phase, number: Index) -> AxisWindow:
        """The window that output `number` of this stride phase reads."""
        return AxisWindow(self, phase, self.code.let(f"source_{self.letter}", number * self.stride + phase.origin))

    def window_of(self, coordinate: Index) -> AxisWindow:
        number = self.code.let(f"phase_{self.letter}", coordinate % self.result_step)
        return self.window(self.phase(number), coordinate // self.result_step)


@dataclass(frozen=True)
class AxisWindow:
    """One window along one axis. Its first tap reads the source at `start`."""

    axis: WindowAxis
    phase: Phase
    start: Index

    def taps_inside(self, spread: Integer = 0) -> Range:
        """The taps that meet the source, for this window or for any that starts up to `spread` further on."""
        axis, taps = self.axis, self.phase.taps
        if axis.reads.halo == (0, 0):
            return between(0, taps)
        found = call("taps_inside", self.start - axis.padding, spread, axis.dilation, taps, axis.source_size)
        return axis.code.range(f"inside_{axis.letter}", found, axis.reads.halo[0] + taps.high, taps.high)

    def source(self, tap: Index) -> Index:
        return self.start + tap * self.axis.dilation

    def cell(self, tap: Index) -> Index:
        """Which of the kernel's cells a tap is. A transposed window meets them in reverse."""
        step = next((phase.taps[1] - phase.taps[0] for phase in self.axis.reads.phases if len(phase.taps) > 1), 1)
        if self.axis.is_packed or step == 1:
            return self.phase.first_tap + tap
        return self.phase.first_tap - tap * -step


def window_axes(code: Code, axes: Sequence[AxisReads], kernel: Sequence[int] = ()) -> list[WindowAxis]:
    """A `WindowAxis` per axis. They assume a padded source and packed weights, unless `kernel` sizes are given."""
    each = zip(axes, kernel or map(kernel_size, axes), axis_names(len(axes)), strict=True)
    return [WindowAxis(code, reads, size, names, is_packed=not kernel) for reads, size, names in each]


def unpadded_reads(window: Window, transposed: bool) -> tuple[AxisReads, ...]:
    """A single large window gets stride 1, or its transpose would have a stride phase for each tap."""
    axes = (replace(a, stride=1) if a.windows == 1 and a.kernel > _MOST_UNROLLED_TAPS else a for a in window.axes)
    return window_reads(Window(tuple(axes)), transposed)


def unpadded_axes(code: Code, window: Window, transposed: bool) -> list[WindowAxis]:
    """For a kernel that reads its source and its weights as they lie."""
    reads = unpadded_reads(window, transposed)
    return window_axes(code, reads, [axis.kernel for axis in window.axes_in(len(reads))])


def taps_pragma(axes: Sequence[WindowAxis]) -> str:
    return UNROLL if product(axis.most_taps for axis in axes).low <= _MOST_UNROLLED_TAPS else ""

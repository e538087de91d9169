"""A convolution's stride phases: where each reads, and its weights and multipliers. These suit any processor."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from convgen.backends.int8 import fixed_point
from convgen.backends.int8.fixed_point import Requantization
from convgen.backends.int8.instructions import Instructions
from convgen.graph.geometry import Window
from convgen.graph.network import Array
from convgen.graph.quantized import LOWEST, Conv, QuantizedTensor

_LARGEST_POOL = 4  # taps


@dataclass(frozen=True)
class Walk:
    """One axis of a stride phase. Tap `t` of result `i` reads the source at `origin + i * stride + t * tap_step`."""

    name: str
    size: int
    results: int
    taps: tuple[int, ...]
    origin: int
    stride: int
    tap_step: int
    first: int  # result `i` lies at `first + i * result_step`, of `result_size`
    result_step: int
    result_size: int
    pool: int = 1  # so many neighbouring results give only their maximum

    @property
    def span(self) -> int:
        return (len(self.taps) - 1) * self.tap_step + 1

    @property
    def end(self) -> int:
        """Of what it reads."""
        return self.origin + (self.results - 1) * self.stride + self.span

    @property
    def is_padded(self) -> bool:
        return self.origin < 0 or self.end > self.size

    @property
    def is_pointwise(self) -> bool:
        is_aligned = self.origin == 0 and self.size == self.results == self.result_size
        return is_aligned and self.span == self.stride == self.result_step == 1


def phases(window: Window, transposed: bool = False) -> list[tuple[Walk, ...]]:
    """A convolution has one. Each of a transposed one is a convolution at stride 1, with some of the taps."""
    axes, walks = window.axes_in(max(len(window.axes), 1)), []
    for name, axis in zip("zyx"[-len(axes) :], axes, strict=True):
        reads = axis.reads(transposed)
        steps, result = (reads.stride, reads.tap_step), (reads.result_step, reads.result_size)
        each = reads.phases
        walks.append(
            [Walk(name, reads.source_size, p.results, p.taps, p.origin, *steps, p.first, *result) for p in each]
        )
    return list(product(*walks))


def first_reads(walks: tuple[Walk, ...], channels: int) -> Array:
    """For each result pixel, an address in the source in front of which it reads nothing."""
    starts = [np.maximum(walk.origin + np.arange(walk.results) * walk.stride, 0) for walk in walks]
    return np.ravel_multi_index(np.ix_(*starts), [walk.size for walk in walks], "clip").ravel() * channels


@dataclass(frozen=True, eq=False)
class Phase:
    result: QuantizedTensor
    source: QuantizedTensor
    walks: tuple[Walk, ...]
    groups: int
    weights: Array  # as those of `Conv`, with this phase's taps
    requantization: Requantization
    padding: Array  # a pixel that stands for every one outside the source

    @property
    def channels(self) -> int:
        return self.source.shape.channels

    @property
    def is_depthwise(self) -> bool:
        return self.groups == len(self.weights) > 1 and self.weights.shape[2] == 1

    @property
    def reach(self) -> Array:
        return _reach(self.weights)

    def scaling(self, instructions: Instructions) -> Array:
        """The requantization's rows, with a bias that makes up for the terms' offset."""
        rows = self.requantization.rows
        rows[0] -= instructions.term_offset * self.weights.sum((1, 2), np.int32)
        return rows


def conv_phases(tensor: QuantizedTensor, op: Conv, like_litert: bool) -> list[Phase]:
    """The taps of each are requantized by themselves, as each has its own share of the zero point."""
    found, kernel = [], [axis.kernel for axis in op.window.axes] or [1]
    for walks in phases(op.window, op.transposed):
        taps = np.ravel_multi_index(np.ix_(*(walk.taps for walk in walks)), kernel)
        weights = op.weights[:, taps.ravel()]
        if not taps.size:  # results that get only the bias
            weights, walks = 0 * op.weights[:, :1], tuple(replace(walk, taps=(0,)) for walk in walks)
        weights, requantization = _requantized(tensor, op, weights, like_litert and bool(op.window.axes))
        found.append(Phase(tensor, tensor.sources[0], walks, op.groups, weights, requantization, op.padding))
    return found


def pooled(phase: Phase, pool: QuantizedTensor, window: Window) -> Phase | None:
    """With the max-pool that reads it, if a tile can hold that one's windows. Then only the largest sums are rounded.

    A filter with a negative multiplier changes all its signs, which gives the same products.
    """
    fixed, axes = phase.requantization, window.axes_in(len(phase.walks))
    signs = np.where(fixed.multipliers < 0, -1, 1).astype(np.int8)
    is_even = all(
        a.kernel == a.stride and a.dilation == 1 and not a.before and a.windows * a.kernel <= a.size for a in axes
    )
    is_plain = all(walk.result_step == 1 for walk in phase.walks) and pool.shape.channels == len(signs)
    fits = [a.size for a in axes] == [w.results for w in phase.walks] and all(a.kernel == 1 for a in axes[:-2])
    can_flip = (signs > 0).all() or (fixed.shifts is None and phase.weights.min() > LOWEST)
    if not (is_even and is_plain and fits and can_flip and window.taps <= _LARGEST_POOL):
        return None
    walks = tuple(
        replace(walk, results=axis.windows * axis.kernel, result_size=axis.windows, pool=axis.kernel)
        for walk, axis in zip(phase.walks, axes, strict=True)
    )
    fixed = replace(fixed, bias=fixed.bias * signs, multipliers=fixed.multipliers * signs)
    return replace(phase, result=pool, walks=walks, weights=phase.weights * signs[:, None, None], requantization=fixed)


def _reach(weights: Array) -> Array:
    """The largest size of each filter's sum."""
    return np.asarray(128.0 * np.abs(weights, dtype=np.int16).sum((1, 2), np.int64))


def _requantized(tensor: QuantizedTensor, op: Conv, weights: Array, twice: bool) -> tuple[Array, Requantization]:
    """Halves a filter's weights while its sum could overflow: for a huge window, or a bias that dwarfs them."""
    centres = op.centre.reshape(op.groups, -1).repeat(len(weights) // op.groups, 0)
    affine, divisors = op.affine, np.ones(len(weights))
    coarse = np.where(np.reshape(affine.gain, (-1, 1, 1)) == 0, np.int8(0), weights)
    while True:
        reach = _reach(coarse)
        bias = -(coarse.sum(1, np.int64) * centres).sum(1)
        if not (overflows := fixed_point.overflows(tensor, affine, reach, bias)).any():
            return coarse, fixed_point.requantization(tensor, affine, reach, bias, twice=twice)
        divisors[overflows] *= 2
        coarse[overflows] = np.rint(weights[overflows] / divisors[overflows, None, None])
        affine = replace(affine, gain=op.affine.gain * divisors)

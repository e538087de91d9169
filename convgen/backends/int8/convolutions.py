"""Plans convolutions and dense layers, and packs their weights."""

from dataclasses import dataclass, replace
from itertools import product
from math import prod

import numpy as np

from convgen.backends.int8 import fixed_point
from convgen.backends.int8.call import Call, lead
from convgen.backends.int8.fixed_point import Requantization
from convgen.backends.int8.instructions import Instructions
from convgen.graph.geometry import Window
from convgen.graph.network import Array
from convgen.graph.quantized import Conv, QuantizedTensor
from convgen.util.arithmetic import ceil_div

_POINTER_BYTES = 8
_PER_FILTER, _PER_RESULT = 7, 4  # instructions around a tile's products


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

    @property
    def is_padded(self) -> bool:
        last = self.origin + (self.results - 1) * self.stride + (len(self.taps) - 1) * self.tap_step
        return self.origin < 0 or last >= self.size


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


def conv_calls(tensor: QuantizedTensor, op: Conv, instructions: Instructions, like_litert: bool) -> list[Call]:
    """The taps of each phase are requantized by themselves, as each has its own share of the zero point."""
    calls, kernel = [], [axis.kernel for axis in op.window.axes] or [1]
    every = phases(op.window, op.transposed)
    for walks in every:
        taps = np.ravel_multi_index(np.ix_(*(walk.taps for walk in walks)), kernel)
        weights = op.weights[:, taps.ravel()]
        if not taps.size:  # results that get only the bias
            weights, walks = 0 * op.weights[:, :1], tuple(replace(walk, taps=(0,)) for walk in walks)
        weights, requantization = _requantized(tensor, op, weights, like_litert and bool(op.window.axes))
        is_depthwise = op.groups == len(weights) > 1 and weights.shape[2] == 1
        call = (_depthwise if is_depthwise else _dot_products)(tensor, op, walks, weights, requantization, instructions)
        calls.append(call if len(every) == 1 else replace(call, leads={}))
    return calls


def _requantized(tensor: QuantizedTensor, op: Conv, weights: Array, twice: bool) -> tuple[Array, Requantization]:
    """Halves a filter's weights while its sum could overflow: for a huge window, or a bias that dwarfs them."""
    centres = op.centre.reshape(op.groups, -1).repeat(len(weights) // op.groups, 0)
    affine, divisors = op.affine, np.ones(len(weights))
    coarse = np.where(np.reshape(affine.gain, (-1, 1, 1)) == 0, np.int8(0), weights)
    while True:
        reach = 128.0 * np.abs(coarse, dtype=np.int16).sum((1, 2), np.int64)
        bias = -(coarse.sum(1, np.int64) * centres).sum(1)
        if not (overflows := fixed_point.overflows(tensor, affine, reach, bias)).any():
            return coarse, fixed_point.requantization(tensor, affine, reach, bias, twice=twice)
        divisors[overflows] *= 2
        coarse[overflows] = np.rint(weights[overflows] / divisors[overflows, None, None])
        affine = replace(affine, gain=op.affine.gain * divisors)


def _padded(values: Array, *multiples: int) -> Array:
    """With zeros, so that its last axes are multiples of these numbers."""
    each = (1,) * (values.ndim - len(multiples)) + multiples
    return np.pad(values, [(0, -size % multiple) for size, multiple in zip(values.shape, each, strict=True)])


def _by_tile(rows: Array, width: int) -> Array:
    """Rows with a number for each channel, as [tile][row][channel in the tile]."""
    return _padded(rows, width).reshape(len(rows), -1, width).transpose(1, 0, 2)


def _padding(op: Conv, walks: tuple[Walk, ...]) -> dict[str, Array]:
    """A pixel that stands for every one outside the source."""
    return {"padding": op.padding} if any(walk.is_padded for walk in walks) else {}


def _tile(pixels: int, filters: int, dots: int, instructions: Instructions) -> tuple[int, int]:
    def cost(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        loads, products = rows + vectors * instructions.weight_cost, rows * vectors
        # Vector units load while they multiply, and wait for a sum unless enough others are under way.
        each = max(loads, products, 8) + loads / 8 if instructions.lanes > 1 else loads + products
        overhead = _PER_FILTER * vectors + _PER_RESULT * products
        return ceil_div(pixels, rows) * ceil_div(filters, vectors * instructions.lanes) * (dots * each + overhead)

    return min(instructions.tiles, key=cost)


def _dot_products(
    tensor: QuantizedTensor,
    op: Conv,
    walks: tuple[Walk, ...],
    weights: Array,
    requantization: Requantization,
    instructions: Instructions,
) -> Call:
    (source,), group = tensor.sources, instructions.group
    filters, terms, pixels = len(weights) // op.groups, weights[0].size, prod(walk.results for walk in walks)
    dots = ceil_div(terms, group)
    rows, vectors = _tile(pixels, filters, dots, instructions)
    width = vectors * instructions.lanes
    packed = _padded(weights.reshape(op.groups, filters, terms), width, group).reshape(-1, width, dots, group)
    scaling = requantization.rows
    scaling[0] -= instructions.term_offset * weights.sum((1, 2), np.int32)
    padding = _padding(op, walks)
    # Such a window lies in the source in one piece.
    is_whole = not padding and terms == weights.shape[2] * len(walks[-1].taps) and walks[-1].tap_step == 1
    is_whole &= op.groups == 1 or terms == weights.shape[2]
    is_in_place = is_whole and pixels == 1
    column_bytes = 0 if is_in_place else rows * dots * group * np.dtype(instructions.term).itemsize
    constants = {"PIXELS": pixels, "CHANNELS": source.shape.channels, "GROUPS": op.groups, "FILTERS": filters}
    constants |= {"ROWS": rows, "VECTORS": vectors, "DOTS": dots, **requantization.constants}
    arrays = {
        "weights": packed.transpose(0, 2, 1, 3).astype(instructions.weight),
        "scaling": _by_tile(scaling.reshape(len(scaling), op.groups, -1), width),
        **padding,
    }
    most = max(1, instructions.unrolled // (rows * vectors))
    unrolled = max(count for count in range(1, most + 1) if dots % count == 0 or count == most // 2)
    values = {"walks": walks, "is_whole": is_whole, "is_in_place": is_in_place, "unrolled": unrolled}
    reach = lead(first_reads(walks, source.shape.channels), filters, is_gathered=not is_in_place)
    scratch = column_bytes + (0 if is_whole else dots * group * (rows if instructions.lanes > 1 else 1))
    return Call(
        "conv", tensor, (source,), constants, arrays, values, scratch, {source: reach} if op.groups == 1 else {}
    )


def _depthwise(
    tensor: QuantizedTensor,
    op: Conv,
    walks: tuple[Walk, ...],
    weights: Array,
    requantization: Requantization,
    instructions: Instructions,
) -> Call:
    (source,), (channels, taps, _), lanes = tensor.sources, weights.shape, instructions.channel_lanes
    arrays = {
        "weights": _by_tile(weights[..., 0].T, lanes).astype(instructions.channel_weight),
        "scaling": _by_tile(requantization.rows, lanes),
        **_padding(op, walks),
    }
    constants = {"PIXELS": prod(walk.results for walk in walks), "CHANNELS": channels, "TAPS": taps}
    constants |= requantization.constants
    leads = {source: lead(first_reads(walks, channels), channels)}
    scratch = (taps + 1) * _POINTER_BYTES  # with room to align them
    return Call("depthwise", tensor, (source,), constants, arrays, {"walks": walks}, scratch, leads)

"""Plans a convolution for processors with no wide vectors, in the least memory: it gathers a few windows at a time."""

from math import prod

import numpy as np

from convgen.backends.common.arena import lead
from convgen.backends.int8.call import Call, by_tile, padded
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.phases import Phase, first_reads
from convgen.graph.network import Array
from convgen.util.arithmetic import ceil_div

_POINTER_BYTES = 8
_PER_FILTER, _PER_RESULT = 7, 4  # instructions around a tile's products


def plan(phase: Phase, instructions: Instructions) -> Call:
    return (_depthwise if phase.is_depthwise else _dot_products)(phase, instructions)


def _padding(phase: Phase) -> dict[str, Array]:
    return {"padding": phase.padding} if any(walk.is_padded for walk in phase.walks) else {}


def _tile(pixels: int, filters: int, dots: int, instructions: Instructions) -> tuple[int, int]:
    def cost(tile: tuple[int, int]) -> float:
        rows, width = tile
        loads, products = rows + width * instructions.weight_cost, rows * width
        overhead = _PER_FILTER * width + _PER_RESULT * products
        return ceil_div(pixels, rows) * ceil_div(filters, width) * (dots * (loads + products) + overhead)

    return min(instructions.tiles, key=cost)


def _dot_products(phase: Phase, instructions: Instructions) -> Call:
    tensor, walks, weights, requantization = phase.result, phase.walks, phase.weights, phase.requantization
    source, group = phase.source, instructions.group
    filters, terms, pixels = len(weights) // phase.groups, weights[0].size, prod(walk.results for walk in walks)
    dots = ceil_div(terms, group)
    rows, width = _tile(pixels, filters, dots, instructions)
    packed = padded(weights.reshape(phase.groups, filters, terms), width, group).reshape(-1, width, dots, group)
    scaling = phase.scaling(instructions)
    padding = _padding(phase)
    # Such a window lies in the source in one piece.
    is_whole = not padding and terms == weights.shape[2] * len(walks[-1].taps) and walks[-1].tap_step == 1
    is_whole &= phase.groups == 1 or terms == weights.shape[2]
    is_in_place = is_whole and pixels == 1
    column_bytes = 0 if is_in_place else rows * dots * group * np.dtype(instructions.term).itemsize
    constants = {"PIXELS": pixels, "CHANNELS": source.shape.channels, "GROUPS": phase.groups, "FILTERS": filters}
    constants |= {"ROWS": rows, "WIDTH": width, "DOTS": dots, **requantization.constants}
    arrays = {
        "weights": packed.transpose(0, 2, 1, 3).astype(instructions.weight),
        "scaling": by_tile(scaling.reshape(len(scaling), phase.groups, -1), width),
        **padding,
    }
    most = max(1, instructions.unrolled // (rows * width))
    unrolled = max(count for count in range(1, most + 1) if dots % count == 0 or count == most // 2)
    values = {"walks": walks, "is_whole": is_whole, "is_in_place": is_in_place, "unrolled": unrolled}
    reach = lead(first_reads(walks, source.shape.channels), filters, is_gathered=not is_in_place)
    scratch = column_bytes + (0 if is_whole else dots * group)
    return Call(
        "conv", tensor, (source,), constants, arrays, values, scratch, {source: reach} if phase.groups == 1 else {}
    )


def _depthwise(phase: Phase, instructions: Instructions) -> Call:
    tensor, walks, weights, requantization = phase.result, phase.walks, phase.weights, phase.requantization
    source, (channels, taps, _), lanes = phase.source, weights.shape, instructions.channel_lanes
    arrays = {
        "weights": by_tile(weights[..., 0].T, lanes).astype(instructions.channel_weight),
        "scaling": by_tile(requantization.rows, lanes),
        **_padding(phase),
    }
    constants = {"PIXELS": prod(walk.results for walk in walks), "CHANNELS": channels, "TAPS": taps}
    constants |= requantization.constants
    leads = {source: lead(first_reads(walks, channels), channels)}
    scratch = (taps + 1) * _POINTER_BYTES  # with room to align them
    return Call("depthwise", tensor, (source,), constants, arrays, {"walks": walks}, scratch, leads)

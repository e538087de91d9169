"""Plans averages, upsampling, crops and padding: a band of whole weights for each result, along each axis."""

from dataclasses import replace
from fractions import Fraction
from math import lcm, prod
from typing import NamedTuple

import numpy as np

from convgen.backends.int8 import fixed_point
from convgen.backends.int8.call import Call
from convgen.backends.int8.instructions import Instructions
from convgen.graph import quantized
from convgen.graph.geometry import BandMatrix
from convgen.graph.network import Array
from convgen.graph.quantized import QuantizedTensor

_BAND_BITS = 22  # for a pixel's weights together, so that 255 times their sum and a bias fit 32 bits
_UNCLIPPED = {"LOW": quantized.LOWEST, "HIGH": quantized.HIGHEST}


class _Axis(NamedTuple):
    name: str
    size: int
    results: int
    width: int  # of a row of weights, or 0 if all are 1


def plan_resample(
    tensor: QuantizedTensor, op: quantized.Resample, instructions: Instructions, like_litert: bool
) -> Call:
    (source,), channels = tensor.sources, tensor.shape.channels
    arrays, axes, gain, reach = {}, [], source.quantization.scale, 255.0
    is_copy = source.quantization == tensor.quantization and fixed_point.bounds(tensor, op.affine) == _UNCLIPPED
    is_copy &= not op.affine.scales_or_shifts
    for name, matrix in zip("zyx"[3 - len(op.matrices) :], op.matrices, strict=True):
        weights, unit = _whole_weights(matrix, 2 ** (_BAND_BITS / len(op.matrices)))
        lengths = np.array([*map(len, matrix.weights)])
        arrays[f"bands_{name}"] = np.column_stack([matrix.starts, lengths]).astype(np.int32)
        if is_weighted := bool((weights != (np.arange(weights.shape[1]) < lengths[:, None])).any()):
            arrays[f"weights_{name}"] = weights
        axes.append(_Axis(name, matrix.size, len(weights), weights.shape[1] * is_weighted))
        gain, reach = gain * unit, reach * max(np.abs(weights).sum(1).max(), 1)
        is_copy &= all(band in ((), (1.0,)) for band in matrix.weights)
    constants = {"CHANNELS": channels, "SOURCE_ZERO": source.quantization.zero_point}
    if is_copy:
        return Call("select", tensor, (source,), constants, arrays, {"axes": axes})
    constants["BLOCK"] = max(count for count in range(1, 4 * instructions.channel_lanes + 1) if channels % count == 0)
    if like_litert and source.quantization == tensor.quantization and _is_mean(op):
        bands = {name: values for name, values in arrays.items() if name.startswith("bands")}
        constants |= fixed_point.bounds(tensor, op.affine)
        return Call("resample", tensor, (source,), constants, bands, {"axes": [a._replace(width=0) for a in axes]})
    affine = replace(op.affine, gain=op.affine.gain * gain)
    fixed = fixed_point.requantization(tensor, affine, reach)
    arrays["scaling"] = fixed.rows
    constants |= {"SCALINGS": len(fixed.bias), **fixed.constants}
    return Call("resample", tensor, (source,), constants, arrays, {"axes": axes})


def plan_running_sum(tensor: QuantizedTensor, op: quantized.RunningSum, instructions: Instructions) -> Call:
    """It rounds as the whole window's sum does."""
    whole = plan_resample(tensor, op.whole, instructions, like_litert=False)
    constants = {**whole.constants, "ROWS": op.rows, "ADDED": tensor.sources[0].shape.pixels // (2 * op.rows)}
    arrays = {"scaling": whole.arrays["scaling"]}
    return Call("running_sum", tensor, tensor.sources, constants, arrays, stored=4 * tensor.shape.channels)


def _whole_weights(matrix: BandMatrix, budget: float) -> tuple[Array, float]:
    """Each band's weights as integers whose sum is within the budget if it can be, and what one of them is worth."""
    bands = np.zeros((len(matrix.weights), max(1, *map(len, matrix.weights))))
    for row, band in zip(bands, matrix.weights, strict=True):
        row[: len(band)] = band
    largest = np.abs(bands).max() or 1
    most = max(int(budget * largest / (np.abs(bands).sum(1).max() or 1)), 1)
    denominators = (Fraction(each).limit_denominator(most).denominator for each in np.unique(bands / largest).tolist())
    unit = largest / min(lcm(*denominators), most)
    return np.rint(bands / unit).astype(np.int32), float(unit)


def _is_mean(op: quantized.Resample) -> bool:
    """Whether each result is the plain mean of its band."""
    is_even = all(len(set(band)) == 1 for matrix in op.matrices for band in matrix.weights)
    totals = [np.array([*map(sum, matrix.weights)]) for matrix in op.matrices]
    is_alike = all(np.allclose(each, each[0]) for each in totals) and not op.affine.offset.any()
    return is_even and is_alike and np.allclose(op.affine.gain * prod(each[0] for each in totals), 1)

"""Real gains and offsets as integers. Nothing here depends on the processor, and no int8 input can overflow it."""

from dataclasses import dataclass
from math import floor, log2

import numpy as np

from convgen.errors import Error
from convgen.graph.network import Array
from convgen.graph.quantized import Affine, QuantizedTensor

LIMIT = 2**31 - 1
_LONGEST_SHIFT = 21  # so that a shifted zero point plus a product's upper half fits 32 bits
_TINY = 1e-30  # a gain in place of 0
_SPARE_STEPS = 0.25  # of error, that a result may take on so that its sum fits


@dataclass(frozen=True, eq=False)
class Requantization:
    """A sum, with its bias, becomes `((sum << left) * multiplier >> 32) / 2**shift`, rounded, plus the zero point.

    With a shift for each channel it rounds twice, as LiteRT's convolutions do: the product's upper half too.
    """

    bias: Array
    multipliers: Array
    constants: dict[str, int]  # LEFT, SHIFT, which is 0 if there are `shifts`, ZERO_POINT, LOW and HIGH
    shifts: Array | None = None

    @property
    def rows(self) -> Array:
        return np.stack([self.bias, self.multipliers, *([] if self.shifts is None else [self.shifts])])


def bounds(tensor: QuantizedTensor, affine: Affine) -> dict[str, int]:
    low, high = tensor.quantization.integers([affine.low, affine.high]).tolist()
    return {"LOW": low, "HIGH": high}


def requantization(
    tensor: QuantizedTensor, affine: Affine, reach: Array | float, bias: Array | int = 0, *, twice: bool = False
) -> Requantization:
    """For `affine(sum + bias)`, where no sum is beyond `reach`. Both may differ by channel."""
    gains, biases = _in_steps(tensor, affine, reach, bias)
    constants = {"ZERO_POINT": tensor.quantization.zero_point, **bounds(tensor, affine)}
    if twice and np.abs(gains).max() < 0.499:
        shifts = np.minimum(-np.frexp(gains)[1], _LONGEST_SHIFT).astype(np.int32)
        multipliers = np.floor(gains * 2.0 ** (31 + shifts) + 0.5).clip(-LIMIT, LIMIT).astype(np.int32)
        return Requantization(biases.astype(np.int32), multipliers, {"LEFT": 1, "SHIFT": 0, **constants}, shifts)
    left = max(1 - _longest_shift(gains), 0)
    gains, biases = _with_room(tensor, gains, biases, reach, LIMIT >> left)
    shift = min(_longest_shift(gains) + left, _LONGEST_SHIFT)
    multipliers = np.rint(gains * 2.0 ** (32 + shift - left)).astype(np.int32)
    return Requantization(biases.astype(np.int32), multipliers, {"LEFT": left, "SHIFT": shift, **constants})


def _longest_shift(gains: Array) -> int:
    return floor(-log2(max(np.abs(gains).max(), _TINY) * (1 + 1e-9))) - 1


def _with_room(
    tensor: QuantizedTensor, gains: Array, biases: Array, reach: Array | float, limit: int
) -> tuple[Array, Array]:
    """Fits the biases into `limit`. A tiny gain needs a huge bias; a larger one may change the results very little."""
    room = np.floor(limit - reach)
    if (room > 0).all():
        fitting = np.clip(biases, -room, room)
        larger = gains * np.divide(biases, fitting, out=np.ones_like(gains), where=fitting != 0)
        if (np.abs(larger - gains) * reach <= _SPARE_STEPS).all():
            return larger, fitting
    raise beyond_32_bits(tensor)


def beyond_32_bits(tensor: QuantizedTensor) -> Error:
    return Error(f"cannot quantise {tensor.origin.name} (line {tensor.origin.line}): its sums could pass 32 bits")


def overflows(tensor: QuantizedTensor, affine: Affine, reach: Array, bias: Array) -> Array:
    """For each channel, whether its sum needs coarser weights. The spare bit lets inputs be 128 higher."""
    return np.asarray(2 * (reach + np.abs(_in_steps(tensor, affine, reach, bias)[1])) > LIMIT)


def _in_steps(tensor: QuantizedTensor, affine: Affine, reach: Array | float, bias: Array | int) -> tuple[Array, Array]:
    """Gains in the result's steps, and whole biases. A constant channel takes the others' largest gain."""
    scale = tensor.quantization.scale
    gains, offsets, reach = np.broadcast_arrays(affine.gain / scale, affine.offset / scale, reach)
    offsets = offsets + gains * bias
    _check_finite(tensor, gains, offsets)
    is_constant = (reach == 0) | (gains == 0)
    gains = np.where(gains == 0, _TINY, gains)
    typical = np.abs(gains[~is_constant]).max(initial=2.0**-20)
    gains = np.where(reach == 0, typical, gains)
    saturating = np.abs(gains) * reach + 256  # any larger offset gives the same results
    return gains, np.rint(np.clip(offsets, -saturating, saturating) / gains)


def _check_finite(tensor: QuantizedTensor, *numbers: Array) -> None:
    if not all(np.isfinite(each).all() for each in numbers):
        origin = tensor.origin
        raise Error(
            f"cannot quantise {origin.name} (line {origin.line}): its weights or statistics give NaN or infinity"
        )


def shifted(tensor: QuantizedTensor, gains: list[Array], offset: Array, reach: int) -> tuple[list[Array], Array, int]:
    """For `(the sum of gain * term + offset) >> shift` in 32 bits, where no term is beyond `reach`.

    The gains and the offset come in the result's units, and go out as integers with the shift.
    """
    gains = [gain / tensor.quantization.scale for gain in gains]
    _check_finite(tensor, offset, *gains)
    saturating = reach * sum(map(np.abs, gains)) + 256
    offset = np.clip(offset / tensor.quantization.scale + tensor.quantization.zero_point, -saturating, saturating) + 0.5
    shift = floor(log2(LIMIT / (1.01 * np.max(saturating + np.abs(offset)))))
    if shift < 1:
        raise beyond_32_bits(tensor)
    *gains, offset = (np.rint(each * 2.0**shift).astype(np.int32) for each in (*gains, offset))
    return gains, offset, shift

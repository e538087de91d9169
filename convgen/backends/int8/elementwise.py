"""Plans the kernels that go pixel by pixel: sums and products of tensors, joining channels, and softmax."""

from collections.abc import Iterator
from dataclasses import replace
from math import floor, log2
from typing import NamedTuple

import numpy as np

from convgen.backends.int8 import fixed_point
from convgen.backends.int8.call import Call
from convgen.graph import quantized
from convgen.graph.network import Array
from convgen.graph.quantized import IDENTITY, Affine, QuantizedTensor


class _Place(NamedTuple):
    """Where an elementwise kernel finds channel `c` of `pixel`, as C."""

    start: str
    is_spread: bool = False  # one value serves all channels

    def __str__(self) -> str:
        return self.start if self.is_spread else "c" if self.start == "0" else f"{self.start} + c"


def plan_sum(tensor: QuantizedTensor, op: quantized.Sum, like_litert: bool) -> Call:
    is_plain = [each.shape for each in tensor.sources] == [tensor.shape] * 2 and (np.hstack(op.gains) == 1).all()
    if like_litert and is_plain and not op.affine.offset.any():
        return _add_like_litert(tensor, op.affine)
    return _sum(tensor, tensor.sources, op.gains, op.affine)


def _elementwise(
    template: str, tensor: QuantizedTensor, sources: tuple[QuantizedTensor, ...], numbers: dict[str, Array], **more: int
) -> Call:
    """Numbers that all channels share become constants. If nothing differs by channel, there is a single loop."""
    shape = tensor.shape
    arrays = {name: values for name, values in numbers.items() if np.ptp(values.astype(float))}
    constants = {name.upper(): int(values.flat[0]) for name, values in numbers.items() if name not in arrays}
    is_flat = not arrays and all(source.shape == shape for source in sources)
    constants |= {"PIXELS": 1 if is_flat else shape.pixels, "CHANNELS": shape.size if is_flat else shape.channels}
    places = []
    for each in (source.shape for source in sources):
        start = "0" if each.pixels == 1 else "pixel * CHANNELS" if each.channels > 1 else "pixel"
        places.append(_Place("0") if is_flat else _Place(start, is_spread=each.channels == 1))
    values = {"places": places, "result_place": _Place("pixel * CHANNELS")}
    leads = {source: 0 for source in sources if source.shape == shape}
    return Call(template, tensor, sources, constants | more, arrays, values, leads=leads)


def _sum(
    tensor: QuantizedTensor, sources: tuple[QuantizedTensor, ...], gains: tuple[Array, ...], affine: Affine
) -> Call:
    steps = [gain * affine.gain * source.quantization.scale for gain, source in zip(gains, sources, strict=True)]
    zeros = sum(step * source.quantization.zero_point for step, source in zip(steps, sources, strict=True))
    steps, offset, shift = fixed_point.shifted(tensor, steps, affine.offset - zeros, 128)
    numbers = {f"gain{number}": step for number, step in enumerate(steps)} | {"offset": offset}
    return _elementwise("sum", tensor, sources, numbers, SHIFT=shift, **fixed_point.bounds(tensor, affine))


def _add_like_litert(tensor: QuantizedTensor, affine: Affine) -> Call:
    """LiteRT rounds each term to a common step first. Tables hold the terms."""
    quantizations = [source.quantization for source in tensor.sources]
    step, arrays = max(each.scale for each in quantizations) / 2**19, {}
    for number, each in enumerate(quantizations):
        fraction, exponent = np.frexp(each.scale / step / 2**20)
        levels = np.arange(quantized.LOWEST, quantized.HIGHEST + 1) - each.zero_point
        high = (levels * round(fraction * 2**31) + 2**10) >> 11
        arrays[f"terms{number}"] = (np.sign(high) * np.floor(np.abs(high) * 2.0**exponent + 0.5)).astype(np.int32)
    scaled = replace(affine, gain=np.full(1, step), offset=np.zeros(1))
    fixed = fixed_point.requantization(tensor, scaled, 2**28, twice=True)
    constants = {"SIZE": tensor.shape.size, "MULTIPLIER": int(fixed.multipliers[0]), **fixed.constants}
    constants["OWN_SHIFT"] = 0 if fixed.shifts is None else int(fixed.shifts[0])
    return Call("add", tensor, tensor.sources, constants, arrays, leads=dict.fromkeys(tensor.sources, 0))


def plan_product(tensor: QuantizedTensor, affine: Affine) -> Call:
    first, second = (source.quantization for source in tensor.sources)
    fixed = fixed_point.requantization(tensor, replace(affine, gain=affine.gain * first.scale * second.scale), 255**2)
    zeros = {"ZERO0": first.zero_point, "ZERO1": second.zero_point}
    numbers = {"bias": fixed.bias, "multiplier": fixed.multipliers}
    return _elementwise("product", tensor, tensor.sources, numbers, **zeros, **fixed.constants)


def plan_concat(tensor: QuantizedTensor, channels: tuple[range, ...]) -> Iterator[Call]:
    """Each part is a sum of one term, which brings it to the result's scale."""
    start = 0
    for source, taken in zip(tensor.sources, channels, strict=True):
        call = _sum(tensor, (source,), (np.ones(1),), IDENTITY)
        sizes = {"PIXELS": tensor.shape.pixels, "CHANNELS": len(taken)}
        values = {
            "places": [_Place(f"pixel * {source.shape.channels} + {taken.start}")],
            "result_place": _Place(f"pixel * {tensor.shape.channels} + {start}"),
        }
        template = "copy" if source.quantization == tensor.quantization else "sum"
        constants = sizes if template == "copy" else {**call.constants, **sizes}
        yield Call(template, tensor, (source,), constants, values=values)
        start += len(taken)


def plan_softmax(tensor: QuantizedTensor, sizes: dict[str, int]) -> Call:
    """The table has `exp` of each distance below the largest logit, in as many bits as their sum leaves."""
    (source,), one = tensor.sources, 2 ** (31 - sizes["CHANNELS"].bit_length())
    table = np.rint(one * np.exp(-source.quantization.scale * np.arange(256))).astype(np.int32)
    table = table[table > 0]
    shift = min(floor(log2(2.0**61 * tensor.quantization.scale)), 54)
    if shift < 1:
        raise fixed_point.beyond_32_bits(tensor)
    constants = sizes | {"ENTRIES": len(table), "SHIFT": shift, "ZERO_POINT": tensor.quantization.zero_point}
    values = {"one": round(2.0**shift / tensor.quantization.scale)}
    return Call("softmax", tensor, (source,), constants, {"table": table}, values, leads={source: 0})

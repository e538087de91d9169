"""Plans the kernels of each operation."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from math import floor, lcm, log2, prod
from typing import NamedTuple

import numpy as np

from convgen.backends.common.arena import lead
from convgen.backends.int8 import direct, fixed_point, winograd
from convgen.backends.int8.call import Call, padded
from convgen.backends.int8.convolutions import gathering_call
from convgen.backends.int8.host import Host
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.phases import Phase, conv_phases, first_reads, phases, pooled
from convgen.graph import quantized
from convgen.graph.geometry import BandMatrix
from convgen.graph.network import Array
from convgen.graph.quantized import Affine, QuantizedGraph, QuantizedTensor

_BAND_BITS = 22  # for a pixel's weights together, so that 255 times their sum and a bias fit 32 bits
_UNCLIPPED = {"LOW": quantized.LOWEST, "HIGH": quantized.HIGHEST}
_IDENTITY = Affine(np.ones(1), np.zeros(1))


class _Place(NamedTuple):
    """Where an elementwise kernel finds channel `c` of `pixel`, as C."""

    start: str
    is_spread: bool = False  # one value serves all channels

    def __str__(self) -> str:
        return self.start if self.is_spread else "c" if self.start == "0" else f"{self.start} + c"


def planned(graph: QuantizedGraph, instructions: Instructions, host: Host | None) -> list[list[Call]]:
    """The calls for each tensor that is stored. With vectors, a convolution takes on a max-pool that alone reads it."""
    readers = Counter([*(source for tensor in graph.tensors for source in tensor.sources), *graph.outputs.values()])
    convs = {t: conv_phases(t, t.op, graph.like_litert) for t in graph.tensors if isinstance(t.op, quantized.Conv)}
    for tensor in graph.tensors if instructions.has_vectors else ():
        if isinstance(tensor.op, quantized.MaxPool) and readers[source := tensor.sources[0]] == 1:
            is_conv = isinstance(source.op, quantized.Conv)
            if is_conv and (both := pooled(convs[source][0], tensor, tensor.op.window)):
                convs[source], convs[tensor] = [], [both]
    steps = []
    for tensor in graph.tensors:
        if tensor in convs:
            calls = [_conv(phase, instructions, host) for phase in convs[tensor]]
            steps.append(calls if len(calls) == 1 else [replace(call, leads={}) for call in calls])
        else:
            calls = _calls_for(tensor, instructions, graph.like_litert)
            steps.append([_in_vectors(call, instructions) for call in calls] if instructions.has_vectors else calls)
    return [calls for calls in steps if calls]


def _conv(phase: Phase, instructions: Instructions, host: Host | None) -> Call:
    if not instructions.has_vectors:
        return gathering_call(phase, instructions)
    best = min(direct.candidates(phase, instructions, host or Host()), key=lambda plan: plan.cycles)
    faster = (
        [plan for plan in winograd.candidates(phase, instructions, host) if plan.cycles < best.cycles] if host else []
    )
    by_filterings = {plan.filterings: plan for plan in sorted(faster, key=lambda plan: -plan.cycles)}
    exact = (plan.call() for plan in sorted(by_filterings.values(), key=lambda plan: plan.cycles))
    return next(filter(None, exact), None) or best.call()


def _in_vectors(call: Call, instructions: Instructions) -> Call:
    """With the template for vectors, where it has one. That loads whole vectors of each channel's numbers."""
    arrays, constants = dict(call.arrays), dict(call.constants)
    match call.template:
        case "sum" | "product":
            arrays = {name: padded(values, instructions.vector_bytes) for name, values in arrays.items()}
        case "resample" if "scaling" in arrays:
            if constants["SCALINGS"] > 1:
                arrays["scaling"] = padded(arrays["scaling"], instructions.vector_bytes)
                constants["SCALINGS"] = arrays["scaling"].shape[1]
        case "lookup" if len(arrays["table"]) == 1:
            constants = {"PIXELS": 1, "CHANNELS": call.result.shape.size}
        case "copy" | "select" | "maxpool" | "softmax":
            pass
        case _:
            return call
    values = {**call.values, "pixels": call.result.shape.pixels}
    return replace(call, arrays=arrays, constants=constants, values=values, is_vectorized=True)


def _calls_for(tensor: QuantizedTensor, instructions: Instructions, like_litert: bool) -> list[Call]:
    sources, shape = tensor.sources, tensor.shape
    sizes = {"PIXELS": shape.pixels, "CHANNELS": shape.channels}
    match op := tensor.op:
        case quantized.Input() | quantized.Reshape() | quantized.Conv():
            return []
        case quantized.Resample():
            return [_resample(tensor, op, instructions, like_litert)]
        case quantized.Sum(gains, affine):
            is_plain = [each.shape for each in sources] == [shape] * 2 and (np.hstack(gains) == 1).all()
            if like_litert and is_plain and not affine.offset.any():
                return [_add_like_litert(tensor, affine)]
            return [_sum(tensor, sources, gains, affine)]
        case quantized.Product(affine):
            return [_product(tensor, affine)]
        case quantized.Concat(channels):
            return list(_concat(tensor, channels))
        case quantized.Lookup(table):
            values = {"is_shared": len(table) == 1}
            return [Call("lookup", tensor, sources, sizes, {"table": table}, values, leads={sources[0]: 0})]
        case quantized.Softmax():
            return [_softmax(tensor, sizes)]
        case quantized.MaxPool(window):
            (walks,) = phases(window)
            leads = {sources[0]: lead(first_reads(walks, shape.channels), shape.channels)}
            return [Call("maxpool", tensor, sources, sizes, values={"walks": walks}, leads=leads)]
        case quantized.Permute(axes, order):
            loops = [(axes[axis], prod(axes[axis + 1 :])) for axis in order if axes[axis] > 1]
            return [Call("permute", tensor, sources, {}, values={"loops": loops})]
        case quantized.History(ring, padding):
            return [Call("history", tensor, sources, ring.constants, {"padding": padding}, stored=ring.bytes(1))]
        case quantized.RunningSum(whole, rows):
            call = _resample(tensor, whole, instructions, like_litert=False)
            constants = {**call.constants, "ROWS": rows, "ADDED": sources[0].shape.pixels // (2 * rows)}
            arrays = {"scaling": call.arrays["scaling"]}
            return [Call("running_sum", tensor, sources, constants, arrays, stored=4 * shape.channels)]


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
    fixed = fixed_point.requantization(tensor, scaled, np.full(1, 2.0**28), np.zeros(1), twice=True)
    constants = {"SIZE": tensor.shape.size, "MULTIPLIER": int(fixed.multipliers[0]), **fixed.constants}
    constants["OWN_SHIFT"] = 0 if fixed.shifts is None else int(fixed.shifts[0])
    return Call("add", tensor, tensor.sources, constants, arrays, leads=dict.fromkeys(tensor.sources, 0))


def _product(tensor: QuantizedTensor, affine: Affine) -> Call:
    first, second = (source.quantization for source in tensor.sources)
    affine, reach = replace(affine, gain=affine.gain * first.scale * second.scale), np.full(1, 255.0**2)
    fixed = fixed_point.requantization(tensor, affine, reach + 0 * (affine.gain + affine.offset), np.zeros(1))
    zeros = {"ZERO0": first.zero_point, "ZERO1": second.zero_point}
    numbers = {"bias": fixed.bias, "multiplier": fixed.multipliers}
    return _elementwise("product", tensor, tensor.sources, numbers, **zeros, **fixed.constants)


def _concat(tensor: QuantizedTensor, channels: tuple[range, ...]) -> Iterator[Call]:
    """Each part is a sum of one term, which brings it to the result's scale."""
    start = 0
    for source, taken in zip(tensor.sources, channels, strict=True):
        call = _sum(tensor, (source,), (np.ones(1),), _IDENTITY)
        sizes = {"PIXELS": tensor.shape.pixels, "CHANNELS": len(taken)}
        values = {
            "places": [_Place(f"pixel * {source.shape.channels} + {taken.start}")],
            "result_place": _Place(f"pixel * {tensor.shape.channels} + {start}"),
        }
        template = "copy" if source.quantization == tensor.quantization else "sum"
        constants = sizes if template == "copy" else {**call.constants, **sizes}
        yield Call(template, tensor, (source,), constants, values=values)
        start += len(taken)


def _softmax(tensor: QuantizedTensor, sizes: dict[str, int]) -> Call:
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


def _resample(tensor: QuantizedTensor, op: quantized.Resample, instructions: Instructions, like_litert: bool) -> Call:
    (source,), channels = tensor.sources, tensor.shape.channels
    arrays, axes, gain, reach = {}, [], source.quantization.scale, 255.0
    is_copy = source.quantization == tensor.quantization and fixed_point.bounds(tensor, op.affine) == _UNCLIPPED
    is_copy &= not (op.affine.offset.any() or (op.affine.gain != 1).any())
    for name, matrix in zip("zyx"[3 - len(op.matrices) :], op.matrices, strict=True):
        weights, unit = _whole_weights(matrix, 2 ** (_BAND_BITS / len(op.matrices)))
        lengths = np.array([*map(len, matrix.weights)])
        arrays[f"bands_{name}"] = np.column_stack([matrix.starts, lengths]).astype(np.int32)
        if is_weighted := bool((weights != (np.arange(weights.shape[1]) < lengths[:, None])).any()):
            arrays[f"weights_{name}"] = weights
        axis = {"name": name, "size": matrix.size, "results": len(weights), "width": weights.shape[1] * is_weighted}
        axes.append(axis)
        gain, reach = gain * unit, reach * max(np.abs(weights).sum(1).max(), 1)
        is_copy &= all(band in ((), (1.0,)) for band in matrix.weights)
    constants = {"CHANNELS": channels, "SOURCE_ZERO": source.quantization.zero_point}
    if is_copy:
        return Call("select", tensor, (source,), constants, arrays, {"axes": axes})
    constants["BLOCK"] = max(count for count in range(1, 4 * instructions.channel_lanes + 1) if channels % count == 0)
    if like_litert and source.quantization == tensor.quantization and _is_mean(op):
        bands = {name: values for name, values in arrays.items() if name.startswith("bands")}
        constants |= fixed_point.bounds(tensor, op.affine)
        return Call("resample", tensor, (source,), constants, bands, {"axes": [{**a, "width": 0} for a in axes]})
    affine = replace(op.affine, gain=op.affine.gain * gain)
    fixed = fixed_point.requantization(tensor, affine, reach + 0 * (affine.gain + affine.offset), np.zeros(1))
    arrays["scaling"] = fixed.rows
    constants |= {"SCALINGS": len(fixed.bias), **fixed.constants}
    return Call("resample", tensor, (source,), constants, arrays, {"axes": axes})

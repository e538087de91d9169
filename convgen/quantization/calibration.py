"""Chooses an int8 model's scales from the values that the float model computes for some samples."""

from collections.abc import Container, Iterator, Mapping

import numpy as np

from convgen.data.arrays import rows_of
from convgen.errors import Error
from convgen.graph.module import Graph
from convgen.graph.named import Named, by_name, first
from convgen.graph.network import Array
from convgen.graph.primitives import Conv
from convgen.graph.quantized import HIGHEST, LOWEST, Quantization
from convgen.graph.tensor import Tensor, ancestry, consumers
from convgen.language import Definition
from convgen.quantization.features import divided_for_int8
from convgen.quantization.lowering import named_points, rounding_points
from convgen.quantization.rounding import Rounding, weight_scales
from convgen.state.model_state import ModelState
from convgen.state.variables import needs_centring
from convgen.util.progress import bar

MOST_SAMPLES = 1024
_BINS = 2048
_BATCH = 16
_SHRINKAGES = np.geomspace(1, 1 / 8, 25)  # of a range's bounds


def spread_evenly(count: int) -> Array:
    """The numbers of the samples to calibrate on. Data is often sorted by class."""
    return np.linspace(0, count - 1, min(count, MOST_SAMPLES)).astype(np.int64)


def calibrate(state: ModelState, inputs: Named[Array]) -> tuple[dict[str, Array], Rounding]:
    """The model's tensors, which may be rearranged but compute the same, and where and how to round."""
    definition, tensors = state.definition, state.read(state.saved_variables)
    given = {definition.inputs[name].name: (definition.of(name), values) for name, values in by_name(inputs).items()}
    raws = {
        f"{layer}.input": _for_raw(values)
        for layer, (own, values) in given.items()
        if not divided_for_int8(definition) and _suits_one_scale(own, tensors, values)
    }
    rounded_raw = [layer for layer in given if f"{layer}.input" in raws]
    tensors = with_one_deviation(definition, tensors, rounded_raw)
    names = rounding_points(definition, tensors, rounded_raw)
    points = {name: tensor for name, tensor in named_points(definition).items() if name in names and name not in raws}
    observer = Observer(state, points, tensors)
    ranges = dict.fromkeys(points, (0.0, 0.0))
    for values in observer.batches(inputs, "finding ranges"):
        for name, (low, high) in ranges.items():
            if not np.isfinite(bounds := (values[name].min(), values[name].max())).all():
                raise Error(f"cannot quantise {definition.name}: {name} is not finite for some of the samples")
            ranges[name] = min(low, float(bounds[0])), max(high, float(bounds[1]))
    counts = {name: np.zeros(_BINS) for name in points}
    for values in observer.batches(inputs, "calibrating"):
        for name, (low, high) in ranges.items():
            bins = (values[name].ravel() - low) * ((_BINS - 1) / (high - low or 1)) + 0.5
            counts[name] += np.bincount(bins.astype(np.int32).clip(0, _BINS - 1), minlength=_BINS)
    ends = [end for output in definition.outputs.values() for end in (output, output.pre_activation or output)]
    whole = {
        *(f"{layer}.output" for layer in given),
        *(name for name in points if any(points[name] is end.tensor for end in ends)),
    }
    activations = {
        name: Quantization.covering(*ranges[name]) if name in whole else _least_error(counts[name], *ranges[name])
        for name in points
    }
    return tensors, Rounding(activations | raws, weight_scales(definition, tensors))


class Observer:
    """Gives some tensors of a float model, with other weights than its own."""

    def __init__(self, state: ModelState, points: Mapping[str, Tensor], tensors: Mapping[str, Array]) -> None:
        self._names = {f"point{number}": name for number, name in enumerate(points)}
        self._state = ModelState(state.definition, "cpu", state.options.threads)
        self._state.write({variable: tensors[variable.name] for variable in state.saved_variables})
        self._graph = Graph({output: points[name] for output, name in self._names.items()})

    def batches(self, inputs: Named[Array], title: str) -> Iterator[dict[str, Array]]:
        if not self._names:
            return
        engine, variables = self._state.engine_for({"points": self._graph}, _BATCH), self._state.variables
        variables.copy_to(engine)
        with bar(title, count := len(first(inputs))) as progress:
            for start in range(0, count, _BATCH):
                outputs = engine.run(("points",), variables.hold(engine, rows_of(inputs, slice(start, start + _BATCH))))
                yield {name: outputs[output] for output, name in self._names.items()}
                progress.update(min(_BATCH, count - start))


def _least_error(counts: Array, low: float, high: float) -> Quantization:
    """A narrower range rounds more finely, and clips more. This has the least squared error of both together."""
    values = np.linspace(low, high, _BINS)
    counts = np.where(np.abs(values) <= (high - low) / _BINS / 2, 0, counts)  # zero is always exact

    def error(each: Quantization) -> float:
        clipped = values - values.clip(*each.reals([LOWEST, HIGHEST]))
        return float(counts @ np.maximum(clipped**2, each.scale**2 / 12))

    return min((Quantization.covering(low * part, high * part) for part in _SHRINKAGES), key=error)


def _for_raw(inputs: Array) -> Quantization:
    """Pixels and other bytes stay exact."""
    low, high = float(inputs.min()), float(inputs.max())
    if inputs.dtype == np.uint8 or (low >= 0 and 127 < high <= 255 and (inputs % 1 == 0).all()):
        return Quantization(1, LOWEST)
    return Quantization.covering(low, high)


def _suits_one_scale(definition: Definition, tensors: Mapping[str, Array], inputs: Array) -> bool:
    """Whether the inputs lose little more if they are rounded as they are than if they are normalised first."""
    mean, std = (tensors[each.name] for each in (definition.input_mean, definition.input_std))
    if needs_centring(mean, std):
        return False
    by_channel = inputs.reshape(len(inputs), len(mean), -1)
    bounds = (np.stack([by_channel.min((0, 2)), by_channel.max((0, 2))]) - mean) / std
    raw, normalized = _for_raw(inputs), Quantization.covering(bounds.min(), bounds.max())
    low, high = raw.reals([LOWEST - 0.5, HIGHEST + 0.5])
    if not low <= mean.min() <= mean.max() <= high:  # it pads the first convolution
        return False
    return raw == Quantization(1, LOWEST) or bool(raw.scale / np.abs(std).min() <= 1.5 * normalized.scale)


def with_one_deviation(definition: Definition, tensors: dict[str, Array], inputs: Container[str]) -> dict[str, Array]:
    """Moves the differences of the channels' deviations into the first weights, so that `inputs` need no scaling."""
    readers, tensors = consumers(ancestry(definition.output_tensors.values())), dict(tensors)
    for layer in (each for each in definition.inputs.values() if each.name in inputs):
        ops, std = [each.op for each in readers.get(layer.output.tensor, ())], tensors[layer.variables[1].name]
        weights = {op.weights for op in ops if isinstance(op, Conv) and op.groups == 1 and not op.transposed}
        kernels = [each.name for each in definition.variables if each.tensor in weights and each.name in tensors]
        is_output = layer.output.tensor in definition.output_tensors.values()
        if is_output or not ops or len(kernels) < len(ops) or any(len(readers[each]) > 1 for each in weights):
            continue
        tensors[layer.variables[1].name] = common = np.full_like(std, np.abs(std).max())
        for name in kernels:
            tensors[name] = tensors[name] * (common / std).reshape(-1, *[1] * (tensors[name].ndim - 2))
    return tensors

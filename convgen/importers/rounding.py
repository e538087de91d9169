"""Turns the pseudo-layers `round` of a quantised graph into an int8 model's `Rounding`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from convgen.graph.network import Array
from convgen.graph.quantized import HIGHEST, LOWEST, Quantization
from convgen.importers.layer_specs import LayerSpec, make_layer, shortest, topological_order
from convgen.language import Definition
from convgen.quantization.rounding import Rounding, weight_scales

FROM_LITERT = "convgen.tflite"  # the producer of a graph that restates a .tflite file
_MAY_BE_NEGATIVE = ("conv", "depthwise", "deconv", "dense", "add", "batchnorm")


def without_rounds(
    layers: Sequence[LayerSpec], *, as_floats: bool
) -> tuple[list[LayerSpec], dict[LayerSpec, Quantization]]:
    """The layers, and the quantization of those that are rounded.

    Tools drop a ReLU that the range implies, so it is put back. For floats, a `clamp` stands for each range.
    """
    new: dict[LayerSpec, LayerSpec] = {}
    rounded: dict[LayerSpec, Quantization] = {}
    for old in layers:
        layer = replace(old, inputs=tuple(new[source] for source in old.inputs))
        if old.kind == "round":
            (layer,), quantization = layer.inputs, old.arguments["to"]
            if as_floats:
                low, high = (shortest(np.float32(each)) for each in quantization.reals([LOWEST, HIGHEST]))
                layer = make_layer("clamp", layer, low=low, high=high)
            elif quantization.zero_point == LOWEST and layer.kind in _MAY_BE_NEGATIVE:
                layer = make_layer("relu", layer)
            elif rounded.get(layer, quantization) != quantization:
                layer = make_layer("clamp", layer, low=shortest(np.float32(quantization.reals(LOWEST))))
            rounded[layer] = quantization
        new[old] = layer
    if not rounded:
        return list(layers), {}
    return topological_order(new[layers[-1]]), {} if as_floats else rounded


def rounding_of(
    definition: Definition, tensors: Mapping[str, Array], points: Sequence[Quantization | None], like_litert: bool
) -> Rounding:
    """`points` has each layer's quantization, or None if it is not rounded."""
    activations = {f"{definition.layers[at].name}.output": each for at, each in enumerate(points) if each}
    scales = weight_scales(definition, tensors)
    return Rounding(
        activations, {name: _exact_scale(tensors[name], scale) for name, scale in scales.items()}, like_litert
    )


def _exact_scale(weights: Array, scale: Array) -> Array:
    """A scale of which each filter's weights are whole multiples, if there is one, as they were in the file.

    Filters may have shared their scale there, so the largest weight of one need not be 127.
    """
    axis = int(np.argmax(scale.shape))
    rows = np.moveaxis(weights, axis, 0).reshape(scale.size, -1).astype(float)
    found, waiting = scale.ravel().copy(), np.arange(scale.size)
    for largest in (HIGHEST, -LOWEST, *range(HIGHEST - 1, 0, -1)):
        steps = scale.ravel()[waiting].astype(float) * HIGHEST / largest
        multiples = rows[waiting] / steps[:, None]
        fits = ((np.abs(multiples - np.rint(multiples)) < 1e-3) & (multiples < HIGHEST + 0.5)).all(1)
        found[waiting[fits]], waiting = steps[fits], waiting[~fits]
    return found.reshape(scale.shape)

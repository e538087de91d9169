"""Names for an imported model's inputs, outputs and weights."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from convgen.graph.network import Array, Kind
from convgen.importers.layer_specs import OUTPUTS, LayerSpec, topological_order
from convgen.language import Definition, limits
from convgen.language.syntax import RESERVED


def with_outputs(outputs: Sequence[tuple[str, LayerSpec]]) -> LayerSpec:
    """The model's last layer: a sole output itself, or for several a pseudo-layer that reads them all.

    Inputs have their own names in `arguments`. All names become such as the language takes.
    """
    given, ends = zip(*outputs, strict=True)
    root = LayerSpec(OUTPUTS, ends, (1,)) if len(ends) > 1 else ends[0]
    inputs, taken = [layer for layer in topological_order(root) if layer.kind == "input"], set[str]()
    for layer in inputs:
        name = layer.arguments.pop("name", "")
        layer.arguments |= {"name": _free_name(name, "input", taken)} if len(inputs) > 1 else {}
    if len(ends) > 1:
        root.arguments["names"] = tuple(_free_name(name, "output", taken) for name in given)
    return root


def _free_name(text: str, side: str, taken: set[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[-limits.NAME_LENGTH // 2 :]
    if not re.match(r"(?!val(_|$))[a-z_]", stem, re.IGNORECASE):
        stem = f"{side}_{stem}".removesuffix("_")
    name = stem
    while name.lower() in taken or name.lower() in (RESERVED if side == "input" else ("input",)):
        name += "_"
    taken.add(name.lower())
    return name


def named_weights(definition: Definition, layers: Sequence[LayerSpec], precision: DTypeLike) -> dict[str, Array]:
    """The layers' weights, by the names that they have in the `definition` read from their `model_text`."""
    tensors = {}
    for layer, spec in zip(definition.layers, (each for each in layers if each.kind != OUTPUTS), strict=True):
        assert (layer.kind, layer.shape) == (spec.kind, spec.shape)
        for variable in (each for each in layer.variables if each.kind is not Kind.CONSTANT):
            values = spec.weights[variable.name.removeprefix(f"{layer.name}.")]
            tensors[variable.name] = np.ascontiguousarray(values, precision)
    return tensors

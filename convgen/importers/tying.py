"""Finds the layers that have the same weights, so that the model trains them as one."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from convgen.importers.folding import LINEAR
from convgen.importers.layer_specs import LayerSpec, shift, topological_order
from convgen.layers.initializers import frozen_parts

Source = TypeVar("Source")


def with_ties(layers: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Gives an `owner` to layers whose weights have the same `origins` and, after folding, the same values."""
    groups: dict[Hashable, list[list[LayerSpec]]] = defaultdict(list)
    for layer in (each for each in layers if each.origins):
        roles = ["weight"] if layer.kind in LINEAR else list(layer.weights)
        candidates = groups[layer.kind, layer.origins.get("weight"), _flattened_pixels(layer)]
        if group := next((each for each in candidates if _agree(each[0], layer, roles)), None):
            group.append(layer)
        else:
            candidates.append([layer])
    for group in (each for candidates in groups.values() for each in candidates if len(each) > 1):
        has_one_bias = all(_agree(group[0], each, ["bias"]) for each in group)
        uses = group if has_one_bias else list(map(_without_bias, group))
        for use in uses:
            use.owner = uses[0]
    return topological_order(layers[-1])


def untied(layers: Sequence[LayerSpec], sources_of: Callable[[LayerSpec], Iterable[Source]]) -> list[Source]:
    """The tensors that give their values to layers which `with_ties` could not tie, as a `conv` and a `deconv`."""
    owners: dict[Source, set[LayerSpec]] = defaultdict(set)
    for layer in layers:
        for source in sources_of(layer):
            owners[source].add(layer.owner or layer)
    return [source for source, each in owners.items() if len(each) > 1]


def _flattened_pixels(layer: LayerSpec) -> int:
    """A dense layer stores its weights in the order of the map that was flattened for it."""
    source = layer.inputs[0]
    return source.inputs[0].pixels if (layer.kind, source.kind) == ("dense", "flatten") else 1


def _agree(first: LayerSpec, second: LayerSpec, roles: Sequence[str]) -> bool:
    return all(
        first.origins.get(role) == second.origins.get(role)
        and np.array_equal(first.weights.get(role, ()), second.weights.get(role, ()))
        for role in roles
    )


def _without_bias(layer: LayerSpec) -> LayerSpec:
    """Turns `layer` into one that adds its bias, and gives the new layer in front of that, which has the kernel."""
    frozen = frozen_parts(layer.arguments.get("frozen", False))
    layer.arguments = layer.arguments | {"bias": False, "frozen": "weight" in frozen}
    if "bias" not in layer.weights:
        return layer
    kernel = replace(layer, weights={"weight": layer.weights["weight"]}, origins={"weight": layer.origins["weight"]})
    origins = {role: each for role, each in layer.origins.items() if role == "bias"}
    vars(layer).update(vars(shift(kernel, layer.weights["bias"], "bias" in frozen)), origins=origins)
    return kernel

"""Carries over to a model's layers which of a module's parameters train, and which are tied."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from convgen.importers.folding import folded
from convgen.importers.layer_specs import LayerSpec, Unsupported
from convgen.importers.tying import untied, with_ties
from convgen.layers.initializers import part_of


def fixed_statistics(module: torch.nn.Module) -> list[torch.Tensor]:
    """The buffers of submodules that were put in evaluation mode to freeze them. A whole module is put so to run it."""
    fixed: list[torch.Tensor] = []
    for each in (each for each in module.modules() if not each.training):
        trains = [parameter.requires_grad for parameter in each.parameters(recurse=False)]
        if module.training or not any(trains or (parameter.requires_grad for parameter in module.parameters())):
            fixed += each.buffers(recurse=False)
    return fixed


class Parameters:
    """`given` has the value of each placeholder."""

    def __init__(self, given: Mapping[Node, Any], fixed: Sequence[torch.Tensor], names: Mapping[int, str]) -> None:
        self._sources = {node: frozenset([id(value)]) for node, value in given.items()}
        self._trained = {id(value) for value in given.values() if getattr(value, "requires_grad", False)}
        self._fixed, self._names = set(map(id, fixed)), names

    def sources(self, node: Node) -> frozenset[int]:
        """The ids of the module's tensors from which a constant is computed."""
        if node not in self._sources:
            self._sources[node] = frozenset[int]().union(*map(self.sources, node.all_input_nodes))
        return self._sources[node]

    def trains(self, node: Node) -> bool:
        return not self._trained.isdisjoint(self.sources(node))

    def layers(self, output: LayerSpec, bound: Mapping[LayerSpec, Mapping[str, Node]]) -> list[LayerSpec]:
        """In printing order. `bound` has the node of each weight."""
        bound = {layer: nodes for layer, nodes in bound.items() if layer.weights}
        for layer, nodes in bound.items():
            layer.origins = {role: self.sources(node) for role, node in nodes.items()}
            changing = {part_of(role) for role, node in nodes.items() if self._changes(role, node)}
            frozen = tuple(part for part in dict.fromkeys(map(part_of, layer.weights)) if part not in changing)
            layer.arguments = layer.arguments | {"frozen": (frozen or False) if changing else True}
        layers = folded(output, kept=bound)
        for constant in (each for each in layers if each.weights and not each.origins and each.kind != "input"):
            constant.arguments = constant.arguments | {"frozen": True}
        layers = with_ties(layers)
        self._refuse_untied(layers)
        return layers

    def _changes(self, role: str, node: Node) -> bool:
        return self._fixed.isdisjoint(self.sources(node)) if part_of(role) == "statistics" else self.trains(node)

    def _refuse_untied(self, layers: Sequence[LayerSpec]) -> None:
        if sources := untied(layers, lambda layer: self._trained & set().union(*layer.origins.values())):
            name = self._names.get(sources[0], "that it keeps outside")
            raise Unsupported(
                f"layers use the parameter {name} in different ways, and"
                " training would untie them. Freeze it with requires_grad_(False), or give each layer a copy"
            )

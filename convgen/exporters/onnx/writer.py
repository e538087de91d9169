"""Collects the nodes and initializers of an ONNX graph, a layer at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from convgen.graph.network import Array, Kind
from convgen.language import Layer
from convgen.layers.context import Value


@dataclass
class Nodes:
    tensors: Mapping[str, Array]
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    initializers: dict[str, Array] = field(default_factory=dict)
    wide_inputs: set[str] = field(default_factory=set)  # the layers that take float64
    unscaled: dict[str, str] = field(default_factory=dict)  # for the output of an `input` layer, what it reads


@dataclass
class Writer:
    """Adds the nodes of one layer. Generated names contain a `/`, so they cannot clash with a weight's."""

    graph: Nodes
    layer: Layer
    sources: Sequence[Value]  # its inputs
    owner: Layer  # of its variables
    names: int = 0

    def __call__(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An input is a tensor's name or a constant."""
        given = [each if isinstance(each, str) else self._stored(self._fresh("constant"), each) for each in inputs]
        name = self._fresh(operator)
        self.graph.nodes.append(helper.make_node(operator, given, [name], name, **attributes))
        return name

    def _fresh(self, role: str) -> str:
        self.names += 1
        return f"{self.layer.name}/{role}_{self.names}"

    def _stored(self, name: str, numbers: ArrayLike, floats: DTypeLike = np.float32) -> str:
        values = np.asarray(numbers)
        self.graph.initializers[name] = values.astype(floats if values.dtype.kind == "f" else np.int64, copy=False)
        return name

    def values(self, role: str) -> Array:
        variable = next(each for each in self.owner.variables if each.name == f"{self.owner.name}.{role}")
        if variable.kind is Kind.CONSTANT:
            return variable.initial(np.random.default_rng(0))
        return self.graph.tensors[variable.name]

    def weights(self, *roles: str) -> list[str]:
        """Stores those of `roles` that the layer has as initializers, and returns their names."""
        own = {variable.name for variable in self.owner.variables}
        return [self._stored(name, self.values(role)) for role in roles if (name := f"{self.owner.name}.{role}") in own]

    def per_channel(self, role: str, floats: DTypeLike = np.float32) -> str:
        return self._stored(f"{self.owner.name}.{role}", self.values(role).reshape(-1, *[1] * self.rank), floats)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [each.shape for each in self.sources]

    @property
    def rank(self) -> int:
        return len(self.layer.shape) - 1

    def each_axis(self, size: Any) -> list[Any]:
        return list(size) if isinstance(size, tuple | list) else [size] * self.rank

    def window(self, **sizes: Any) -> dict[str, Any]:
        return {name: self.each_axis(size) for name, size in sizes.items()}

    @property
    def padding(self) -> list[tuple[int, int]]:
        return [each.padding or (0, 0) for each in self.layer.geometry]

    def reshaped(self, x: str, shape: Sequence[int]) -> str:
        return self("Reshape", x, [0, *shape])  # 0 keeps the batch

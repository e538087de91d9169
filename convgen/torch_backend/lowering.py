"""Expands a segment's layers into a module with the graphs `forward` and, if gradients are wanted, `backward`."""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

import numpy as np
import torch
from torch.fx import Node

from convgen.graph.builder import Builder
from convgen.graph.module import Graph, Module
from convgen.graph.network import Array, Variable
from convgen.graph.primitives import Input, Stored
from convgen.graph.tensor import Origin, Shape, Tensor, ancestry
from convgen.importers.layer_specs import LayerSpec, expand_layer, topological_order
from convgen.importers.layout_ops import LayoutOp, gather_ops
from convgen.importers.torch.specialization import TensorInfo
from convgen.layers.context import LayerContext, Value, graph_shape
from convgen.torch_backend import saving
from convgen.torch_backend.partition import Segment, is_layout


@dataclass(frozen=True)
class Layout:
    """How generated code expects a PyTorch tensor to lie in memory: densely, with its channels first or last."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_channels_last: bool
    repeats: bool = False  # a single number, for each channel. Autograd adds up the gradients

    @staticmethod
    def nearest(info: TensorInfo, channel_axis: int) -> "Layout":
        """The tensor's own, if that will do."""
        axes = [*range(len(info.shape))]
        channels = [axes.pop(channel_axis)] if len(axes) > 1 else []
        first, last = (_dense_strides(info.shape, order) for order in (axes[:1] + channels + axes[1:], axes + channels))
        for strides in (first, last):
            if all(size == 1 or a == b for size, a, b in zip(info.shape, strides, info.strides, strict=True)):
                return Layout(info.shape, info.strides, strides is not first)
        return Layout(info.shape, first, False)

    def empty(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device="cpu")

    def conformed(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        fits = tensor.stride() == self.strides and tensor.dtype is dtype and not self.repeats
        return tensor if fits else self.empty(dtype).copy_(tensor)


def _dense_strides(shape: tuple[int, ...], order: list[int]) -> tuple[int, ...]:
    return tuple(int(np.prod([shape[inner] for inner in order[order.index(axis) + 1 :]])) for axis in range(len(shape)))


@dataclass(eq=False)
class Port:
    """A PyTorch tensor, and what stands for it in the module."""

    node: Node
    layout: Layout
    tensor: Tensor
    name: str = ""  # of an input or an output. Its gradient's has a `d` in front
    variable: Variable | None = None  # of a weight
    gradient: Tensor | None = None  # of an operand. A weight's is in the state
    outputs: set[int] = field(default_factory=set)  # those that depend on this operand


class Lowering:
    def __init__(self, segment: Segment) -> None:
        self._segment, self._counts = segment, Counter[str]()
        self._values: dict[LayerSpec, Value] = {}
        self.inputs: list[Port] = []
        self.weights: list[Port] = []
        self.constants: dict[Tensor, Array] = {}  # in their stored layout
        self.outputs = [
            self._output(node, f"y{at}") for at, node in enumerate(n for n in segment.leaving() if not is_layout(n))
        ]
        for layer, _ in segment.layers.values():  # a batch norm whose result nothing uses still keeps statistics
            if layer.kind == "batchnorm":
                self._value(layer)
        updates = {port: new for port in self.weights if port.variable and (new := port.variable.next_value)}
        results = saving.settled([*(port.tensor for port in self.outputs), *updates.values()])
        for port, result in zip(self.outputs, results, strict=False):
            port.tensor = result
        self.statistics = {port: _stored_like(port.tensor, "next_statistic") for port in updates}
        writes = dict(zip(self.statistics.values(), results[len(self.outputs) :], strict=True))
        graphs, saved = self._backward()
        outputs = {port.name: port.tensor for port in self.outputs}
        state = {port.tensor: () for port in self.weights}
        self.module = Module("segment", {"forward": Graph(outputs, writes | saved, training=True), **graphs}, state)

    @property
    def operands(self) -> list[Port]:
        return [*self.inputs, *self.weights]

    @property
    def factors(self) -> list[Port]:
        """The weights that eager mode's backward pass would read."""
        named = (port for port in self.weights if port.variable and port.variable.name.endswith(".weight"))
        return [*named] if "backward" in self.module.graphs else []

    def _backward(self) -> tuple[dict[str, Graph], dict[Tensor, Tensor]]:
        """The graph, if one is needed, and the writes that it needs of the forward one."""
        graph = self._segment.graph
        outputs = {at: port for at, port in enumerate(self.outputs) if graph.tensor(port.node).requires_grad}
        leaves = [port for port in self.operands if graph.tensor(port.node).requires_grad]
        if not outputs or not graph.info[next(iter(self._segment.nodes))].records_gradients:
            return {}, {}
        build = Builder(Origin("outputs", backward=True))
        seeds = [(p.tensor, build.tensor(p.tensor.shape, Input(f"d{p.name}"), f"d{p.name}")) for p in outputs.values()]
        backward = saving.backward(seeds, [port.tensor for port in leaves])
        for at, output in outputs.items():
            sources = set(ancestry([output.tensor]))
            for port in (each for each in leaves if each.tensor in sources):
                port.outputs.add(at)
        results, writes = {}, {}
        for port in (each for each in leaves if each.tensor in backward.gradients):
            gradient = backward.gradients[port.tensor]
            if port.variable:
                port.gradient = _stored_like(port.tensor, gradient.role)
                writes[port.gradient] = gradient
            else:
                port.gradient = results[f"d{port.name}"] = gradient
        return {"backward": Graph(results, writes, training=True)}, backward.saved

    def _output(self, node: Node, name: str) -> Port:
        layer, axis = self._segment.layers[node]
        layout, tensor = Layout.nearest(self._segment.graph.tensor(node), axis), self._value(layer).tensor
        return Port(node, layout, Builder(tensor.origin).reshape(tensor, _as_passed(tensor.shape, layout)), name)

    def _value(self, output: LayerSpec) -> Value:
        if output not in self._values:
            for layer in (each for each in topological_order(output) if each not in self._values):
                self._values[layer] = self._input(layer) if layer.kind == "input" else self._expanded(layer)
        return self._values[output]

    def _input(self, layer: LayerSpec) -> Value:
        segment, name = self._segment, f"x{len(self.inputs)}"
        node = next(node for node, view in segment.translator.inputs.items() if view.layer is layer)
        layout = Layout.nearest(segment.graph.tensor(node), segment.translator.input_axes[node])
        build, shape = Builder(Origin(name)), graph_shape(layer.shape)
        self.inputs.append(Port(node, layout, build.tensor(_as_passed(shape, layout), Input(name), "raw"), name))
        return Value(build.reshape(self.inputs[-1].tensor, shape), layer.shape)

    def _expanded(self, layer: LayerSpec) -> Value:
        values, ops = [self._values[source] for source in layer.inputs], [LayoutOp(layer.kind, layer.arguments)]
        if layer.kind == "gather":
            ops = gather_ops(layer.inputs[0].channels, layer.weights["channels"]) or []
        for kind, arguments in ops:
            self._counts[kind] += 1  # names owe nothing to the nodes, so equal segments share a build
            ctx = LayerContext(Origin(f"{kind}{self._counts[kind]}", kind, kind=kind))
            values = [expand_layer(ctx, kind, values, arguments)]
            for variable in ctx.variables:
                self._bind(layer, variable)
        return values[0]

    def _bind(self, layer: LayerSpec, variable: Variable) -> None:
        role = variable.name.partition(".")[2]
        if node := self._segment.translator.weights.get(layer, {}).get(role):
            layout = Layout.nearest(self._segment.graph.tensor(node), 1)
            if prod(layout.shape) < variable.size:
                shape = (*layout.shape[1:], variable.size)
                layout = Layout(shape, (1,) * len(shape), False, repeats=True)
            self.weights.append(Port(node, layout, variable.tensor, variable=variable))
        else:
            values = layer.weights[role] if role in layer.weights else variable.initial(np.random.default_rng(0))
            self.constants[variable.tensor] = variable.to_stored(values)


def _as_passed(shape: Shape, layout: Layout) -> Shape:
    """Programs transpose what they read and write. A flat shape spares that, where the channels are already last."""
    return Shape((), shape.size) if layout.is_channels_last else shape


def _stored_like(tensor: Tensor, role: str) -> Tensor:
    return Builder(tensor.origin).tensor(tensor.shape, Stored(), role)

"""Translates nodes one at a time. A tensor that no translated node gives becomes an input or a weight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.fx import Node

from convgen.graph.network import Array
from convgen.importers.layer_specs import LayerSpec, Shape, Unsupported, check_spatial_axes, make_layer, unscaled_input
from convgen.importers.torch.specialization import Specialization, TensorInfo
from convgen.importers.views import CHANNELS_FIRST, CHANNELS_LAST, View
from convgen.layers.signature import Function


@dataclass(frozen=True)
class Rule:
    """`function` takes the translator and the operator's own arguments."""

    function: Callable[..., View | tuple[View, ...]]
    is_layout: bool = False  # it computes nothing, and its result may share its operand's memory
    omits_indices: bool = False  # a second result, which no rule for its readers takes


RULES: dict[object, Rule] = {}  # by a node's target: a function, or the name of a method


def rule(*targets: object, is_layout: bool = False, omits_indices: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(targets, Rule(function, is_layout, omits_indices)))
        return function

    return register


def spellings(*names: str) -> list[object]:
    """The method and the functions of each name, in place or not."""
    names = (*names, *(f"{name}_" for name in names))
    return [*names, *(getattr(space, name) for name in names for space in (torch, F) if hasattr(space, name))]


class Translator:
    """Views hold one sample, so each rule must refuse to mix the samples of a batch."""

    def __init__(
        self,
        graph: Specialization,
        constants: Mapping[Node, Array] | None = None,
        trains: Callable[[Node], bool] = lambda _: False,
    ) -> None:
        """With the values of `constants`, the layers are for a model: they hold their weights, and serve both modes."""
        self.graph, self.is_for_model, self.trains = graph, constants is not None, trains
        self.constants = {} if constants is None else constants
        self.views: dict[Node, Any] = {}  # a view, or a tuple of them
        self.inputs: dict[Node, View] = {}
        self.input_axes: dict[Node, int] = {}  # where each input has its channels
        self.weights: dict[LayerSpec, dict[str, Node]] = {}  # by role
        self.batch, self.precision = 0, torch.float32
        self._new_inputs: dict[Node, View] = {}
        self._node: Node

    @property
    def results(self) -> tuple[TensorInfo, ...]:
        """Those of the node being translated."""
        return self.graph.info[self._node].results

    @property
    def shape(self) -> Shape:
        """That of the result, for one sample."""
        return (1, *self.results[0].shape[1:])

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    def axes(self, operand: object, dim: Any) -> Shape:
        """The axes that a `dim` argument names, counted from the start."""
        rank, given = len(self.info(operand).shape), dim if isinstance(dim, list | tuple) else [dim]
        if not given or not all(isinstance(axis, int) and rank and axis % rank for axis in given):
            raise Unsupported("it works across the batch")
        return tuple(sorted(axis % rank for axis in given))

    def translated(self, node: Node) -> Any:
        """The node's value, for `accept`. It raises `Unsupported`."""
        rule, results = RULES.get(node.target) if node.op.startswith("call") else None, self.graph.info[node].results
        if not rule or not results or not results[0].shape:
            raise Unsupported("convgen has no layer for it")
        try:
            signature(rule.function).bind(self, *node.args, **node.kwargs)
        except TypeError:
            raise Unsupported("convgen has no layer for it with these arguments") from None
        if not self.views:
            self.batch = results[0].shape[0]
            self.precision = torch.float64 if results[0].dtype == torch.float64 else torch.float32
        self._node, self._new_inputs = node, {}
        results = results[:1] if rule.omits_indices else results
        for result in results:
            self._check_batched(result)
        value = rule.function(self, *node.args, **node.kwargs)
        views = value if isinstance(value, tuple) else (value,)
        if [view.shape for view in views] != [(1, *result.shape[1:]) for result in results]:
            raise Unsupported("its layer gives another shape")
        return value

    def accept(self, node: Node, value: Any) -> None:
        self.inputs |= self._new_inputs
        self.views[node] = value

    def view(self, operand: object, channel_axis: int = CHANNELS_FIRST) -> View:
        """A tensor with a batch axis. If it is a new input, its channels are taken to lie along `channel_axis`."""
        info = self.info(operand)
        assert isinstance(operand, Node)
        for known in (self.views, self.inputs, self._new_inputs):
            if isinstance(view := known.get(operand), View):
                return view
        if operand in self.constants:
            raise Unsupported("no layer takes a constant in that place")
        self._check_batched(info)
        check_spatial_axes(len(info.shape) - 2)
        channel_axis = CHANNELS_FIRST if self.is_for_model else channel_axis  # a model takes what the module takes
        shape = np.moveaxis(np.broadcast_to(0, info.shape), channel_axis, 1).shape[1:]
        view = View.of(unscaled_input(shape), 1).with_axis(1, channel_axis)
        self._new_inputs[operand], self.input_axes[operand] = view, channel_axis
        return view

    def info(self, operand: object) -> TensorInfo:
        if not isinstance(operand, Node) or len(self.graph.info[operand].results) != 1:
            raise Unsupported("an operand is no tensor")
        return self.graph.tensor(operand)

    def is_computed(self, operand: object) -> bool:
        return isinstance(operand, Node) and (operand in self.views or operand in self.inputs)

    def weight(self, operand: Any) -> Array:
        """Values that may change between calls are NaN here, so that no choice of a layer can rest on them."""
        info = self.info(operand)
        if operand in self.constants:
            return self.constants[operand]
        self._check_type(info)
        if self.is_for_model or self.is_computed(operand):
            raise Unsupported("its weights depend on the samples")
        return np.broadcast_to(np.nan, info.shape)

    def bind(self, layer: LayerSpec, **weights: Node | None) -> None:
        self.weights[layer] = {role: node for role, node in weights.items() if node is not None}

    def weighted(self, kind: str, source: LayerSpec, weights: dict[str, Any], **arguments: Any) -> LayerSpec:
        """A layer with flat weights. Those that are None change nothing."""
        arrays = {role: np.full(source.channels, float(role in ("weight", "running_var"))) for role in weights}
        arrays |= {role: self.weight(node).reshape(-1) for role, node in weights.items() if node is not None}
        layer = make_layer(kind, source, weights=arrays, **arguments)
        self.bind(layer, **weights)
        return layer

    def _check_batched(self, info: TensorInfo) -> None:
        self._check_type(info)
        if info.shape[:1] != (self.batch,):
            raise Unsupported("it does not keep the batch as the first axis")

    def _check_type(self, info: TensorInfo) -> None:
        """What autocast would round is passed as float32."""
        is_autocast = self.graph.info[self._node].autocasts and info.dtype in (torch.bfloat16, torch.float16)
        if info.dtype != self.precision and not (is_autocast and self.precision == torch.float32):
            raise Unsupported(f"it works on {info.dtype}")
        if not info.is_on_cpu or 0 in info.shape:
            raise Unsupported("its tensor is empty" if info.is_on_cpu else "its tensor is not on the CPU")


def channel_axis_of(view: View) -> int:
    """`View.channel_axis`, with a shortcut for views that need no layer."""
    for axis in (CHANNELS_FIRST, CHANNELS_LAST):
        if (moved := view.with_axis(axis, 1)).is_contiguous and moved.shape[1:2] == (view.layer.channels,):
            return axis
    return view.channel_axis()

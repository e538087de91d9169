"""Quantisation-aware training: the float graph rounds as the int8 model will, and gradients pass straight through."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from convgen.graph.builder import Builder
from convgen.graph.expr import Operand, clamp_max, clamp_min, floor
from convgen.graph.network import Kind, Network, Objective, Variable
from convgen.graph.primitives import ByMode, Stored
from convgen.graph.quantized import HIGHEST, LOWEST
from convgen.graph.tensor import Tensor, rewrite
from convgen.language import Definition, Layer, Loss
from convgen.layers.schedules import Schedule
from convgen.quantization.lowering import named_points
from convgen.quantization.rounding import Rounding

_RATE_SHARE = 0.02  # of the model's own learning rate, as its weights have only to settle


@dataclass(frozen=True, eq=False)
class _Simulated(Definition):
    steps: dict[Tensor, tuple[Operand, int, int]] = field(default_factory=dict)  # the scale, and the bounds in steps
    scales: tuple[Variable, ...] = ()

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (*super().variables, *self.scales)

    def network(self, loss: Loss) -> Network:
        network = super().network(loss)
        objectives = {name: each for name, each in vars(network).items() if isinstance(each, Objective)}
        metrics = [tensor for objective in objectives.values() for tensor in objective.metrics.values()]
        new = rewrite([*network.outputs.values(), *metrics], self._rounded)
        changed: dict[str, Any] = {name: objective.rewritten(new) for name, objective in objectives.items()}
        changed["outputs"] = {name: new[tensor] for name, tensor in network.outputs.items()}
        return replace(network, **changed)

    def _rounded(self, old: Tensor, tensor: Tensor) -> Tensor:
        if isinstance(old.op, ByMode) and isinstance(old.op.evaluation.op, Stored):  # a running statistic
            return old.op.evaluation
        if old not in self.steps:
            return tensor
        (scale, low, high), build = self.steps[old], Builder(old.origin)
        clipped = build.map(clamp_max(clamp_min(tensor, scale * low), scale * high), "clipped")
        error = build.map(floor(clipped / scale + 0.5) * scale - clipped, "rounding_error")
        return build.map(clipped + build.detach(error), "rounded")


def simulated(definition: Definition, rounding: Rounding, schedule: Schedule) -> Definition:
    """The model to fine-tune, with a low rate. Batch norm scales whole channels, so it need not be folded yet.

    It keeps its statistics, for which the activations' ranges were calibrated.
    """
    points, scales = named_points(definition), []
    steps: dict[Tensor, tuple[Operand, int, int]] = {
        points[name]: (each.scale, LOWEST - each.zero_point, HIGHEST - each.zero_point)
        for name, each in rounding.activations.items()
        if not any(points[name] is output.tensor and output.activation for output in definition.outputs.values())
    }
    for kernel in (each for each in definition.variables if each.name in rounding.weights):
        values = np.broadcast_to(rounding.weights[kernel.name], kernel.shape)
        tensor = replace(kernel.tensor, role="weight_scale")
        constant = {"name": f"{kernel.name}_scale", "kind": Kind.CONSTANT, "initial": lambda _, v=values: v}
        scales.append(replace(kernel, tensor=tensor, **constant))  # type: ignore[arg-type]
        steps[kernel.tensor] = tensor, -HIGHEST, HIGHEST
    optimizer = definition.settings.optimizer
    optimizer = replace(optimizer, arguments={**optimizer.arguments, "lr": optimizer.rate * _RATE_SHARE})
    settings = replace(definition.settings, optimizer=optimizer, schedule=schedule, patience=None)
    own: dict[str, Any] = {each.name: getattr(definition, each.name) for each in fields(Definition)}
    own |= {"settings": settings, "layers": tuple(map(_with_fixed_statistics, definition.layers))}
    return _Simulated(**own, steps=steps, scales=tuple(scales))


def _with_fixed_statistics(layer: Layer) -> Layer:
    fixed = (replace(each, kind=Kind.FIXED, next_value=None) if each.next_value else each for each in layer.variables)
    return replace(layer, variables=tuple(fixed)) if layer.kind == "batchnorm" else layer

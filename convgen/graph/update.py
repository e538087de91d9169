"""The graph of an update: accumulation, clipping, the optimiser's rule and weight averaging."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from convgen.graph.alignment import ALIGNMENT, aligned
from convgen.graph.builder import Builder
from convgen.graph.expr import Expr, as_expr, clamp_max, select, sqrt
from convgen.graph.flat_buffer import FlatBuffer
from convgen.graph.network import LEAD, RATE, SUM, Kind, Network, Variable, step_input
from convgen.graph.primitives import Stored
from convgen.graph.tensor import Origin, Shape, Tensor

_BUILD = Builder(Origin("optimizer"))


@dataclass
class _Group:
    """Variables that are updated as one tensor. It is what an optimiser's rule gets: see `WeightGroup`."""

    build: Builder
    variables: tuple[Variable, ...]
    weights: Tensor
    gradient: Expr
    slots: Mapping[str, Tensor]
    step_inputs: Mapping[str, Tensor]
    period: int
    writes: dict[Tensor, Tensor] = field(default_factory=dict)
    constants: list[Variable] = field(default_factory=list)

    @property
    def rate(self) -> Expr:
        return RATE * self._by_row("rate_scale", lambda variable: variable.rate_scale)

    @property
    def is_kernel(self) -> Expr:
        return self._by_row("is_kernel", lambda variable: variable.is_kernel)

    def set_slot(self, name: str, value: Expr) -> Tensor:
        return self._write(self.slots[name], value)

    def accumulate(self) -> None:
        total = select(self.step_inputs["phase"] > 0, self.slots[SUM], 0) + self.gradient * (1 / self.period)
        self.gradient = self.writes[self.slots[SUM]] = self.build.map(total, f"new_{SUM}")

    def apply(self, rule: Callable[["_Group"], Expr]) -> None:
        if LEAD not in self.slots:
            self._write(self.weights, rule(self))
            return
        average, current = self.weights, self.build.map(self.weights + self.slots[LEAD], "current")
        stepped = self.build.map(rule(replace(self, weights=current)), "stepped")
        new_average = self._write(average, average + (stepped - average) * (1 - self.step_inputs["decay"]))
        self.set_slot(LEAD, stepped - new_average)

    def _write(self, stored: Tensor, value: Expr) -> Tensor:
        if self.period > 1:
            value = select(self.step_inputs["phase"] < self.period - 1, stored, value)
        self.writes[stored] = self.build.map(value, f"new_{stored.role}")
        return self.writes[stored]

    def _by_row(self, role: str, value_of: Callable[[Variable], float]) -> Expr:
        """A number for each variable, as an operand beside the flat buffers."""
        values = np.array([value_of(variable) for variable in self.variables], float)
        if (values == values[0]).all():
            return as_expr(values[0])
        if not any(constant.name == role for constant in self.constants):
            rows = values.repeat([aligned(variable.size) // ALIGNMENT for variable in self.variables])
            tensor = self.build.tensor(Shape(rows.shape, 1, batched=False), Stored(), role)
            self.constants.append(Variable(role, tensor, Kind.CONSTANT, rows.shape, rows.shape, (0,), lambda _: rows))
        return next(constant.tensor for constant in self.constants if constant.name == role)


def update(
    network: Network, weights: FlatBuffer, gradients: FlatBuffer, slots: Mapping[str, FlatBuffer]
) -> tuple[dict[Tensor, Tensor], list[Variable]]:
    """The new weights and slots, and the constants that they need."""
    optimizer, groups = network.optimizer, _groups(network, weights, gradients, slots)
    for group in groups if SUM in slots else ():
        group.accumulate()
    if network.clip is not None and groups:
        squares = (group.build.total(group.gradient * group.gradient, "squares") for group in groups)
        norm = sqrt(reduce(lambda total, each: _BUILD.map(total + each, "squares"), squares))
        clipping = _BUILD.map(clamp_max(network.clip / (norm + 1e-6), 1), "clipping")
        for group in groups:
            group.gradient *= clipping
    for group in groups:
        group.apply((group.variables[0].is_kernel and optimizer.kernel_rule) or optimizer.rule)
    writes = {stored: new for group in groups for stored, new in group.writes.items()}
    return writes, [constant for group in groups for constant in group.constants]


def _groups(
    network: Network, weights: FlatBuffer, gradients: FlatBuffer, slots: Mapping[str, FlatBuffer]
) -> list[_Group]:
    """An elementwise rule takes all weights as one tensor, so it is one kernel. Otherwise each variable is a group."""
    optimizer = network.optimizer
    shared = {name: step_input(name) for name in optimizer.step_inputs}, optimizer.period
    if weights.parts and not optimizer.kernel_rule:
        whole = {name: slot.tensor for name, slot in slots.items()}
        return [_Group(_BUILD, tuple(weights.parts), weights.tensor, gradients.tensor, whole, *shared)]
    groups = []
    for variable, gradient in gradients.parts.items():
        own = {name: slot.parts[variable] for name, slot in slots.items() if variable in slot.parts}
        build = Builder(Origin(f"{variable.name}_update", kind="update"))
        groups.append(_Group(build, (variable,), variable.tensor, gradient, own, *shared))
    return groups

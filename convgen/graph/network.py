"""What the front end hands to the compiler: a forward graph, its variables, a loss and an optimiser."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from math import prod
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convgen.graph.builder import Builder
from convgen.graph.expr import SAMPLES, Expr, as_expr, uniform
from convgen.graph.named import SOLE, with_metric_names
from convgen.graph.primitives import Position, StepInput
from convgen.graph.tensor import SCALAR, Origin, Shape, Tensor

Array: TypeAlias = NDArray[Any]


def step_input(name: str) -> Tensor:
    """A number that the trainer sets for each step."""
    return Tensor(SCALAR, StepInput(name), Origin("step"), name)


RATE = step_input("rate")
NOISE_KEY = step_input("noise_key")  # a whole number below 2**24
AUGMENTING = step_input("augmenting")  # 1 or 0
EPOCH = step_input("epoch")  # counted from 0
FIRST_POSITION = step_input("first_position")  # where a rank's samples start in the whole batch
POSITION = Tensor(Shape((), 1), Position(), Origin("input"), "position")
SUM, LEAD = "accumulated", "lead"  # slots; see `Optimizer`
PARTNER = "partner_"  # in front of an array's name, it names that of the samples that are mixed in
METRICS = ("loss", "weight", "correct", "judged")  # the fields of `Objective`, and their keys in checkpoints
EXTRA_METRICS = ("mean_iou", "mae", "map50", "map")  # which validation adds where they suit the targets


def noise(stream: int) -> Expr:
    """For each element of each sample, a draw from [0, 1) that is new at each step."""
    return uniform(NOISE_KEY, POSITION + FIRST_POSITION, stream)


class Kind(Enum):
    TRAINABLE = "trainable"
    STATISTIC = "statistic"  # saved; each update moves it to `Variable.next_value`
    FIXED = "fixed"  # saved; no step changes it
    CONSTANT = "constant"  # not saved: the model file or the data set determines it


@dataclass(frozen=True, eq=False)
class Variable:
    """A stored tensor as users see it: named, and in PyTorch's layout.

    Reshaping that to `axes` and transposing it to `order` gives the layout of `tensor`.
    """

    name: str
    tensor: Tensor
    kind: Kind
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    order: tuple[int, ...]
    initial: Callable[[np.random.Generator], Array]  # in the user's layout
    next_value: Tensor | None = None
    rate_scale: float = 1  # multiplies the learning rate

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_kernel(self) -> bool:
        """Of a convolution or a dense layer."""
        return len(self.shape) > 1

    def to_stored(self, values: Array) -> Array:
        return values.reshape(self.axes).transpose(self.order).ravel()

    def from_stored(self, values: Array) -> Array:
        stored = values.reshape([self.axes[axis] for axis in self.order])
        return np.array(stored.transpose(np.argsort(self.order)), order="C").reshape(self.shape)


@dataclass(frozen=True)
class Objective:
    """A loss applied to a network's output. Each tensor is a scalar for the batch."""

    loss: Tensor  # the mean that training lowers
    weight: Tensor  # what that mean divides by
    correct: Tensor  # how many predictions were right...
    judged: Tensor  # ...out of how many; 0 where there is no accuracy
    variables: tuple[Variable, ...] = ()
    parts: Mapping[str, Objective] = field(default_factory=dict)  # those of several outputs, by their names

    @staticmethod
    def sum_of(parts: Mapping[str, Objective]) -> Objective:
        """For all outputs. Only each of several has an accuracy."""
        if SOLE in parts:
            return parts[SOLE]
        build, (total, *others) = Builder(Origin("loss")), (part.loss for part in parts.values())
        loss, weight = build.map(sum(others, as_expr(total)), "sum"), build.map(SAMPLES, "weight")
        variables = tuple(each for part in parts.values() for each in part.variables)
        return Objective(loss, weight, build.map(0, "correct"), build.map(0, "judged"), variables, parts)

    @property
    def metrics(self) -> dict[str, Tensor]:
        metrics = {name: getattr(self, name) for name in METRICS}
        for name, part in self.parts.items():
            metrics |= with_metric_names(name, part.metrics)
        return metrics

    def rewritten(self, new: Mapping[Tensor, Tensor]) -> Objective:
        """After a pass has copied the graph of its metrics."""
        own: dict[str, Any] = {name: new[getattr(self, name)] for name in METRICS}
        return replace(self, **own, parts={name: part.rewritten(new) for name, part in self.parts.items()})


class WeightGroup(Protocol):
    """Weights that an optimiser's rule takes as one tensor."""

    build: Builder
    weights: Tensor
    gradient: Expr
    slots: Mapping[str, Tensor]
    step_inputs: Mapping[str, Tensor]

    @property
    def rate(self) -> Expr:
        """The learning rate, with each layer's scale."""

    @property
    def is_kernel(self) -> Expr:
        """1, or 0 for biases and norms."""

    def set_slot(self, name: str, value: Expr) -> Tensor:
        """Gives the new value, for later use: only `value` may read the old one."""


Rule: TypeAlias = Callable[[WeightGroup], Expr]  # gives the new weights


@dataclass(frozen=True)
class Optimizer:
    """`rule` is elementwise. A `kernel_rule` takes its place for kernels: one at a time, with the `kernel_slots`.

    Slots start at zero. `step_inputs` computes each from step numbers, which count from 1.

    With the slot `SUM`, updates wait for the mean gradient of `period` steps, which the step input `phase` counts.
    With the slot `LEAD`, the variables hold a moving average by the step input `decay`, and training works on their sum
    with that slot. So whatever reads or saves the variables gets the average.
    """

    rule: Rule
    slots: tuple[str, ...] = ()
    step_inputs: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    period: int = 1
    kernel_rule: Rule | None = None
    kernel_slots: tuple[str, ...] = ()  # of the `slots`

    def has_slot(self, name: str, variable: Variable) -> bool:
        return not self.kernel_rule or name in (SUM, LEAD) or variable.is_kernel == (name in self.kernel_slots)


@dataclass(frozen=True)
class Network:
    """Everything that decides the generated code, apart from the machine."""

    name: str
    outputs: Mapping[str, Tensor]  # by their arrays' names
    variables: tuple[Variable, ...]  # in source order; without the objective's
    objective: Objective
    optimizer: Optimizer
    clip: float | None = None  # the bound on the gradient's norm
    augmented: Mapping[Tensor, Tensor] = field(default_factory=dict)  # what training reads in place of each input
    mixed: Objective | None = None  # what training lowers in place of `objective`, if it mixes samples

"""Optimisers, with PyTorch's update rules. The learning rate is a run-time input, so changing it needs no build."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeAlias

import numpy as np

from convgen.graph.expr import Expr, sqrt
from convgen.graph.network import LEAD, SUM, Array, Optimizer, WeightGroup
from convgen.layers.arguments import ArgType, NotNegative, Positive, StatementError, integer, list_of, number
from convgen.layers.newton_schulz import inverse_norm, orthogonalized
from convgen.layers.signature import Call, Registry

OPTIMIZERS = Registry()

_decay = number(lambda value: 0 <= value < 1)
Decay: TypeAlias = Annotated[float, ArgType("a number from 0 to below 1", _decay)]
Betas: TypeAlias = Annotated[tuple[float, float], ArgType("two numbers from 0 to below 1", list_of(_decay, length=2))]
Iterations: TypeAlias = Annotated[int, ArgType("a whole number from 1 to 20", integer(1, 20))]
Decayed: TypeAlias = Literal["all", "kernels"]


class OptimizerChoice(Call):
    @property
    def rate(self) -> float:
        return float(self.arguments["lr"])


def _decay_of(group: WeightGroup, amount: float, decayed: Decayed) -> Expr | float:
    return amount if decayed == "all" else group.is_kernel * amount


@OPTIMIZERS
def sgd(
    lr: NotNegative = 0.001,
    *,
    momentum: Decay = 0,
    nesterov: bool = False,
    weight_decay: NotNegative = 0,
    decay: Decayed = "all",
) -> Optimizer:
    """Stochastic gradient descent."""
    if nesterov and not momentum:
        raise StatementError("`nesterov` needs momentum", "add `momentum=0.9`", "nesterov")

    def rule(group: WeightGroup) -> Expr:
        weights, gradient = group.weights, group.gradient
        if weight_decay:
            gradient += weights * _decay_of(group, weight_decay, decay)
        if momentum:
            velocity = group.set_slot("velocity", group.slots["velocity"] * momentum + gradient)
            gradient = gradient + velocity * momentum if nesterov else velocity
        return weights - group.rate * gradient

    return Optimizer(rule, ("velocity",) if momentum else ())


def _adam(
    betas: tuple[float, float], eps: float, l2: float, decoupled_decay: float, decay: Decayed, rate_scale: float = 1
) -> Optimizer:
    beta1, beta2 = betas

    def rule(group: WeightGroup) -> Expr:
        weights: Expr = group.weights
        gradient, rate, inputs = group.gradient, group.rate * rate_scale, group.step_inputs
        if l2:
            gradient += weights * _decay_of(group, l2, decay)
        if decoupled_decay:
            weights *= 1 - rate * _decay_of(group, decoupled_decay, decay)
        mean = group.set_slot("mean", group.slots["mean"] * beta1 + gradient * (1 - beta1))
        square = group.set_slot("square", group.slots["square"] * beta2 + gradient * gradient * (1 - beta2))
        return weights - rate * inputs["mean_correction"] * mean / (sqrt(square) * inputs["root_correction"] + eps)

    step_inputs = {
        "mean_correction": lambda steps: 1 / (1 - np.float_power(beta1, steps)),
        "root_correction": lambda steps: 1 / np.sqrt(1 - np.float_power(beta2, steps)),
    }
    return Optimizer(rule, ("mean", "square"), step_inputs)


@OPTIMIZERS
def adam(
    lr: NotNegative = 0.001,
    *,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NotNegative = 0,
    decay: Decayed = "all",
) -> Optimizer:
    """Adam. Weight decay is added to the gradient, as an L2 penalty."""
    return _adam(betas, eps, l2=weight_decay, decoupled_decay=0, decay=decay)


@OPTIMIZERS
def adamw(
    lr: NotNegative = 0.001,
    *,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NotNegative = 0.01,
    decay: Decayed = "all",
) -> Optimizer:
    """Adam with decoupled weight decay."""
    return _adam(betas, eps, l2=0, decoupled_decay=weight_decay, decay=decay)


@OPTIMIZERS
def muon(
    lr: NotNegative = 0.001,
    *,
    momentum: Decay = 0.95,
    nesterov: bool = True,
    weight_decay: NotNegative = 0.1,
    ns_steps: Iterations = 5,
    eps: Positive = 1e-7,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
    unit_norm: bool = False,
    adamw_lr: NotNegative | None = None,
    betas: Betas = (0.9, 0.999),
    decay: Decayed = "all",
) -> Optimizer:
    """Orthogonalises each kernel's momentum. Biases and norms get AdamW with `betas`, at `adamw_lr` or else `lr`."""
    if adamw_lr and not lr:
        raise StatementError("`adamw_lr` follows the schedule as a multiple of `lr`, which is 0", "raise `lr`", "lr")

    def rule(group: WeightGroup) -> Expr:
        filters, terms = group.weights.shape.channels, group.weights.shape.pixels
        gain: float = max(1, filters / terms) ** 0.5 if adjust_lr_fn == "original" else 0.2 * max(filters, terms) ** 0.5
        gradient = group.gradient * (1 - momentum)
        velocity = group.set_slot("velocity", group.slots["velocity"] * momentum + gradient)
        direction = group.build.map(velocity * momentum + gradient if nesterov else velocity, "direction")
        step = orthogonalized(group.build, direction, ns_steps, eps)
        kept = 1 - group.rate * weight_decay
        if unit_norm:
            kept *= inverse_norm(group.build, group.weights, eps) * filters**0.5
        return group.weights * kept - step * (group.rate * gain)

    rate_scale = 1 if adamw_lr is None else adamw_lr and adamw_lr / lr
    others = _adam(betas, 1e-8, l2=0, decoupled_decay=weight_decay, decay=decay, rate_scale=rate_scale)
    return replace(others, slots=("velocity", *others.slots), kernel_rule=rule, kernel_slots=("velocity",))


@dataclass(frozen=True)
class Averaging:
    decay: float
    warmup: bool


def averaged(optimizer: Optimizer, averaging: Averaging) -> Optimizer:
    """As in PyTorch, the first update starts the average."""

    def decay(steps: Array) -> Array:
        limited: Array = np.minimum(averaging.decay, (steps - 1) / (steps + 9) if averaging.warmup else steps - 1)
        return limited

    return replace(optimizer, slots=(*optimizer.slots, LEAD), step_inputs={**optimizer.step_inputs, "decay": decay})


def accumulating(optimizer: Optimizer, period: int) -> Optimizer:
    def by_update(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda steps: function((steps + period - 1) // period)

    step_inputs = {name: by_update(function) for name, function in optimizer.step_inputs.items()}
    step_inputs["phase"] = lambda steps: (steps - 1) % period
    return replace(optimizer, slots=(*optimizer.slots, SUM), step_inputs=step_inputs, period=period)

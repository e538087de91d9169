"""Optimisers, with PyTorch's update rules. The rate is a control, so changing it compiles nothing."""

from collections.abc import Mapping
from typing import Annotated, TypeAlias

import numpy as np

from convgen.graph.expr import Expr, sqrt
from convgen.graph.network import RATE, Optimizer
from convgen.layers.arguments import ArgType, NotNegative, Positive, StatementError, list_of, number
from convgen.layers.signature import Call, Registry

OPTIMIZERS = Registry()

_decay = number(lambda value: 0 <= value < 1)
Decay: TypeAlias = Annotated[float, ArgType("a number from 0 to below 1", _decay)]
Betas: TypeAlias = Annotated[tuple[float, float], ArgType("two numbers from 0 to below 1", list_of(_decay, length=2))]
Named: TypeAlias = Mapping[str, Expr]


class OptimizerChoice(Call):
    @property
    def rate(self) -> float:
        return float(self.arguments["lr"])


@OPTIMIZERS
def sgd(
    lr: NotNegative = 0.001, *, momentum: Decay = 0, nesterov: bool = False, weight_decay: NotNegative = 0
) -> Optimizer:
    """Stochastic gradient descent."""
    if nesterov and not momentum:
        raise StatementError("`nesterov` needs momentum", "add `momentum=0.9`", "nesterov")

    def rule(weights: Expr, gradient: Expr, named: Named) -> tuple[Expr, Named]:
        if weight_decay:
            gradient += weights * weight_decay
        if not momentum:
            return weights - RATE * gradient, {}
        velocity = named["velocity"] * momentum + gradient
        return weights - RATE * (gradient + velocity * momentum if nesterov else velocity), {"velocity": velocity}

    return Optimizer(rule, ("velocity",) if momentum else ())


def _adam(betas: tuple[float, float], eps: float, gradient_decay: float, direct_decay: float) -> Optimizer:
    first, second = betas

    def rule(weights: Expr, gradient: Expr, named: Named) -> tuple[Expr, Named]:
        if gradient_decay:
            gradient += weights * gradient_decay
        if direct_decay:
            weights *= 1 - RATE * direct_decay
        mean = named["mean"] * first + gradient * (1 - first)
        square = named["square"] * second + gradient * gradient * (1 - second)
        step = RATE * named["mean_correction"] * mean / (sqrt(square) * named["root_correction"] + eps)
        return weights - step, {"mean": mean, "square": square}

    controls = {
        "mean_correction": lambda steps: 1 / (1 - np.float_power(first, steps)),
        "root_correction": lambda steps: 1 / np.sqrt(1 - np.float_power(second, steps)),
    }
    return Optimizer(rule, ("mean", "square"), controls)


@OPTIMIZERS
def adam(
    lr: NotNegative = 0.001, *, betas: Betas = (0.9, 0.999), eps: Positive = 1e-8, weight_decay: NotNegative = 0
) -> Optimizer:
    """Adam. Its weight decay joins the gradient."""
    return _adam(betas, eps, gradient_decay=weight_decay, direct_decay=0)


@OPTIMIZERS
def adamw(
    lr: NotNegative = 0.001, *, betas: Betas = (0.9, 0.999), eps: Positive = 1e-8, weight_decay: NotNegative = 0.01
) -> Optimizer:
    """Adam, with a weight decay that shrinks the weights directly."""
    return _adam(betas, eps, gradient_decay=0, direct_decay=weight_decay)

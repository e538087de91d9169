"""Elementwise formulas on their way to int8: a chain of maps stays symbolic until its result must be rounded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from typing import TypeVar

import numpy as np

from convgen.exporters.onnx.activations import FUNCTIONS
from convgen.graph.expr import Apply, Constant, Expr, walk
from convgen.graph.network import Array
from convgen.graph.tensor import Tensor

_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class Polynomial:
    """`clip(offset + the sum of gain * the product of some tensors, low, high)`. Gains may differ by channel."""

    terms: Mapping[tuple[Tensor, ...], Array] = field(default_factory=dict)
    offset: Array = field(default_factory=lambda: np.zeros(1))
    low: float = -inf
    high: float = inf

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-inf, inf)

    def times(self, factor: Array) -> Polynomial | None:
        terms = {tensors: gain * factor for tensors, gain in self.terms.items()}
        if not self.is_clipped:
            return Polynomial(terms, self.offset * factor)
        if not (number := _uniform(factor)):
            return None
        return Polynomial(terms, self.offset * factor, *sorted((self.low * number, self.high * number)))

    def plus(self, other: Polynomial) -> Polynomial | None:
        if other.terms and not self.terms:
            return other.plus(self)
        shift = None if other.terms else _uniform(other.offset)
        if other.is_clipped or (self.is_clipped and shift is None):
            return None
        terms = {key: self.terms.get(key, 0) + other.terms.get(key, 0) for key in {**self.terms, **other.terms}}
        bounds = self.low + (shift or 0), self.high + (shift or 0)
        return Polynomial({key: np.asarray(gain) for key, gain in terms.items()}, self.offset + other.offset, *bounds)

    def clipped(self, low: float, high: float) -> Polynomial:
        return replace(self, low=min(max(self.low, low), high), high=min(max(self.high, low), high))


def _uniform(values: Array) -> float | None:
    return float(values.flat[0]) if (values == values.flat[0]).all() else None


def _product(a: Polynomial, b: Polynomial) -> Polynomial | None:
    if not (a.terms and b.terms):
        return a.times(b.offset) if a.terms else b.times(a.offset)
    if any(each.is_clipped or each.offset.any() or len(each.terms) > 1 for each in (a, b)):
        return None
    ((first, gain),), ((second, other_gain),) = a.terms.items(), b.terms.items()
    return Polynomial({first + second: gain * other_gain})


def _computed(function: str, *operands: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[function].in_numpy(*operands))


def _applied(function: str, *operands: Polynomial) -> Polynomial | None:
    if not any(each.terms for each in operands):
        return Polynomial({}, _computed(function, *(each.offset for each in operands)))
    match function, operands:
        case "add", (a, b):
            return a.plus(b)
        case "negate", (a,):
            return a.times(-np.ones(1))
        case "subtract", (a, b) if negated := b.times(-np.ones(1)):
            return a.plus(negated)
        case "multiply", (a, b):
            return _product(a, b)
        case "divide", (a, b) if not b.terms and b.offset.all():
            return a.times(1 / b.offset)
        case "clamp_min" | "clamp_max", (a, b) if not b.terms and (bound := _uniform(b.offset)) is not None:
            return a.clipped(bound, inf) if function == "clamp_min" else a.clipped(-inf, bound)
    return None


def _interpreted(
    formula: Expr,
    of_tensor: Callable[[Tensor], _Value],
    of_number: Callable[[Array], _Value],
    applied: Callable[..., _Value | None],
) -> _Value | None:
    """None if `applied` gives that, or if the formula needs more than its tensors, such as random numbers."""
    done: dict[Expr, _Value] = {}
    for expr in walk(formula):
        result = None
        if isinstance(expr, Tensor):
            result = of_tensor(expr)
        elif isinstance(expr, Constant):
            result = of_number(np.full(1, expr.value))
        elif isinstance(expr, Apply) and expr.function in FUNCTIONS:
            result = applied(expr.function, *(done[argument] for argument in expr.arguments))
        if result is None:
            return None
        done[expr] = result
    return done[formula]


def as_polynomial(formula: Expr, constants: Mapping[Tensor, Array]) -> Polynomial | None:
    """In the tensors that are no `constants`, if it is one."""

    def of_tensor(tensor: Tensor) -> Polynomial:
        return Polynomial({}, constants[tensor]) if tensor in constants else Polynomial({(tensor,): np.ones(1)})

    return _interpreted(formula, of_tensor, partial(Polynomial, {}), _applied)


def evaluated(formula: Expr, values: Mapping[Tensor, Array]) -> Array | None:
    return _interpreted(formula, values.__getitem__, np.asarray, _computed)

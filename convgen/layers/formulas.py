"""The formulas that users write in `map` and `loss`, and their expansion into scalar expressions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from convgen.graph import expr
from convgen.graph.builder import Builder
from convgen.graph.expr import Apply, Constant, Expr, as_expr, clamp_max, clamp_min, equal, select
from convgen.layers.arguments import ArgType

_MAX_NESTING = 12  # deeper formulas are split into several maps, which fusion joins again
_COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(6)
_PRECEDENCE = {"+": _SUM, "-": _SUM, "*": _PRODUCT, "/": _PRODUCT, "**": _POWER}


@dataclass(frozen=True)
class Formula:
    """One of `FUNCTIONS`, applied. An operand is a formula, a float, or a leaf: anything that stands for a tensor."""

    function: str
    operands: tuple[Any, ...]

    def __str__(self) -> str:
        return f"({formula_text(self)})"


@dataclass(frozen=True)
class FormulaType(ArgType):
    """An argument in which `variables` hide the user's names."""

    variables: tuple[str, ...] = ()


def leaves(formula: Any) -> Iterator[Any]:
    """From left to right, with repeats."""
    if isinstance(formula, Formula):
        for operand in formula.operands:
            yield from leaves(operand)
    elif not isinstance(formula, float):
        yield formula


def operator_count(formula: Any) -> int:
    return 1 + sum(map(operator_count, formula.operands)) if isinstance(formula, Formula) else 0


def compares(formula: Any) -> bool:
    return isinstance(formula, Formula) and (formula.function[0] in "<>=!" or any(map(compares, formula.operands)))


def interpreted(formula: Any, leaf: Callable[[Any], Any], call: Callable[..., Any]) -> Any:
    """Evaluates it from the leaves up. `call` gets a function's name and its operands' values; floats stay floats."""
    if isinstance(formula, Formula):
        return call(formula.function, *(interpreted(operand, leaf, call) for operand in formula.operands))
    return formula if isinstance(formula, float) else leaf(formula)


def substituted(formula: Any, replacement: Callable[[Any], Any]) -> Any:
    """With each leaf replaced."""
    return interpreted(formula, replacement, lambda function, *operands: Formula(function, operands))


def formula_text(formula: Any, name_of: Callable[[Any], str] = str) -> str:
    """In the syntax of a model file, without the outer parentheses."""

    def text(term: Any, context: int) -> str:
        if isinstance(term, float):
            shown, precedence = repr(term + 0.0).removesuffix(".0"), _SIGN if term < 0 else _ATOM
        elif not isinstance(term, Formula):
            return name_of(term)
        elif term.function == "neg":
            shown, precedence = f"-{text(term.operands[0], _POWER)}", _SIGN
        elif term.function.isalpha():
            return f"{term.function}({', '.join(text(each, _COMPARISON) for each in term.operands)})"
        else:
            precedence, (left, right) = _PRECEDENCE.get(term.function, _COMPARISON), term.operands
            contexts = {_POWER: (_ATOM, _SIGN), _COMPARISON: (_SUM, _SUM)}.get(precedence, (precedence, precedence + 1))
            shown = f"{text(left, contexts[0])} {term.function} {text(right, contexts[1])}"
        return shown if precedence >= context else f"({shown})"

    return text(formula, _COMPARISON)


def expanded(formula: Any, build: Builder, value_of: Callable[[Any], Expr]) -> Expr:
    def call(function: str, *operands: tuple[Expr, int] | float) -> tuple[Expr, int]:
        values, depths = zip(*((as_expr(o), 0) if isinstance(o, float) else o for o in operands), strict=True)
        result, depth = FUNCTIONS[function].expand(*values), 1 + max(depths)
        return (result, depth) if depth < _MAX_NESTING else (build.map(result, "part"), 0)

    result: Expr = interpreted(formula, lambda leaf: (value_of(leaf), 0), call)[0]
    return result


def absolute(x: Expr) -> Expr:
    """Its gradient at zero is zero."""
    return clamp_min(x, 0) - clamp_max(x, 0)


def power(base: Expr, exponent: expr.Operand) -> Expr:
    match as_expr(exponent):
        case Constant(1):
            return base
        case Constant(2):
            return base * base
        case Constant(3):
            return base * base * base
        case Constant(4):
            return power(base * base, 2)
        case Constant(0.5):
            return expr.sqrt(base)
        case Constant(-0.5 | -1 | -2 as value):
            return 1 / power(base, -value)
    return expr.power(base, exponent)


def _constant_last(function: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """For a commutative function. Passes recognise monotonic maps in that order."""
    return lambda a, b: function(b, a) if isinstance(a, Constant) else function(a, b)


def _divide(a: Expr, b: Expr) -> Expr:
    return a * (1 / b.value) if isinstance(b, Constant) and 1e-30 < abs(b.value) < 1e30 else a / b


def _extremum(clamp: Callable[[Expr, Expr], Expr], wins: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """As in PyTorch, a NaN stays, and equal tensors share the gradient."""

    def function(a: Expr, b: Expr) -> Expr:
        if isinstance(b, Constant):
            return clamp(a, b)
        return select(wins(a, b), a, select(wins(b, a), b, a * 0.5 + b * 0.5))

    return _constant_last(function)


def _where(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    match condition:
        case Apply("select", (comparison, Constant(1), Constant(0))):
            return select(comparison, chosen, otherwise)
    return select(equal(condition, 0), otherwise, chosen)


class Function(NamedTuple):
    arity: int
    of_numbers: Callable[..., Any]
    expand: Callable[..., Expr]


def _comparison(compare: Callable[[Any, Any], Any]) -> Function:
    return Function(2, compare, lambda a, b: select(compare(a, b), 1, 0))


FUNCTIONS = {
    "+": Function(2, operator.add, _constant_last(operator.add)),
    "-": Function(2, operator.sub, operator.sub),
    "*": Function(2, operator.mul, _constant_last(operator.mul)),
    "/": Function(2, operator.truediv, _divide),
    "**": Function(2, math.pow, power),
    "neg": Function(1, operator.neg, operator.neg),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "==": Function(2, operator.eq, lambda a, b: select(equal(a, b), 1, 0)),
    "!=": Function(2, operator.ne, lambda a, b: select(equal(a, b), 0, 1)),
    "exp": Function(1, math.exp, expr.exp),
    "log": Function(1, math.log, expr.log),
    "sqrt": Function(1, math.sqrt, expr.sqrt),
    "abs": Function(1, abs, absolute),
    "tanh": Function(1, math.tanh, expr.tanh),
    "sigmoid": Function(1, lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))), expr.sigmoid),
    "softplus": Function(1, lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))), expr.softplus),
    "erf": Function(1, math.erf, expr.erf),
    "sin": Function(1, math.sin, expr.sin),
    "cos": Function(1, math.cos, expr.cos),
    "min": Function(2, min, _extremum(clamp_max, operator.lt)),
    "max": Function(2, max, _extremum(clamp_min, operator.gt)),
    "where": Function(3, lambda condition, chosen, otherwise: chosen if condition else otherwise, _where),
}
CALLABLE = tuple(name for name in FUNCTIONS if name.isalpha() and name != "neg")

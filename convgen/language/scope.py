"""What names mean, and the values of formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Any

from convgen.language import limits
from convgen.language.source import ModelError, Span, nearest, shortened
from convgen.language.syntax import KEYWORDS, Block, Constant, Expression, ListOf, Name, Operation
from convgen.layers import LAYERS
from convgen.layers.arguments import Symbol, literal
from convgen.layers.context import Value

_OPERATORS: dict[str, Callable[[float, float], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "**": operator.pow,
}


@dataclass(frozen=True, eq=False)
class Closure:
    """A block, with the scope that it was written in."""

    block: Block
    scope: Scope = field(repr=False)


@dataclass
class Progress:
    """How far the expansion of a model has come."""

    current: Value | None = None
    steps: int = 0

    def spend(self, steps: int, span: Span) -> None:
        self.steps += steps
        if self.steps > limits.STEPS:
            message = f"expanding the model passes the limit of {limits.STEPS:,} statements and values"
            raise ModelError(span, message, "check the counts of the `repeat`s")


@dataclass
class Scope:
    """The names of the file, of one use of a block, or of one round of a repeat."""

    progress: Progress
    parent: Scope | None = None
    block_input: Value | None = None
    _names: dict[str, tuple[Name, object]] = field(default_factory=dict)

    def child(self, block_input: Value | None) -> Scope:
        return Scope(self.progress, self, block_input)

    def define(self, name: Name, meaning: object) -> None:
        folded = name.text.lower()
        if folded in KEYWORDS or folded in LAYERS:
            what = "keyword" if folded in KEYWORDS else "layer"
            raise ModelError(name.span, f"`{name.text}` would hide the {what} `{folded}`", "choose another name")
        key = folded if isinstance(meaning, Closure) else name.text
        if earlier := self._own(key):
            first, second = sorted((earlier[0], name), key=lambda other: other.span.start)
            note = f"it is first defined at {first.span}"
            raise ModelError(second.span, f"`{second.text}` is defined twice", "choose another name", [note])
        self._names[key] = name, meaning

    def _own(self, text: str) -> tuple[Name, object] | None:
        """Blocks, like layers, are found in any letter case."""
        block = self._names.get(text.lower())
        return self._names.get(text) or (block if block and isinstance(block[1], Closure) else None)

    def _chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def meaning(self, text: str) -> object:
        return next((found[1] for scope in self._chain() if (found := scope._own(text))), None)

    def visible(self, *kinds: type) -> list[str]:
        names = (item for scope in self._chain() for item in scope._names.values())
        return [name.text for name, meaning in names if isinstance(meaning, kinds or object)]

    def evaluate(self, formula: Expression) -> object:
        """A list costs its cells each time, since `let`s can make a huge one from little text."""
        value = self._value(formula)
        cells = sum(len(row) if isinstance(row, tuple) else 1 for row in value) if isinstance(value, tuple) else 0
        self.progress.spend(1 + cells, formula.span)
        return value

    def _value(self, formula: Expression) -> object:
        match formula:
            case Constant(_, value):
                return value
            case Name():
                return self._named(formula)
            case ListOf(span, items):
                values = tuple(map(self.evaluate, items))
                if any(isinstance(cell, tuple) for row in values if isinstance(row, tuple) for cell in row):
                    raise ModelError(span, "this list is three levels deep", "nothing takes more than rows of numbers")
                return values
            case Operation():
                return self._calculated(formula)

    def _named(self, name: Name) -> object:
        current = self.progress.current
        match name.text.lower():
            case "true" | "false" as word:
                return word == "true"
            case "channels" if current:
                return current.channels
            case "channels":
                raise ModelError(name.span, "there are no `channels` yet", "move this below `input`")
            case "in" if self.block_input:
                return Symbol(name.text, self.block_input)
            case "in":
                hint = "label the output that you mean: `skip: identity`"
                raise ModelError(name.span, "`in` is a block's input, but this is in no block", hint)
        meaning = self.meaning(name.text)
        return Symbol(name.text, meaning) if meaning is None or isinstance(meaning, Value | Closure) else meaning

    def _calculated(self, formula: Operation) -> int | float:
        """In floating point, where no result can grow without bound."""
        left, right = self._number(formula.left), self._number(formula.right)
        try:
            result = _OPERATORS[formula.operator](left, right)
        except ZeroDivisionError:
            raise ModelError(formula.span, "division by zero", f"the operands are {left:g} and {right:g}") from None
        except OverflowError:
            result = inf
        if isinstance(result, complex) or not isfinite(result):
            message = "this result is too large, or no real number"
            raise ModelError(formula.span, message, f"the operands are {left:g} and {right:g}")
        return int(result) if result.is_integer() and abs(result) < 2**53 else float(result)

    def _number(self, formula: Expression) -> float:
        value = self.evaluate(formula)
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value)
        if isinstance(value, Symbol) and value.meaning is None:
            hint = nearest(value.text, [*self.visible(int, float), "channels"]) or "define it first, with `let`"
            raise ModelError(formula.span, f"unknown name `{value}`", hint)
        raise ModelError(formula.span, f"{described(value)} is no number", "arithmetic takes only numbers")


def described(value: object) -> str:
    if isinstance(value, Symbol) and value.meaning is not None:
        return f"the {'label' if isinstance(value.meaning, Value) else 'block'} `{value}`"
    return f"the string {_abridged(value)}" if isinstance(value, str) else f"`{_abridged(value)}`"


def _abridged(value: object) -> str:
    if isinstance(value, tuple):
        return shortened(f"[{', '.join(map(_abridged, value[:30]))}]")
    return f'"{shortened(value)}"' if isinstance(value, str) else shortened(literal(value))

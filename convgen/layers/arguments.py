"""The types that signatures are annotated with. Each says which values of the language it accepts.

Those values are numbers, booleans, strings, words, and tuples of them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

LARGEST = 2**31 - 1  # of any count, and of the elements in a sample's tensor or in a variable


class StatementError(Exception):
    """A fault in one statement. The language points at `argument`, or else at the whole statement."""

    def __init__(self, message: str, hint: str = "", argument: str = "", about_shape: bool = False) -> None:
        super().__init__(message)
        self.message, self.hint, self.argument, self.about_shape = message, hint, argument, about_shape


@dataclass(frozen=True)
class Symbol:
    """A bare name. `meaning` is the output or the block that it names where it was written."""

    text: str
    meaning: object = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ArgType:
    description: str
    convert: Callable[[Any], Any] = lambda value: None  # gives None for a value that it refuses
    words: tuple[str, ...] = ()

    def check(self, value: object) -> Any:
        if isinstance(value, Symbol) and value.text.lower() in self.words:
            return value.text.lower()
        return self.convert(value)


def literal(value: object) -> str:
    """A value as a model file would have it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(literal, value))}]"
    return str(value)


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def alternatives(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def one_of(*words: str) -> ArgType:
    return ArgType(alternatives(words), words=words)


def number(allowed: Callable[[float], bool] = lambda value: True) -> Callable[[object], float | None]:
    def convert(value: object) -> float | None:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return float(value) if is_number and allowed(value) else None  # type: ignore[arg-type]

    return convert


def integer(least: int, most: int = LARGEST) -> Callable[[Any], int | None]:
    check = number(lambda value: least <= value <= most and value == int(value))
    return lambda value: None if check(value) is None else int(value)


def list_of(item: Callable[[Any], Any], length: int | None = None) -> Callable[[object], tuple[Any, ...] | None]:
    def convert(value: object) -> tuple[Any, ...] | None:
        if not isinstance(value, tuple) or not value or length not in (None, len(value)):
            return None
        items = tuple(map(item, value))
        return None if None in items else items

    return convert


def either(*converters: Callable[[Any], Any]) -> Callable[[object], Any]:
    return lambda value: next((result for convert in converters if (result := convert(value)) is not None), None)


FLAG = ArgType("true or false", lambda value: value if isinstance(value, bool) else None)

Count: TypeAlias = Annotated[int, ArgType("a whole number from 1 up", integer(1))]
Natural: TypeAlias = Annotated[int, ArgType("a whole number from 0 up", integer(0))]
Number: TypeAlias = Annotated[float, ArgType("a number", number())]
Positive: TypeAlias = Annotated[float, ArgType("a number above 0", number(lambda value: value > 0))]
NotNegative: TypeAlias = Annotated[float, ArgType("a number from 0 up", number(lambda value: value >= 0))]
Fraction: TypeAlias = Annotated[float, ArgType("a number from 0 to 1", number(lambda value: 0 <= value <= 1))]
Size: TypeAlias = Annotated[
    int | tuple[int, ...],
    ArgType("a whole number from 1 up, or a size such as 3x5", either(integer(1), list_of(integer(1)))),
]
Margin: TypeAlias = Annotated[
    int | tuple[int, ...],
    ArgType("a whole number from 0 up, or a size such as 0x1", either(integer(0), list_of(integer(0)))),
]
UserShape: TypeAlias = Annotated[
    tuple[int, ...],
    ArgType(
        "a shape such as 3x32x32, 9x128 or 784",
        either(lambda value: list_of(integer(1))((value,)), *(list_of(integer(1), length) for length in (1, 2, 3))),
    ),
]

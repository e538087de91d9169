"""Argument types, as annotations for signatures. A value is a number, boolean, string, symbol, or a tuple of those."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

LARGEST = 2**31 - 1  # limits every count, and the elements in one sample of a tensor or in a variable
MAX_SPATIAL_AXES = 3


class StatementError(Exception):
    """An error in one statement. The front end points at `argument` if given, or else at the whole statement."""

    def __init__(self, message: str, hint: str = "", argument: str = "", about_shape: bool = False) -> None:
        super().__init__(message)
        self.message, self.hint, self.argument, self.about_shape = message, hint, argument, about_shape


@dataclass(frozen=True)
class Symbol:
    """An unquoted name. `meaning` is the layer output or the block that it refers to, if any."""

    text: str
    meaning: object = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ArgType:
    description: str
    convert: Callable[[Any], Any] = lambda value: None  # returns None for an invalid value
    words: tuple[str, ...] = ()

    def check(self, value: object) -> Any:
        if isinstance(value, Symbol) and value.text.lower() in self.words:
            return value.text.lower()
        return self.convert(value)


def literal(value: object) -> str:
    """A value in the syntax of a model file."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(literal, value))}]"
    return str(value)


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def format_shapes(shapes: Mapping[str, Iterable[int]]) -> str:
    """Those of a model's inputs or outputs, with any names."""
    return ", ".join(f"{name} {format_shape(shape)}".lstrip() for name, shape in shapes.items())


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


def integer(low: int, high: int = LARGEST) -> Callable[[Any], int | None]:
    check = number(lambda value: low <= value <= high and value == int(value))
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


def one_or_more(item: Callable[[Any], Any]) -> Callable[[object], Any]:
    """A list, or a single item that becomes a list of one."""
    return either(list_of(item), lambda value: list_of(item)((value,)))


def as_text(value: object) -> str | None:
    return value.text if isinstance(value, Symbol) else value if isinstance(value, str) else None


def _shape(value: object) -> tuple[int, ...] | None:
    shape = one_or_more(integer(1))(value)
    return shape if shape and len(shape) <= 1 + MAX_SPATIAL_AXES else None


positive = number(lambda value: value > 0)
FLAG = ArgType("true or false", lambda value: value if isinstance(value, bool) else None)

Count: TypeAlias = Annotated[int, ArgType("a whole number from 1 up", integer(1))]
Natural: TypeAlias = Annotated[int, ArgType("a whole number from 0 up", integer(0))]
Number: TypeAlias = Annotated[float, ArgType("a number", number())]
Positive: TypeAlias = Annotated[float, ArgType("a number above 0", positive)]
NotNegative: TypeAlias = Annotated[float, ArgType("a number from 0 up", number(lambda value: value >= 0))]
Fraction: TypeAlias = Annotated[float, ArgType("a number from 0 to 1", number(lambda value: 0 <= value <= 1))]
PerAxis: TypeAlias = int | tuple[int, ...]  # a single number applies to every spatial axis
_size, _margin = (either(integer(low), list_of(integer(low))) for low in (1, 0))
Size: TypeAlias = Annotated[PerAxis, ArgType("a whole number from 1 up, or a size such as 3x5", _size)]
Margin: TypeAlias = Annotated[PerAxis, ArgType("a whole number from 0 up, or a size such as 0x1", _margin)]
UserShape: TypeAlias = Annotated[tuple[int, ...], ArgType("a shape such as 1x16x32x32, 3x32x32, 9x128 or 784", _shape)]

"""Reads the versioned JSON that convgen stores. A dataclass's annotations say what each of its fields may hold."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import cache, partial
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, overload

from convgen.errors import Error

DAMAGE = (ValueError, TypeError, KeyError, OverflowError, RecursionError)  # what damaged JSON raises, or its use
_Value = TypeVar("_Value")
_LARGEST = 2**63 - 1
_hints = cache(partial(get_type_hints, include_extras=True))


class _Newer(Exception):
    """Its argument is the format's version."""


@contextmanager
def stored_fields(text: str | bytes | None, source: object, newest: int) -> Iterator[dict[str, Any]]:
    """Parses stored JSON. A field that the `with` block finds missing or mistyped is reported as damage to `source`."""
    try:
        yield versioned(json.loads(text or ""), newest)
    except _Newer as error:
        raise Error(f"{source} has format version {error}, from a newer convgen. Upgrade to read it") from None
    except DAMAGE as error:
        place = f", at {error}" if isinstance(error, KeyError) else ""
        raise Error(f"the description in {source} is damaged{place}") from error


def versioned(stored: Any, newest: int) -> dict[str, Any]:
    """A JSON object whose `version` this release can read. For use within `stored_fields`."""
    if (version := decoded(int, stored["version"])) > newest:
        raise _Newer(version)
    if version < 1:
        raise KeyError("version")
    return dict(stored)


@overload
def decoded(kind: type[_Value], value: Any) -> _Value: ...
@overload
def decoded(kind: object, value: Any) -> Any: ...
def decoded(kind: Any, value: Any) -> Any:
    """A JSON value as this type, or else one of `DAMAGE`. Fields that a dataclass does not have are ignored."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for part in parts[:-1]:
            with suppress(TypeError):
                return decoded(part, value)
        return decoded(parts[-1], value)
    if origin is Annotated:  # with an `ArgType`
        if parts[1].convert(result := decoded(parts[0], value)) is None:
            raise ValueError
        return result
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        return kind(**{name: _field(name, hints[name], each) for name, each in value.items() if name in hints})
    if origin in (dict, Mapping) and isinstance(value, dict):
        return {name: decoded(parts[1], each) for name, each in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        kinds = parts[:1] * len(value) if origin is list or parts[-1] is ... else parts
        return origin(decoded(*each) for each in zip(kinds, value, strict=True))
    if kind in (int, float) and type(value) is int:
        fits = abs(value) <= _LARGEST
    else:
        fits = value in parts if origin is Literal else kind in (Any, type(value))
    if not fits:
        raise TypeError
    return value


def _field(name: str, kind: Any, value: Any) -> Any:
    try:
        return decoded(kind, value)
    except (ValueError, TypeError) as error:
        raise KeyError(name) from error

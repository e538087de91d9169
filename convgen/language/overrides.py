"""Options that override a model file's `let`s and settings."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from convgen.errors import Error
from convgen.language.settings import weights_source
from convgen.language.source import ModelError, Source, Span, nearest
from convgen.language.syntax import Expression, Let, Statement
from convgen.language.trees import tree_of
from convgen.layers.arguments import literal


def _items(value: object) -> tuple[str, ...]:
    given = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    return tuple(str(item).strip().strip('"') for item in given)


def _column(text: str) -> str | int:
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else text.strip('"')


def _columns(value: object) -> tuple[str | int, ...]:
    return tuple(_column(text) for text in _items(value) if text)


# Overrides whose text is taken as it is, without parsing.
_PLAIN_OVERRIDES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("data", "validation"), lambda source: source),
    **dict.fromkeys(("label", "drop", "features"), _columns),
    "weights": lambda place: weights_source(str(place)) or Path(str(place)),
    "group": lambda by: _column(str(by)),
    "class_names": _items,
}


def plain_settings(overrides: Mapping[str, object]) -> dict[str, Any]:
    return {name: convert(overrides[name]) for name, convert in _PLAIN_OVERRIDES.items() if name in overrides}


def option_lines(overrides: Mapping[str, object]) -> Iterator[Statement]:
    """The overrides that are not plain, as lines of the train section."""
    for name, value in overrides.items():
        if name in ("augment", "loss"):
            parts = value if isinstance(value, list | tuple) else str(value).split(";")
            given = [part for part in parts if str(part).strip()]
            yield from (_option(name, part) for part in given or [""] * (name == "loss"))
        elif name == "freeze" and str(value).lower() in ("true", "false", "none"):
            yield from [_option(name, "")] if str(value).lower() == "true" else []
        elif name == "target_range" and isinstance(value, list | tuple):
            yield _option(name, " ".join(map(str, value)))
        elif name not in _PLAIN_OVERRIDES:
            yield _option(name, value)


def _option(start: str, value: object) -> Statement:
    """Parses an override as a line of the file, so that it gets the same checks."""
    plain = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    source = Source(f"{start} {literal(plain)}")
    statements = tree_of(source)
    if len(statements) != 1:
        raise ModelError(Span(source, 0, len(source.text), 1), "this is more than one value", "give each by itself")
    return statements[0]


def let_expressions(statements: tuple[Statement, ...], lets: Mapping[str, object]) -> dict[str, Expression]:
    known = [statement.name.text for statement in statements if isinstance(statement, Let)]
    expressions = {}
    for name, value in lets.items():
        if name not in known:
            others = f"it has {', '.join(known)}" if known else "it has none"
            raise Error(f"the model has no `let {name}` to set: {nearest(name, known) or others}")
        statement = _option(f"let {name} =", value)
        assert isinstance(statement, Let)
        expressions[name] = statement.value
    return expressions

"""What a model has for each of its inputs or outputs: one value for a sole one, and for several a dict by name.

Within convgen, the name of a sole input or output is empty.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")
Named: TypeAlias = _Value | dict[str, _Value]
SOLE = ""


def by_name(named: Named[_Value]) -> dict[str, _Value]:
    return named if isinstance(named, dict) else {SOLE: named}


def as_named(values: dict[str, _Value]) -> Named[_Value]:
    """The inverse of `by_name`."""
    return values.get(SOLE, values)


def first(named: Named[_Value]) -> _Value:
    return next(iter(named.values())) if isinstance(named, dict) else named


def for_each(function: Callable[[_Value], _Result], named: Named[_Value]) -> Named[_Result]:
    return {name: function(each) for name, each in named.items()} if isinstance(named, dict) else function(named)


def array_name(role: str, name: str) -> str:
    """An engine's name for the `inputs`, `targets` or `output` of that name."""
    return f"{role}_{name}" if name else role


def with_array_names(role: str, named: Named[_Value]) -> dict[str, _Value]:
    if isinstance(named, dict):
        return {array_name(role, name): each for name, each in named.items()}
    return {role: named}


def metric_name(name: str, metric: str) -> str:
    """As in Keras, the `loss` of the output `age` is `age_loss`."""
    return f"{name}_{metric}" if name else metric


def with_metric_names(name: str, metrics: Mapping[str, _Value]) -> dict[str, _Value]:
    return {metric_name(name, metric): value for metric, value in metrics.items()}

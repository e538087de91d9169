"""The trials of a sweep: every combination of the values that are given."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Literal

from convgen.data.sources import absolute_source
from convgen.errors import Error
from convgen.language import Definition, parse_model, read_model
from convgen.language.parser import parse
from convgen.language.source import Source, nearest
from convgen.language.syntax import Let
from convgen.layers import OPTIMIZERS
from convgen.util.console import PLACES, SETTINGS

MOST_TRIALS = 1000
_OPTIMIZER_OPTIONS = sorted({each.name for optimizer in OPTIMIZERS.values() for each in optimizer.parameters})
_VALUE = re.compile(r"(?:\[[^\]]*\]?|[^,\[])+")  # commas in square brackets belong to a list


@dataclass(frozen=True)
class Axis:
    kind: Literal["let", "setting", "optimizer"]
    name: str
    values: Sequence[str]


@dataclass(frozen=True)
class Trial:
    choices: Mapping[str, str]  # of the axes that have several values
    lets: Mapping[str, str]
    settings: Mapping[str, str]

    @property
    def key(self) -> str:
        """A key that is equal for trials with the same settings."""
        return repr((sorted(self.lets.items()), sorted(self.settings.items())))

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.choices.items())


def values_in(text: str) -> list[str]:
    return [value.strip() for value in _VALUE.findall(text) if value.strip()]


def named_axis(model: Path, name: str, values: Sequence[str]) -> Axis:
    """A `let` comes first, as the model's author chose its name."""
    lets = [each.name.text for each in parse(Source(read_model(model).text)) if isinstance(each, Let)]
    if name in (*lets, *SETTINGS, *_OPTIMIZER_OPTIONS):
        return Axis("let" if name in lets else "setting" if name in SETTINGS else "optimizer", name, values)
    hint = nearest(name, [*lets, *SETTINGS, *_OPTIMIZER_OPTIONS]) or "see `convgen sweep --help`"
    raise Error(f"`{name}` is no `let` of the model, no setting and no option of an optimiser: {hint}")


def trials_of(model: Path, axes: Sequence[Axis]) -> list[Trial]:
    _check(axes)
    text, trials = read_model(model).text, []
    for values in product(*(axis.values for axis in axes)):
        chosen = list(zip(axes, values, strict=True))
        lets, settings, options = (
            {axis.name: value for axis, value in chosen if axis.kind == kind}
            for kind in ("let", "setting", "optimizer")
        )
        settings |= {name: absolute_source(settings[name]) for name in PLACES if name in settings}
        trial = Trial({axis.name: value for axis, value in chosen if len(axis.values) > 1}, lets, settings)
        if options:
            try:
                definition = parse_model(text, model, lets=lets, overrides=settings)
            except Error as error:
                raise refusal(trial, error) from None
            trial = replace(trial, settings={**settings, "optimizer": _optimizer(definition, options)})
        trials.append(trial)
    return trials


def refusal(trial: Trial, error: Error) -> Error:
    return Error(f"{error}\nThat is in the trial with {trial}, so the sweep has not begun")


def _check(axes: Sequence[Axis]) -> None:
    names = [axis.name for axis in axes]
    for axis in axes:
        if names.count(axis.name) > 1:
            raise Error(f"`{axis.name}` is given twice. Give all its values at once, with commas between")
        if not axis.values or len(set(axis.values)) < len(axis.values):
            raise Error(f"`{axis.name}` has {'the same value twice' if axis.values else 'no value'}")
    count = prod(len(axis.values) for axis in axes)
    if count == 1:
        raise Error("there is nothing to vary. Give an option several values, as in --lr 0.1,0.01 or --set width=8,16")
    if count > MOST_TRIALS:
        raise Error(f"the grid has {count:,} trials, past the limit of {MOST_TRIALS:,}")


def _optimizer(definition: Definition, options: Mapping[str, str]) -> str:
    """The model's `optimizer` line, with these options replaced."""
    call = definition.settings.optimizer
    return str(replace(call, arguments={**call.arguments, **options}))

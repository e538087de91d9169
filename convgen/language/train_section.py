"""Binds the lines of the `train` section, and makes `Settings` of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from convgen.data.globs import Globs
from convgen.graph.named import SOLE
from convgen.language.binding import BoundCall, bind, checked_value, without_option
from convgen.language.outputs import name_in
from convgen.language.scope import Scope
from convgen.language.settings import SETTINGS, TAKES_ON, Scaling, Settings, main_shape
from convgen.language.source import ModelError, nearest
from convgen.language.syntax import CallStatement, Expression, Name, Operation, Statement
from convgen.layers import AUGMENTATIONS, LOSSES, OPTIMIZERS, SCHEDULES
from convgen.layers.arguments import (
    ArgType,
    StatementError,
    alternatives,
    number,
    one_of,
)
from convgen.layers.augmenter import augmenter_for
from convgen.layers.loss_functions import FORMULA_LOSS
from convgen.layers.losses import LossChoice
from convgen.layers.optimizers import OptimizerChoice
from convgen.layers.schedules import Schedule
from convgen.layers.signature import Call

_WEIGHT = ArgType("a number from 0 up", number(lambda value: value >= 0))
_NEEDS_ON = ("loss", "features", "label", "class_names")  # where the model has several to choose from
# Settings whose first argument picks a function, and whose other arguments go to that function.
_CHOICES = {"loss": LOSSES, "optimizer": OPTIMIZERS, "schedule": SCHEDULES, "augment": AUGMENTATIONS}


def _bind_setting(scope: Scope, statement: CallStatement) -> BoundCall:
    name = statement.name.text.lower()
    if name in SETTINGS:
        return bind(scope, statement, SETTINGS[name])
    if name not in _CHOICES:
        names = [*SETTINGS, *_CHOICES]
        hint = nearest(name, names) or f"the settings are {', '.join(names)}"
        if name in ("lr", "learning_rate", "momentum", "weight_decay"):
            hint = "it is an option of the optimiser: `optimizer sgd lr=0.01 momentum=0.9 weight_decay=5e-4`"
        raise ModelError(statement.name.span, f"unknown setting `{statement.name.text}`", hint)
    choices = _CHOICES[name]
    if not statement.arguments or statement.arguments[0].key:
        raise ModelError(statement.span, f"`{name}` needs a name first", f"write {alternatives(choices)}")
    first, *others = statement.arguments
    if name == "loss" and _is_formula(first.value, scope):
        return bind(scope, statement, FORMULA_LOSS)
    chosen = checked_value(scope, first.value, name, one_of(*choices), f"{name} {'|'.join(choices)} ...")
    return bind(scope, replace(statement, arguments=tuple(others)), choices[chosen])


def _is_formula(expression: Expression, scope: Scope) -> bool:
    if isinstance(expression, Name):
        return expression.text in ("prediction", "target") and scope.meaning(expression.text) is None
    return isinstance(expression, Operation)


def _bind_loss(scope: Scope, statement: CallStatement, on: str) -> BoundCall:
    rest, given = without_option(statement, "weight")
    line = _bind_setting(scope, rest)
    weight = checked_value(scope, given, "weight", _WEIGHT, "loss dice weight=0.5") if given else 1
    return replace(line, call=LossChoice(line.call.signature, line.call.arguments, weight, on=on))


def _without_on(
    scope: Scope, statement: CallStatement, names: Mapping[str, Collection[str]]
) -> tuple[CallStatement, str]:
    """Takes off `on=`, and gives the name in it. That of a sole input or output is empty."""
    setting = statement.name.text.lower()
    rest, given = without_option(statement, "on") if setting in TAKES_ON else (statement, None)
    sides = TAKES_ON.get(setting, ())
    known = [name for side in sides for name in names[side] if name]
    if not given:
        if setting in _NEEDS_ON and len(known) > 1:
            message = f"the model has several {sides[0]}s, so `{setting}` must say which it is for"
            raise ModelError(statement.span, message, f"add {alternatives(f'`on={name}`' for name in known)}")
        return statement, SOLE
    if (name := name_in(given, scope)) not in known:
        others = f"it has {', '.join(known)}" if known else "leave out `on=`"
        raise ModelError(given.span, f"the model has no {' or '.join(sides)} `{name}`", nearest(name, known) or others)
    return rest, next(name if len(names[side]) > 1 else SOLE for side in sides if name in names[side])


def bind_settings(
    scope: Scope, body: Sequence[Statement], names: Mapping[str, Collection[str]]
) -> dict[str, BoundCall]:
    """`names` has those of each `input`, and of each `output`. A line's key is its setting, and what tells it apart."""
    lines: dict[str, BoundCall] = {}
    for statement in body:
        if not isinstance(statement, CallStatement):
            raise ModelError(statement.span, "only settings belong in `train`", "write lines such as `batch 32`")
        name = statement.name.text.lower()
        rest, on = _without_on(scope, statement, names)
        line = _bind_loss(scope, rest, on) if name == "loss" else _bind_setting(scope, rest)
        if on and name != "loss":
            name += f" on={on}"
        if name == "loss" and name in lines:  # the losses add up
            name += f" {len(lines)}"
        if name == "augment":  # may be repeated, once for each kind
            name += f" {line.call.name}"
        if name in lines:
            note = f"it is first set at {lines[name].statement.span}"
            raise ModelError(statement.span, f"`{name}` is set twice", "keep one of them", [note])
        lines[name] = line
    return lines


def settings_of(lines: dict[str, BoundCall], folder: Path, input_shapes: Mapping[str, tuple[int, ...]]) -> Settings:
    values: dict[str, Any] = {}
    scoped: dict[tuple[str, str], Any] = {}
    shape = main_shape(input_shapes.values())
    for name, line in lines.items():
        setting, _, on = name.partition(" on=")
        with line.located():
            if name.startswith("augment "):
                augmenter_for([line.call], shape)
                values["augment"] = (*values.get("augment", ()), line.call)
            elif name.startswith("loss "):
                values["loss"] = replace(values["loss"], others=(*values["loss"].others, line.call))
            elif on:
                scoped[on, setting] = _value(setting, line.call, folder)
            else:
                values[name] = _value(name, line.call, folder)
    for name, own in input_shapes.items():
        scaling = scoped.get((name, "normalize"), values.get("normalize"))
        if len(own) < len(shape) and (name, "normalize") not in scoped and scaling != Scaling():
            scoped[name, "normalize"] = Scaling(learn=True)
        elif scaling:
            with (lines.get(f"normalize on={name}") or lines["normalize"]).located():
                _check_channels(scaling, name, own[0])
    if values.get("validate_every", 1) > 1 and "schedule" in values and values["schedule"].name == "plateau":
        with lines["validate_every"].located():
            raise StatementError("`schedule plateau` needs each epoch's validation loss", "use another schedule")
    return Settings(**values, on=tuple((*key, value) for key, value in scoped.items()))


def _check_channels(scaling: Scaling, name: str, channels: int) -> None:
    for argument, numbers in (("mean", scaling.mean), ("std", scaling.std)):
        if len(numbers) not in (1, channels):
            message = f"`normalize` has values for {len(numbers)} channels, but {name or 'the input'} has {channels}"
            hint = "give one value, or one for each channel" + "; `on=` names the input that a line is for" * bool(name)
            raise StatementError(message, hint, argument)


def _value(name: str, call: Call, folder: Path) -> object:
    if name == "loss":
        return call
    if name == "schedule":
        return Schedule(call.signature, call.arguments)
    value = call()
    if name == "optimizer":
        return OptimizerChoice(call.signature, call.arguments)
    if isinstance(value, Globs):
        return value.under(folder)
    return folder / value if isinstance(value, Path) else value

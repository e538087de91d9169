"""Reads and checks a model file. The rest of convgen sees only the resulting `Definition`."""

import gc
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from convgen.errors import Error, reported_as
from convgen.graph.network import Kind, Network, Variable
from convgen.graph.primitives import Input
from convgen.graph.tensor import Origin, ancestry, copies_reading
from convgen.language import limits
from convgen.language.binding import BoundCall
from convgen.language.expansion import Expansion, Layer
from convgen.language.parser import parse
from convgen.language.settings import Settings, bind_settings, settings_of, weights_source
from convgen.language.source import ModelError, Source, Span, nearest, printable
from convgen.language.syntax import Expression, Let, Statement
from convgen.layers import LOSSES
from convgen.layers.arguments import StatementError, literal
from convgen.layers.augmentations import Augmenter, InputScaling, augmented, augmenter_for
from convgen.layers.context import LayerContext, Value
from convgen.layers.ensembling import averaged_over, mirrorings
from convgen.layers.losses import Form, Loss, LossChoice, default_loss, looks_like_classifier, weighted_sum

_NONE: Mapping[str, object] = MappingProxyType({})
_FOR_MASKS = ("cross_entropy", "focal", "dice")  # the losses that leave out a mask's unlabelled pixels


@dataclass(frozen=True, eq=False)
class Definition:
    path: Path
    text: str = field(repr=False)
    layers: tuple[Layer, ...] = field(repr=False)
    output: Value  # the last layer's, unless a `from` follows it
    settings: Settings
    auto_lets: tuple[str, ...] = ()  # those that say `auto(N)`, and are not overridden

    @property
    def name(self) -> str:
        """Safe to use in the names of folders and files."""
        return printable(self.path.stem).strip(".") or "model"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.layers[0].shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.output.shape

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(variable for layer in self.layers for variable in layer.variables)

    @property
    def input_mean(self) -> Variable:
        return self.layers[0].variables[0]

    @property
    def input_std(self) -> Variable:
        return self.layers[0].variables[1]

    @property
    def scores_layer(self) -> str:
        """The last layer, or the one in front of a last `softmax` or `sigmoid`."""
        last = next(layer for layer in self.layers if layer.name == self.output.name)
        return last.inputs[0] if last.kind in ("softmax", "sigmoid") else last.name

    @cached_property
    def loss_activation(self) -> str | None:
        """What the file's loss, or else the last layer, makes probabilities with."""
        return (self.settings.loss and self.loss_for(None).activation) or self.output.activation

    def loss_for(self, class_labels: bool | None, void: int | None = None, *, is_soft: bool = False) -> Loss:
        """The file's loss, or the default for such targets. With None, it guesses their kind from the model.

        Soft class labels have a probability for each class. `void` is what masks mark unlabelled pixels with.
        """
        call = self.settings.loss
        if class_labels is None:
            class_labels = call is None and looks_like_classifier(self.output)
        call = call or LossChoice.with_defaults(LOSSES[default_loss(self.output, class_labels)])
        form = Form.PROBABILITIES if is_soft else Form.CLASSES if class_labels else Form.VALUES
        losses: list[Loss] = []
        for term in call.terms:
            if term.arguments.get("ignore", 0) is None:
                ignore = losses[0].ignore if losses else void if term.name in _FOR_MASKS else None
                term = replace(term, arguments={**term.arguments, "ignore": ignore})
            ctx = LayerContext(Origin(f"loss{len(losses) or ''}", term.name, kind="loss"))
            loss = term(ctx, self.output, losses[0].form if losses else form)
            losses.append(replace(loss, name=term.name, arguments=term.arguments))
        return weighted_sum(losses, [term.weight for term in call.terms])

    def augmenter(self) -> Augmenter:
        return augmenter_for(self.settings.augment, self.input_shape)

    def network(self, loss: Loss) -> Network:
        settings, objective = self.settings, loss.objective
        network = Network(
            self.name, self.output.tensor, self.variables, objective, settings.update_rule(), settings.clip
        )
        if not settings.augment:
            return network
        replacements, mixed = augmented(
            self.augmenter(),
            next(each for each in ancestry([objective.loss]) if each.op == Input("inputs")),
            InputScaling(self.input_mean.tensor, self.input_std.tensor),
            objective,
            is_map=len(self.output_shape) == len(self.input_shape) > 1,
            interpolates=loss.form is not Form.CLASSES and loss.ignore is None,
        )
        return replace(network, augmented=replacements, mixed=mixed)


def read_model(
    path: str | os.PathLike[str], *, lets: Mapping[str, object] = _NONE, overrides: Mapping[str, object] = _NONE
) -> Definition:
    with reported_as(f"cannot read the model {path}", ValueError), Path(path).open("rb") as file:
        content = file.read(limits.FILE_BYTES + 1)
    text = content.decode(json.detect_encoding(content), errors="replace")  # UTF-8, -16 or -32
    _check_length(len(content), Source(text, str(path)))
    return parse_model(text, path, lets=lets, overrides=overrides)


def parse_model(
    text: str,
    path: str | os.PathLike[str],
    *,
    lets: Mapping[str, object] = _NONE,
    overrides: Mapping[str, object] = _NONE,
) -> Definition:
    """`lets` and `overrides` replace the file's `let`s and settings, by Python values or by text in the language.

    Paths and columns need no quotes. Commas separate columns, and semicolons separate augmentations or losses.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    source = Source(text, str(path))
    _check_length(len(text), source)
    with _gc_paused():
        statements = parse(source)
        expand = partial(Expansion, statements, _let_expressions(statements, lets), Span(source, 0, 0, 1))
        model = expand()
        lines, settings = _settings(model, overrides, Path(path).parent)
        if masks := augmenter_for(settings.augment, next(iter(model.layers.values())).shape).masks:
            if not any(layer.output.front_end for layer in model.layers.values()):
                with lines[f"augment {masks[0][0]}_mask"].located():
                    raise StatementError("this masks features of sound", "add a `melspectrogram`, or use `cutout`")
            model = (expand := partial(expand, masks=masks))()  # again, as those layers apply the masks
            lines, settings = _settings(model, overrides, Path(path).parent)
        if settings.freeze:  # expands again, as a frozen batch norm has a different graph
            with lines["freeze"].located():
                model = expand(_frozen_layers(model.layers, settings.freeze.until))
            lines, settings = _settings(model, overrides, Path(path).parent)
    plain = {name: convert(overrides[name]) for name, convert in _PLAIN_OVERRIDES.items() if name in overrides}
    settings = replace(settings, **plain)
    model.context.init = settings.init
    model.context.input_mean, model.context.input_std = settings.normalize.mean, settings.normalize.std
    autos = (each.name.text for each in statements if isinstance(each, Let) and each.is_auto)
    auto_lets = tuple(name for name in autos if name not in lets)
    definition = Definition(Path(path), text, tuple(model.layers.values()), model.output, settings, auto_lets)
    if settings.tta:
        with lines["tta"].located():
            definition = _with_tta(definition)
    for count, line in enumerate(line for name, line in lines.items() if name.split()[0] == "loss"):
        assert settings.loss
        so_far = replace(settings, loss=replace(settings.loss, others=settings.loss.others[:count]))
        with line.located():
            replace(definition, settings=so_far).loss_for(None)  # raises if this loss does not fit
    return definition


def _with_tta(definition: Definition) -> Definition:
    output, scores = (
        definition.output,
        next(each.output for each in definition.layers if each.name == definition.scores_layer),
    )
    if scores.activation:
        message = f"`tta` averages in front of the `{scores.activation}`, but other layers follow it"
        raise StatementError(message, "make it the last layer")
    shape = definition.input_shape
    averaged = averaged_over(mirrorings(definition.settings.tta, shape), scores, len(shape) - 1)
    tensor = copies_reading([output.tensor], {scores.tensor: averaged})[output.tensor]
    logits = output.pre_activation and Value(averaged, scores.shape, scores.name)
    return replace(definition, output=Value(tensor, output.shape, output.name, output.activation, logits))


def _settings(model: Expansion, overrides: Mapping[str, object], folder: Path) -> tuple[dict[str, BoundCall], Settings]:
    lines = bind_settings(model.scope, model.train.body if model.train else ())
    lines = {name: line for name, line in lines.items() if name.split()[0] not in overrides}
    lines |= bind_settings(model.scope, list(_option_lines(overrides)))
    return lines, settings_of(lines, folder, next(iter(model.layers.values())).shape)


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Parsing makes many objects that all survive. Scanning them for garbage would double a large model's time."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _check_length(length: int, source: Source) -> None:
    if length > limits.FILE_BYTES:
        message = f"the file is past the limit of {limits.FILE_BYTES:,} bytes"
        raise ModelError(Span(source, 0, 0, 1), message, "a model file is a short text: is this the right file?")


def _frozen_layers(layers: Mapping[str, Layer], until: str | None) -> list[str]:
    names = list(layers)
    trainable = [name for name in names if any(each.kind is Kind.TRAINABLE for each in layers[name].variables)]
    if until is None:
        return trainable[:-1]
    ends = [place for place, name in enumerate(names) if f"{name}.".startswith(f"{until}.")]
    if not ends:
        hint = nearest(until, names) or "label the last layer to freeze, as in `features: relu`"
        raise StatementError(f"there is no label or layer `{printable(until)}`", hint, "until")
    return [name for name in trainable if names.index(name) <= ends[-1]]


def _items(value: object) -> tuple[str, ...]:
    given = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    return tuple(str(item).strip().strip('"') for item in given)


def _columns(value: object) -> tuple[str | int, ...]:
    return tuple(int(text) if text.removeprefix("-").isdecimal() else text for text in _items(value) if text)


# Overrides whose text is taken as it is, without parsing.
_PLAIN_OVERRIDES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("data", "validation"), lambda source: source),
    **dict.fromkeys(("label", "drop", "features"), _columns),
    "weights": lambda place: weights_source(str(place)) or Path(str(place)),
    "group": lambda by: int(by) if str(by).removeprefix("-").isdecimal() else str(by).strip('"'),
    "class_names": _items,
}


def _option_lines(overrides: Mapping[str, object]) -> Iterator[Statement]:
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
    statements = parse(source)
    if len(statements) != 1:
        raise ModelError(Span(source, 0, len(source.text), 1), "this is more than one value", "give each by itself")
    return statements[0]


def _let_expressions(statements: tuple[Statement, ...], lets: Mapping[str, object]) -> dict[str, Expression]:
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

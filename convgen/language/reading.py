"""Reads and checks a model file, with the options that override it."""

import gc
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

from convgen.errors import Error, reported_as
from convgen.graph.named import SOLE
from convgen.graph.network import Kind
from convgen.graph.tensor import copies_reading
from convgen.language import limits
from convgen.language.binding import BoundCall
from convgen.language.coordinates import check_coordinates
from convgen.language.definition import Definition
from convgen.language.expansion import Expansion, Layer
from convgen.language.overrides import let_expressions, option_lines, plain_settings
from convgen.language.settings import Settings, main_shape
from convgen.language.source import ModelError, Source, Span, nearest, printable
from convgen.language.syntax import Let
from convgen.language.train_section import bind_settings, settings_of
from convgen.language.trees import tree_of
from convgen.layers.arguments import StatementError, alternatives
from convgen.layers.augmenter import augmenter_for
from convgen.layers.context import Value
from convgen.layers.ensembling import Ensemble, averaged_over

_NONE: Mapping[str, object] = MappingProxyType({})
_Value = TypeVar("_Value")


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
        statements = tree_of(source)
        expand = partial(Expansion, statements, let_expressions(statements, lets), Span(source, 0, 0, 1))
        model = expand()
        if len(model.inputs) > 1:
            expand = partial(expand, has_several_inputs=True)
            model = expand()
        lines, settings = _settings(model, overrides, Path(path).parent)
        if masks := augmenter_for(settings.augment, main_shape(each.shape for each in model.inputs.values())).masks:
            if not any(layer.output.front_end for layer in model.layers.values()):
                with lines[f"augment {masks[0][0]}_mask"].located():
                    raise StatementError("this masks features of sound", "add a `melspectrogram`, or use `cutout`")
            model = (expand := partial(expand, masks=masks))()  # again, as those layers apply the masks
            lines, settings = _settings(model, overrides, Path(path).parent)
        if settings.freeze:  # expands again, as a frozen batch norm has a different graph
            with lines["freeze"].located():
                model = expand(_frozen_layers(model, settings.freeze.until))
            lines, settings = _settings(model, overrides, Path(path).parent)
    settings = replace(settings, **plain_settings(overrides))
    model.context.init = settings.init
    inputs, outputs = _unless_sole(model.inputs), _unless_sole(model.outputs)
    for name, layer in inputs.items():
        scaling = settings.of(name).normalize
        model.context.scalings[layer.name] = scaling.mean, scaling.std
    autos = (each.name.text for each in statements if isinstance(each, Let) and each.is_auto)
    auto_lets = tuple(name for name in autos if name not in lets)
    labels = [next(iter(side)) * (len(side) == 1) for side in (model.inputs, model.outputs)]
    labels[0] *= model.scope.meaning(labels[0]) is not None  # an input with no label has only a number
    definition = Definition(
        Path(path), text, tuple(model.layers.values()), inputs, outputs, settings, auto_lets, *labels
    )
    check_coordinates(definition, lines)
    if settings.tta:
        with lines["tta"].located():
            definition = _with_tta(definition, settings.tta)
    _check_losses(definition, [line for name, line in lines.items() if name.split()[0] == "loss"])
    if settings.monitor:
        with lines["monitor"].located():
            _check_monitor(definition, settings.monitor)
    return definition


def _unless_sole(side: dict[str, _Value]) -> dict[str, _Value]:
    return side if len(side) > 1 else {SOLE: next(iter(side.values()))}


def _check_losses(definition: Definition, lines: list[BoundCall]) -> None:
    if not (loss := definition.settings.loss):
        return
    for count, (line, term) in enumerate(zip(lines, loss.terms, strict=True)):
        so_far = replace(definition.settings, loss=replace(loss, others=loss.others[:count]))
        with line.located():
            replace(definition, settings=so_far).loss_of(term.on, None)  # raises if this loss does not fit
    if not any(term.weight for term in loss.terms) and all(map(loss.of, definition.required_outputs)):
        with lines[-1].located():
            raise StatementError("with `weight=0` on every loss, nothing would be learnt", "give one a weight above 0")


def _check_monitor(definition: Definition, monitor: str) -> None:
    if monitor not in (names := definition.metrics):
        hint = nearest(monitor, names) or f"write {alternatives(names)}"
        raise StatementError(f"the model has no metric `{printable(monitor)}`", hint, "metric")


def _with_tta(definition: Definition, tta: Ensemble) -> Definition:
    layers, shape = definition.layers_by_name, main_shape(definition.input_shapes.values())
    scores = [layers[definition.of(name).scores_layer].output for name in definition.outputs]
    if squashed := next((each.activation for each in scores if each.activation), None):
        message = f"`tta` averages in front of the `{squashed}`, but other layers follow it"
        raise StatementError(message, "make it the last layer")
    flipped = [definition.raw_input(name) for name, own in definition.input_shapes.items() if len(own) == len(shape)]
    means = averaged_over(tta.views(shape), flipped, scores, len(shape) - 1)
    outputs = {}
    for (name, output), own, averaged in zip(definition.outputs.items(), scores, means, strict=True):
        tensor = copies_reading([output.tensor], {own.tensor: averaged})[output.tensor]
        logits = output.pre_activation and Value(averaged, own.shape, own.name)
        outputs[name] = Value(tensor, output.shape, output.name, output.activation, logits)
    return replace(definition, outputs=outputs)


def _settings(model: Expansion, overrides: Mapping[str, object], folder: Path) -> tuple[dict[str, BoundCall], Settings]:
    names = {"input": [*model.inputs], "output": [*model.outputs]}
    lines = bind_settings(model.scope, model.train.body if model.train else (), names)
    lines = {name: line for name, line in lines.items() if " on=" in name or name.split()[0] not in overrides}
    lines |= bind_settings(model.scope, list(option_lines(overrides)), names)
    for name, side in (("features", "input"), ("label", "output"), ("class_names", "output")):
        if name in overrides and len(names[side]) > 1:
            raise Error(f"the model has several {side}s, so give `{name} ... on=NAME` in its train section")
    shapes = {name: layer.shape for name, layer in _unless_sole(model.inputs).items()}
    return lines, settings_of(lines, folder, shapes)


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


def _frozen_layers(model: Expansion, until: str | None) -> list[str]:
    layers, names = model.layers, list(model.layers)
    trainable = [name for name in names if any(each.kind is Kind.TRAINABLE for each in layers[name].variables)]
    if until is None:
        last = {_last_of(trainable, layers, output.name) for output in model.outputs.values()}
        return [name for name in trainable if name not in last] if len(model.outputs) > 1 else trainable[:-1]
    ends = [place for place, name in enumerate(names) if f"{name}.".startswith(f"{until}.")]
    if not ends:
        hint = nearest(until, names) or "label the last layer to freeze, as in `features: relu`"
        raise StatementError(f"there is no label or layer `{printable(until)}`", hint, "until")
    return [name for name in trainable if names.index(name) <= ends[-1]]


def _last_of(trainable: list[str], layers: dict[str, Layer], end: str) -> str | None:
    """The last layer with weights on the way to `end`."""
    needed = {end}
    for layer in reversed(layers.values()):
        if layer.name in needed:
            if (layer.owner or layer.name) in trainable:
                return layer.owner or layer.name
            needed.update(layer.inputs)
    return None

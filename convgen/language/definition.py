"""A model file, read and checked: all that the rest of convgen needs from it."""

import gc
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from convgen.errors import Error
from convgen.graph.network import Network, Variable
from convgen.graph.tensor import Origin
from convgen.language import limits
from convgen.language.binding import Bound
from convgen.language.expansion import Expansion, Layer
from convgen.language.parser import parse
from convgen.language.settings import Settings, bound_lines, settings_of
from convgen.language.source import ModelError, Source, Span, nearest, printable
from convgen.language.syntax import Formula, Let, Statement
from convgen.layers import LOSSES
from convgen.layers.arguments import written
from convgen.layers.losses import Loss, default_loss, looks_like_classifier
from convgen.layers.signature import Call
from convgen.layers.site import Shared, Site, Value

_NONE: Mapping[str, object] = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class Definition:
    path: Path
    text: str = field(repr=False)
    layers: tuple[Layer, ...] = field(repr=False)
    output: Value  # the last layer's, unless a `from` follows it
    settings: Settings

    @property
    def name(self) -> str:
        """It also names folders and files."""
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

    def loss_for(self, class_labels: bool | None) -> Loss:
        """The file's loss, or the default for such targets. With None, no data has been seen, and it guesses."""
        call = self.settings.loss
        if class_labels is None:
            class_labels = call is None and looks_like_classifier(self.output)
        call = call or Call.with_defaults(LOSSES[default_loss(self.output, class_labels)])
        loss: Loss = call(Site(Origin("loss", call.name, kind="loss"), Shared()), self.output, class_labels)
        return replace(loss, name=call.name, arguments=call.arguments)

    def network(self, loss: Loss) -> Network:
        settings = self.settings
        return Network(
            self.name, self.output.tensor, self.variables, loss.objective, settings.optimizer(), settings.clip
        )


def read_model(
    path: str | os.PathLike[str], *, lets: Mapping[str, object] = _NONE, overrides: Mapping[str, object] = _NONE
) -> Definition:
    try:
        with Path(path).open("rb") as file:
            content = file.read(limits.FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read the model {path}: {getattr(error, 'strerror', error)}") from None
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

    As an exception, an override of `data` or `validation` is taken as it is: it needs no quotes.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    source = Source(text, str(path))
    _check_length(len(text), source)
    with _collector_paused():
        statements = parse(source)
        model = Expansion(statements, _let_formulas(statements, lets), Span(source, 0, 0, 1))
    layers = tuple(model.layers.values())

    places = {name: value for name, value in overrides.items() if name in ("data", "validation")}
    lines = bound_lines(model.scope, model.train.body if model.train else ())
    lines |= bound_lines(model.scope, [_option(name, value) for name, value in overrides.items() if name not in places])
    settings = settings_of(lines, Path(path).parent, input_channels=layers[0].shape[0])
    settings = replace(settings, **places)  # type: ignore[arg-type]
    model.shared.init = settings.init
    model.shared.input_mean, model.shared.input_std = settings.normalize.mean, settings.normalize.std
    return _with_usable_loss(Definition(Path(path), text, layers, model.output, settings), lines.get("loss"))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes many objects that all stay. Searching them for garbage would double the time for a large model."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _with_usable_loss(definition: Definition, line: Bound | None) -> Definition:
    if line:
        with line.located():
            definition.loss_for(None)
    return definition


def _check_length(length: int, source: Source) -> None:
    if length > limits.FILE_BYTES:
        message = f"the file is past the limit of {limits.FILE_BYTES:,} bytes"
        raise ModelError(Span(source, 0, 0, 1), message, "a model file is a short text: is this the right file?")


def _option(start: str, value: object) -> Statement:
    """A value from outside the file is written out as a line of it, and so gets the same checks."""
    plain = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    source = Source(f"{start} {written(plain)}")
    statements = parse(source)
    if len(statements) != 1:
        raise ModelError(Span(source, 0, len(source.text), 1), "this is more than one value", "give each by itself")
    return statements[0]


def _let_formulas(statements: tuple[Statement, ...], lets: Mapping[str, object]) -> dict[str, Formula]:
    known = [statement.name.text for statement in statements if isinstance(statement, Let)]
    formulas = {}
    for name, value in lets.items():
        if name not in known:
            others = f"it has {', '.join(known)}" if known else "it has none"
            raise Error(f"the model has no `let {name}` to set: {nearest(name, known) or others}")
        statement = _option(f"let {name} =", value)
        assert isinstance(statement, Let)
        formulas[name] = statement.value
    return formulas

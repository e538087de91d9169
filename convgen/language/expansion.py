"""Runs a file's statements: blocks and repeats unfold into a flat list of layers."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from convgen.graph.network import Variable
from convgen.graph.tensor import Origin
from convgen.language import limits
from convgen.language.binding import bind, checked, matched
from convgen.language.scope import Closure, Progress, Scope, described
from convgen.language.source import ModelError, Span, nearest
from convgen.language.syntax import (
    KEYWORDS,
    Block,
    CallStatement,
    Expression,
    From,
    Labelled,
    Let,
    Repeat,
    Statement,
    Train,
)
from convgen.layers import LAYERS
from convgen.layers.arguments import ArgType, StatementError, Symbol, format_shape, integer
from convgen.layers.context import LABEL, AxisGeometry, LayerContext, ModelContext, Value
from convgen.layers.signature import REQUIRED, Parameter, Signature

_ROUNDS = ArgType(f"a whole number from 0 to the limit of {limits.STEPS:,}", integer(0, limits.STEPS))
_ANYTHING = ArgType("any value")
_SHAPES_SHOWN = 8
_FIRST = "begin with the shape of one sample, as in `input 3x32x32`"


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer of the expanded model. In `arguments`, a label is the `Value` of the layer that it names."""

    name: str
    kind: str
    arguments: Mapping[str, Any]
    inputs: tuple[str, ...]  # the layers that it reads, the current one first
    output: Value
    variables: tuple[Variable, ...]
    geometry: tuple[AxisGeometry, ...]
    span: Span

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output.shape


@dataclass
class _Names:
    """Names the layers of the file, or of one use of a block. A label does not shift the others' numbers."""

    prefix: str
    taken: set[str]
    counts: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(prefix: str, body: Sequence[Statement]) -> "_Names":
        return _Names(prefix, {statement.label.text for statement in body if isinstance(statement, Labelled)})

    def fresh(self, kind: str, label: str | None, repeated: bool) -> str:
        if label and label != kind:
            self.counts[kind] += 1
        if label and not repeated:
            return self.prefix + label
        stem = label or kind
        self.counts[stem] += 1
        while (name := f"{stem}{self.counts[stem]}") in self.taken:
            self.counts[stem] += 1
        self.taken.add(name)
        return self.prefix + name


@dataclass(frozen=True)
class _Place:
    scope: Scope
    names: _Names
    depth: int = 0
    repeated: bool = False


class Expansion:
    """`lets` replaces the formulas of the file's outermost `let`s. `frozen` names layers."""

    def __init__(
        self, statements: Sequence[Statement], lets: Mapping[str, Expression], start: Span, frozen: Container[str] = ()
    ) -> None:
        self.layers: dict[str, Layer] = {}
        self.shared = ModelContext()
        self.train: Train | None = None
        self._progress = Progress()
        self.scope = Scope(self._progress)
        self._lets, self._frozen = lets, frozen
        self._running: list[tuple[Closure, dict[str, object]]] = []
        self._run(statements, _Place(self.scope, _Names.of("", statements)))
        _check_unused_code(statements, self.scope)
        if self._progress.current is None:
            raise ModelError(start, "the model has no layers", _FIRST)
        self.output = self._progress.current

    def _run(self, body: Sequence[Statement], place: _Place) -> None:
        scope = place.scope
        for statement in body:
            self._progress.spend(1, statement.span)
            if isinstance(statement, Block):  # it may be used above its definition
                scope.define(statement.name, Closure(statement, scope))
        for statement in body:
            match statement:
                case Let(_, name, value):
                    scope.define(name, scope.evaluate(value if place.depth else self._lets.get(name.text, value)))
                case Train(span) if place.depth or self.train:
                    raise ModelError(span, "this `train` section is out of place", "keep one, outside all braces")
                case Train():
                    self.train = statement
                case Labelled(span, label, step):
                    self._step(step, place, label.text)
                    scope.define(label, self._current(span))
                case CallStatement() | From() | Repeat():
                    self._step(statement, place, None)

    def _current(self, span: Span) -> Value:
        if self._progress.current is None:
            raise ModelError(span, "the first layer must be `input`", _FIRST)
        return self._progress.current

    def _step(self, step: CallStatement | From | Repeat, place: _Place, label: str | None) -> None:
        if isinstance(step, From):
            self._progress.current = checked(place.scope, step.label, "from", LABEL, "from label")
        elif isinstance(step, Repeat):
            self._repeat(step, place)
        elif isinstance(callee := _callee(step, place.scope), Closure):
            self._block(step, callee, place, place.names.fresh(callee.block.name.text, label, place.repeated))
        else:
            self._layer(step, callee, place.scope, place.names.fresh(callee.name, label, place.repeated))

    def _repeat(self, repeat: Repeat, place: _Place) -> None:
        for number in range(checked(place.scope, repeat.rounds, "repeat", _ROUNDS, "repeat n as i { ... }")):
            scope = place.scope.child(place.scope.block_input)
            with self._inside(repeat.span, place, f"in round {number + 1} of the `repeat`"):
                if repeat.counter:
                    scope.define(repeat.counter, number)
                self._run(repeat.body, _Place(scope, place.names, place.depth + 1, repeated=True))

    def _block(self, use: CallStatement, closure: Closure, place: _Place, name: str) -> None:
        block = closure.block
        self._progress.spend(len(block.parameters) + len(block.body), use.span)
        parameters = [Parameter(key.text, _ANYTHING, d.span.text if d else REQUIRED) for key, d in block.parameters]
        given = matched(use, block.name.text, parameters)
        values = {key: place.scope.evaluate(argument.value) for key, (argument,) in given.items()}
        if any(running is closure and others == values for running, others in self._running):
            message = f"the block `{block.name.text}` calls itself, so it would never end"
            raise ModelError(use.span, message, "use `repeat` to apply it several times")
        scope = closure.scope.child(self._progress.current)
        self._running.append((closure, values))
        with self._inside(use.span, place, f"in `{use.text}`, called"):
            for key, default in block.parameters:
                scope.define(key, scope.evaluate(default) if default and key.text not in values else values[key.text])
            self._run(block.body, _Place(scope, _Names.of(f"{name}.", block.body), place.depth + 1))
        self._running.pop()

    @contextmanager
    def _inside(self, span: Span, place: _Place, note: str) -> Iterator[None]:
        self._progress.spend(1, span)
        if place.depth >= limits.NESTING:
            message = f"blocks and repeats nest past the limit of {limits.NESTING} levels"
            raise ModelError(span, message, "look for a block that calls itself")
        try:
            yield
        except ModelError as error:
            error.notes.append(f"{note} at {span}")
            raise

    def _layer(self, use: CallStatement, signature: Signature, scope: Scope, name: str) -> None:
        if len(self.layers) == limits.LAYERS:
            message = f"the model is past the limit of {limits.LAYERS:,} layers"
            raise ModelError(use.span, message, "check the counts of the `repeat`s")
        is_input = signature.name == "input"
        if is_input and self.layers:
            raise ModelError(use.span, "a model has only one `input`", "label the first, and return to it with `from`")
        sources = () if is_input else (self._current(use.span),)
        bound = bind(scope, use, signature)
        if name in self._frozen:
            bound = replace(bound, call=replace(bound.call, arguments={**bound.call.arguments, "frozen": True}))
        # The input's variables keep their names whatever its label is.
        ctx = LayerContext(
            Origin("input" if is_input else name, use.text, use.span.line, kind=signature.name), self.shared
        )
        try:
            output = replace(bound.call(ctx, *sources), name=ctx.origin.name)
        except StatementError as cause:
            error = bound.error(cause)
            if cause.about_shape and sources:
                error.notes.append(self._shapes_up_to(sources[0]))
            raise error from None
        arguments = bound.call.arguments
        merged = (value for parameter in signature.parameters if parameter.many for value in arguments[parameter.name])
        inputs = tuple(value.name for value in (*sources, *merged))
        self.layers[output.name] = Layer(
            output.name, signature.name, arguments, inputs, output, tuple(ctx.variables), ctx.geometry, use.span
        )
        self._progress.current = output

    def _shapes_up_to(self, value: Value) -> str:
        """Each change of shape on the way from the input."""
        layer, changes = self.layers[value.name], []
        while layer.inputs:
            previous = self.layers[layer.inputs[0]]
            if layer.shape != previous.shape:
                changes.append(f"{format_shape(layer.shape)} ({layer.name}, line {layer.span.line})")
            layer = previous
        if len(changes) > _SHAPES_SHOWN:
            changes[_SHAPES_SHOWN:] = ["..."]
        return "the shapes so far: " + " -> ".join([f"{format_shape(layer.shape)} (input)", *reversed(changes)])


def _nested(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield (step := statement.step if isinstance(statement, Labelled) else statement)
        if isinstance(step, Block | Repeat):
            yield from _nested(step.body)


def _check_unused_code(statements: Sequence[Statement], scope: Scope) -> None:
    """A block that nothing calls, or a `repeat 0`, never runs. A name that the file defines nowhere is still a typo."""
    everything = list(_nested(statements))
    names = [each.name for each in everything if isinstance(each, Let | Block)]
    names += [name for each in everything if isinstance(each, Block) for name, _ in each.parameters]
    defined = {name.text.lower() for name in names}
    for statement in everything:
        if isinstance(statement, CallStatement) and statement.name.text.lower() not in defined:
            _callee(statement, scope)


def _callee(use: CallStatement, scope: Scope) -> Closure | Signature:
    """A `let` or a block's argument may stand for a layer or a block."""
    meaning = scope.meaning(use.name.text)
    word = Symbol(use.name.text, meaning) if meaning is None or isinstance(meaning, Closure | Value) else meaning
    if isinstance(word, Symbol):
        if isinstance(word.meaning, Closure):
            return word.meaning
        if word.text.lower() in LAYERS:
            return LAYERS[word.text.lower()]
        if word.meaning is None:
            hint = nearest(word.text, [*LAYERS, *scope.visible(Closure, Symbol), *KEYWORDS[:6]])
            fallback = f"training settings go in `train {{ ... }}`, and the layers are {', '.join(LAYERS)}"
            raise ModelError(use.name.span, f"unknown layer `{word}`", hint or fallback)
    hint = f"continue from it with `from {use.name.text}`" if isinstance(word, Symbol) else "start with a layer's name"
    raise ModelError(use.name.span, f"`{use.name.text}` is {described(word)}, not a layer", hint)

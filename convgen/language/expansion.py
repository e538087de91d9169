"""Expands a file's statements: blocks and repeats unroll into a flat list of layers."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from convgen.graph.named import SOLE
from convgen.graph.network import Variable
from convgen.graph.tensor import Origin
from convgen.language import limits, syntax
from convgen.language.binding import bind, checked_value, match_arguments, without_option
from convgen.language.outputs import OUTPUT, check_name, output_name
from convgen.language.scope import Closure, ExpansionState, Scope, described, misplaced_auto
from convgen.language.source import ModelError, Span, nearest
from convgen.language.syntax import Block, CallStatement, Expression, From, Labelled, Let, Repeat, Statement, Train
from convgen.layers import LAYERS
from convgen.layers.arguments import ArgType, StatementError, Symbol, format_shape, integer, number
from convgen.layers.context import LABEL, AxisGeometry, LayerContext, Mask, ModelContext, Value
from convgen.layers.signature import REQUIRED, Parameter, Signature

_COUNT = ArgType(f"a whole number from 0 to the limit of {limits.WORK:,}", integer(0, limits.WORK))
_ANYTHING = ArgType("any value")
_RATE_SCALE = ArgType("a number from 0 up", number(lambda value: value >= 0))
_SHAPES_SHOWN = 8
_INPUT_HINT = "begin with the shape of one sample, as in `input 3x32x32`"


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer of the expanded model. In `arguments`, a label is the `Value` of the layer that it names."""

    name: str
    kind: str
    arguments: Mapping[str, Any]
    inputs: tuple[str, ...]  # the layers that it reads; the current one first, except in a `map`
    output: Value
    variables: tuple[Variable, ...]
    geometry: tuple[AxisGeometry, ...]
    span: Span
    owner: str | None = None  # in a shared block, the earlier layer whose variables it uses

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output.shape


@dataclass
class _Names:
    """Names the layers of the file, or of one call of a block. Labelling a layer does not renumber the others."""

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
class _Frame:
    scope: Scope
    names: _Names
    depth: int = 0
    repeated: bool = False
    rate_scale: float = 1
    sharing: tuple[Closure, str] | None = None  # the innermost shared block, and the name of this use


class Expansion:
    """`lets` overrides the file's top-level `let`s. `frozen` has the names of the layers to freeze.

    A sole input is called `input` whatever its label is, so a model with several must be expanded again as such.
    """

    def __init__(
        self,
        statements: Sequence[Statement],
        lets: Mapping[str, Expression],
        start: Span,
        frozen: Container[str] = (),
        masks: Sequence[Mask] = (),
        *,
        has_several_inputs: bool = False,
    ) -> None:
        self.layers: dict[str, Layer] = {}
        self.inputs: dict[str, Layer] = {}  # by their labels
        self.outputs: dict[str, Value] = {}
        self.context = ModelContext(masks=tuple(masks), has_several_inputs=has_several_inputs)
        self._spans: dict[str, Span] = {}  # of the names of outputs, and of several inputs
        self._labelled: set[str] = set()
        self.train: Train | None = None
        self._state = ExpansionState()
        self.scope = Scope(self._state)
        self._lets, self._frozen = lets, frozen
        self._call_stack: list[tuple[Closure, dict[str, object]]] = []
        self._owners: dict[tuple[Closure, str], str] = {}  # by the shared block, and the layer's name within it
        self._run(statements, _Frame(self.scope, _Names.of("", statements)))
        _check_unused_code(statements, self.scope)
        if self._state.current is None:
            raise ModelError(start, "the model has no layers", _INPUT_HINT)
        self._check_ends(self._state.current)
        self.outputs = self.outputs or {SOLE: self._state.current}

    def _check_ends(self, last: Value) -> None:
        ends = {each.name for each in self.outputs.values()} or {last.name}
        if last.name not in ends and last.name not in self._labelled:
            message = "the last layer gives no output, as other branches end in `output`"
            raise ModelError(self.layers[last.name].span, message, "name it too: `output NAME`")
        for layer in reversed(self.layers.values()):
            ends.update(layer.inputs if layer.name in ends else ())
        for name, layer in self.inputs.items():
            if layer.name not in ends:
                hint = "label it, and join its branch with `concat`, `add` or `map`; `from` returns to an earlier label"
                raise ModelError(layer.span, f"no output depends on the input `{name}`", hint)

    def _claim(self, name: str, span: Span) -> str:
        check_name(name, span, self._spans)
        self._spans[name] = span
        return name

    def _run(self, body: Sequence[Statement], frame: _Frame) -> None:
        scope = frame.scope
        for statement in body:
            self._state.count_work(1, statement.span)
            if isinstance(statement, Block):  # hoisted, so that it can be called above its definition
                scope.define(statement.name, Closure(statement, scope))
        for statement in body:
            match statement:
                case Let(span, is_auto=True) if frame.depth:
                    raise misplaced_auto(span)
                case Let(_, name, value):
                    scope.define(name, scope.evaluate(value if frame.depth else self._lets.get(name.text, value)))
                case Train(span) if frame.depth or self.train:
                    raise ModelError(span, "this `train` section is out of place", "keep one, outside all braces")
                case Train():
                    self.train = statement
                case Labelled(span, label, inner):
                    self._apply(inner, frame, label.text)
                    scope.define(label, self._current(span))
                    self._labelled.add(self._current(span).name)
                case CallStatement() | From() | Repeat():
                    self._apply(statement, frame, None)

    def _current(self, span: Span) -> Value:
        if self._state.current is None:
            raise ModelError(span, "the first layer must be `input`", _INPUT_HINT)
        return self._state.current

    def _apply(self, action: CallStatement | From | Repeat, frame: _Frame, label: str | None) -> None:
        if isinstance(action, From):
            self._state.current = checked_value(frame.scope, action.label, "from", LABEL, "from label")
        elif isinstance(action, Repeat):
            self._repeat(action, frame)
        elif _is_output(action, frame.scope):
            self.outputs[self._claim(output_name(action, frame.scope), action.span)] = self._current(action.span)
        else:
            callee = _callee(action, frame.scope)
            call, frame = _with_rate_scale(action, callee, frame)
            if isinstance(callee, Closure):
                self._block(call, callee, frame, frame.names.fresh(callee.block.name.text, label, frame.repeated))
            else:
                self._layer(call, callee, frame, frame.names.fresh(callee.name, label, frame.repeated))
                layer = self.layers[self._current(call.span).name]
                if call is not action and not (layer.variables or layer.owner):
                    raise ModelError(action.span, f"this `{callee.name}` has no weights", "leave out `lr_scale`")

    def _repeat(self, repeat: Repeat, frame: _Frame) -> None:
        for count in range(checked_value(frame.scope, repeat.count, "repeat", _COUNT, "repeat n as i { ... }")):
            scope = frame.scope.child(frame.scope.block_input)
            with self._inside(repeat.span, frame, f"in iteration {count + 1} of the `repeat`"):
                if repeat.counter:
                    scope.define(repeat.counter, count)
                self._run(repeat.body, replace(frame, scope=scope, depth=frame.depth + 1, repeated=True))

    def _block(self, call: CallStatement, closure: Closure, frame: _Frame, name: str) -> None:
        block = closure.block
        self._state.count_work(len(block.parameters) + len(block.body), call.span)
        parameters = [Parameter(key.text, _ANYTHING, d.span.text if d else REQUIRED) for key, d in block.parameters]
        given = match_arguments(call, block.name.text, parameters)
        values = {key: frame.scope.evaluate(argument.value) for key, (argument,) in given.items()}
        if any(running is closure and others == values for running, others in self._call_stack):
            message = f"the block `{block.name.text}` calls itself, so it would never end"
            raise ModelError(call.span, message, "use `repeat` to apply it several times")
        scope = closure.scope.child(self._state.current)
        self._call_stack.append((closure, values))
        with self._inside(call.span, frame, f"in `{call.text}`, called"):
            for key, default in block.parameters:
                scope.define(key, scope.evaluate(default) if default and key.text not in values else values[key.text])
            names = _Names.of(f"{name}.", block.body)
            frame = replace(frame, sharing=(closure, name)) if block.is_shared else frame
            self._run(block.body, replace(frame, scope=scope, names=names, depth=frame.depth + 1, repeated=False))
        self._call_stack.pop()

    @contextmanager
    def _inside(self, span: Span, frame: _Frame, note: str) -> Iterator[None]:
        self._state.count_work(1, span)
        if frame.depth >= limits.NESTING:
            message = f"blocks and repeats nest past the limit of {limits.NESTING} levels"
            raise ModelError(span, message, "look for a block that calls itself")
        try:
            yield
        except ModelError as error:
            error.notes.append(f"{note} at {span}")
            raise

    def _layer(self, call: CallStatement, signature: Signature, frame: _Frame, name: str) -> None:
        if len(self.layers) == limits.LAYERS:
            message = f"the model is past the limit of {limits.LAYERS:,} layers"
            raise ModelError(call.span, message, "check the counts of the `repeat`s")
        is_input = signature.name == "input"
        is_sole_input = is_input and not self.inputs and not self.context.has_several_inputs
        if is_input and self.context.has_several_inputs:
            self._claim(name, call.span)
        sources = () if is_input else (self._current(call.span),)
        bound = bind(frame.scope, call, signature)
        key = (frame.sharing[0], name.removeprefix(frame.sharing[1])) if frame.sharing and not is_input else None
        owner = self.layers[self._owners[key]] if key in self._owners else None
        if owner and (owner.kind != signature.name or owner.variables[0].rate_scale != frame.rate_scale):
            message = f"this layer shares the weights of {owner.name}, which is of another kind or `lr_scale`"
            raise ModelError(call.span, message, "give every use of a shared block the same arguments")
        if (owner.name if owner else name) in self._frozen:
            bound = replace(bound, call=replace(bound.call, arguments={**bound.call.arguments, "frozen": True}))
        origin = Origin("input" if is_sole_input else name, call.text, call.span.line, kind=signature.name)
        shared = {each.name.removeprefix(f"{owner.name}."): each for each in owner.variables} if owner else None
        ctx = LayerContext(origin, self.context, shared=shared)
        try:
            output = replace(bound.call(ctx, *sources), name=ctx.origin.name)
        except StatementError as cause:
            error = bound.error(cause)
            if cause.about_shape and sources:
                error.notes.append(self._shapes_up_to(sources[0]))
            raise error from None
        arguments = bound.call.arguments
        merged = (value for each in signature.parameters if each.variadic for value in arguments[each.name])
        inputs = tuple(value.name for value in ctx.operands or (*sources, *merged))
        variables = tuple(replace(each, rate_scale=frame.rate_scale) for each in ctx.variables)
        if owner:  # a batch norm's statistics have moved once more
            if len(variables) != len(owner.variables):
                message = f"this layer lacks some of the weights that it shares with {owner.name}"
                raise ModelError(call.span, message, "give every use of a shared block the same arguments")
            self.layers[owner.name], variables = replace(owner, variables=variables), ()
        elif key and variables:
            self._owners[key] = name
        layer = Layer(origin.name, origin.kind, arguments, inputs, output, variables, ctx.geometry, call.span)
        self.layers[layer.name] = replace(layer, owner=owner.name) if owner else layer
        self.inputs |= {name: layer} if is_input else {}
        self._state.current = output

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
        return "the shapes so far: " + " -> ".join([f"{format_shape(layer.shape)} ({layer.name})", *reversed(changes)])


def _with_rate_scale(call: CallStatement, callee: Closure | Signature, frame: _Frame) -> tuple[CallStatement, _Frame]:
    """Moves a call's `lr_scale=` to the frame, unless it is a block's own parameter."""
    rest, given = without_option(call, "lr_scale")
    parameters = callee.block.parameters if isinstance(callee, Closure) else ()
    if not given or any(key.text.lower() == "lr_scale" for key, _ in parameters):
        return call, frame
    scale = checked_value(frame.scope, given, "lr_scale", _RATE_SCALE, "lr_scale=0.1")
    return rest, replace(frame, rate_scale=frame.rate_scale * scale)


def _walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield (inner := statement.statement if isinstance(statement, Labelled) else statement)
        if isinstance(inner, Block | Repeat):
            yield from _walk(inner.body)


def _check_unused_code(statements: Sequence[Statement], scope: Scope) -> None:
    """Checks the layer names in code that never runs: a block that nothing calls, or a `repeat 0`."""
    everything = list(_walk(statements))
    names = [each.name for each in everything if isinstance(each, Let | Block)]
    names += [name for each in everything if isinstance(each, Block) for name, _ in each.parameters]
    defined = {OUTPUT, *(name.text.lower() for name in names)}
    for statement in everything:
        if isinstance(statement, CallStatement) and statement.name.text.lower() not in defined:
            _callee(statement, scope)


def _is_output(call: CallStatement, scope: Scope) -> bool:
    """As with a layer, a block of the user's by that name comes first."""
    return call.name.text.lower() == OUTPUT and not isinstance(scope.meaning(call.name.text), Closure | Symbol)


def _callee(call: CallStatement, scope: Scope) -> Closure | Signature:
    """Resolves a called name. A `let` or a block's parameter may stand for a layer or a block.

    The user's name comes first. Where that is nothing to call, as in `let pad = 1; pad pad`, the layer is meant.
    """
    meaning = scope.meaning(call.name.text)
    symbol = Symbol(call.name.text, meaning) if meaning is None or isinstance(meaning, Closure | Value) else meaning
    if isinstance(symbol, Symbol):
        if isinstance(symbol.meaning, Closure):
            return symbol.meaning
        if symbol.text.lower() in LAYERS:
            return LAYERS[symbol.text.lower()]
    if call.name.text.lower() in LAYERS:
        return LAYERS[call.name.text.lower()]
    if isinstance(symbol, Symbol) and symbol.meaning is None:
        hint = nearest(symbol.text, [*LAYERS, OUTPUT, *scope.visible(Closure, Symbol), *syntax.STATEMENT_KEYWORDS])
        fallback = f"training settings go in `train {{ ... }}`, and the layers are {', '.join(LAYERS)}"
        raise ModelError(call.name.span, f"unknown layer `{symbol}`", hint or fallback)
    is_label = isinstance(symbol, Symbol)
    hint = f"continue from it with `from {call.name.text}`" if is_label else "start with a layer's name"
    raise ModelError(call.name.span, f"`{call.name.text}` is {described(symbol)}, not a layer", hint)

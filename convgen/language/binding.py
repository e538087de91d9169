"""Binds a statement's arguments to the parameters of a layer, a block or a setting."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from convgen.language.scope import Scope, described
from convgen.language.source import ModelError, nearest
from convgen.language.syntax import SIZE_WITH_NAME, Argument, CallStatement, Expression
from convgen.layers import LAYERS
from convgen.layers.arguments import LARGEST, ArgType, StatementError, Symbol
from convgen.layers.context import LABEL, Value
from convgen.layers.formulas import FormulaType
from convgen.layers.signature import REQUIRED, Call, Parameter, Signature


def match_arguments(statement: CallStatement, name: str, parameters: Sequence[Parameter]) -> dict[str, list[Argument]]:
    """The arguments given for each parameter."""

    def usage() -> str:
        return f"its form is `{' '.join([name, *map(str, parameters)])}`"

    positionals = (parameter for parameter in parameters if parameter.positional)
    target = None
    given: dict[str, list[Argument]] = {}
    for previous, argument in zip((None, *statement.arguments), statement.arguments, strict=False):
        if argument.key:
            options = [parameter.name for parameter in parameters if not parameter.variadic]
            key = argument.key.text
            chosen = key if key in options else {option.lower(): option for option in options}.get(key.lower())
            if chosen is None:
                is_layer = argument.value.span.text.lower() in LAYERS
                hint = f"write `; {argument.value.span.text}`: it is a layer" if is_layer else nearest(key, options)
                raise ModelError(argument.key.span, f"`{name}` has no option `{key}`", hint or usage())
            if chosen in given:
                raise ModelError(argument.span, f"`{chosen}` is given twice", "keep one of them")
            given[chosen] = [argument]
            continue
        target = target if target and target.variadic else next(positionals, None)
        if target is None or (previous and previous.key):
            problem = f"too many values for `{name}`" if target is None else "a value with no key follows an option"
            word = argument.span.text.lower()
            if any(word == parameter.name for parameter in parameters):
                raise ModelError(argument.span, f"the option `{word}` lacks its `=`", f"write `{word}=` and its value")
            hint = "put `;` or a newline between layers" if word in LAYERS else usage()
            raise ModelError(argument.span, problem, hint)
        given.setdefault(target.name, []).append(argument)
    for parameter in parameters:
        if parameter.default is REQUIRED and parameter.name not in given:
            raise ModelError(statement.span, f"`{name}` needs its `{parameter.name}`", usage())
    return given


def _unknown_symbol(value: object) -> Symbol | None:
    if isinstance(value, tuple):
        return next(filter(None, map(_unknown_symbol, value)), None)
    return value if isinstance(value, Symbol) and value.meaning is None else None


def checked_value(scope: Scope, expression: Expression, name: str, arg_type: ArgType, usage: object) -> Any:
    if isinstance(arg_type, FormulaType):
        return scope.formula(expression, arg_type.variables)
    value = scope.evaluate(expression)
    if (result := arg_type.check(value)) is not None:
        return result
    rule = f"`{name}` must be {arg_type.description}"
    if word := _unknown_symbol(value):
        if arg_type is LABEL:
            hint = nearest(word.text, scope.visible(Value)) or f"label an earlier layer: `{word}: relu`"
            note = "each use of a block, and each iteration of a repeat, has labels of its own"
            raise ModelError(expression.span, f"unknown label `{word}`", hint, [note])
        if hint := nearest(word.text, [*arg_type.words, *scope.visible(), "channels", "true", "false"]):
            raise ModelError(expression.span, f"unknown name `{word}`", hint, [rule])
    hint = f"its form is `{usage}`"
    is_huge = isinstance(value, int | float) and value > LARGEST
    if is_huge and arg_type.check(LARGEST) and not arg_type.check(LARGEST + 1):
        hint = f"the limit is {LARGEST:,}"
    elif isinstance(value, str) and value.lower() in arg_type.words:
        hint = "leave out the quotes"
    elif isinstance(value, Symbol) and any(map(scope.meaning, value.text.split("x"))):
        hint = SIZE_WITH_NAME
    elif isinstance(value, float) and "/" in expression.span.text:
        hint = "`//` divides and rounds down"
    raise ModelError(expression.span, f"{rule}, not {described(value)}", hint)


def without_option(statement: CallStatement, key: str) -> tuple[CallStatement, Expression | None]:
    """Takes off an option that every statement of its kind has, and gives its value too."""
    given = next((each for each in statement.arguments if each.key and each.key.text.lower() == key), None)
    others = tuple(each for each in statement.arguments if each is not given)
    return (replace(statement, arguments=others), given.value) if given else (statement, None)


@dataclass(frozen=True)
class BoundCall:
    """A checked call, with its arguments' syntax for error positions."""

    call: Call
    statement: CallStatement
    given: dict[str, list[Argument]]

    def error(self, cause: StatementError) -> ModelError:
        culprit = self.given.get(cause.argument, [self.statement])[0]
        return ModelError(culprit.span, cause.message, cause.hint)

    @contextmanager
    def located(self) -> Iterator[None]:
        try:
            yield
        except StatementError as cause:
            raise self.error(cause) from None


def bind(scope: Scope, statement: CallStatement, signature: Signature) -> BoundCall:
    given = match_arguments(statement, signature.name, signature.parameters)
    arguments = {parameter.name: parameter.default for parameter in signature.parameters}
    for parameter in signature.parameters:
        if parameter.name in given:
            name = parameter.name if len(signature.parameters) > 1 else signature.name
            expressions = (argument.value for argument in given[parameter.name])
            values = tuple(checked_value(scope, each, name, parameter.arg_type, signature) for each in expressions)
            arguments[parameter.name] = values if parameter.variadic else values[0]
    return BoundCall(Call(signature, arguments), statement, given)

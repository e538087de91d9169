"""The `output` statement, and the rules for the names of several inputs and outputs."""

import re
from collections.abc import Mapping

from convgen.language.binding import match_arguments
from convgen.language.scope import Scope
from convgen.language.source import ModelError, Span, shortened
from convgen.language.syntax import CallStatement, Expression, Name
from convgen.layers.arguments import ArgType, Symbol, as_text
from convgen.layers.signature import Parameter

OUTPUT = "output"
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def name_in(expression: Expression, scope: Scope) -> str:
    """A word stands for itself, unless it is a block's parameter or a `let` that holds another word."""
    if isinstance(expression, Name):
        meaning = scope.meaning(expression.text)
        return str(meaning) if isinstance(meaning, Symbol | str) else expression.text
    if text := as_text(scope.evaluate(expression)):
        return text
    raise ModelError(expression.span, f"`{shortened(expression.span.text)}` is no name", "write a word, such as `age`")


def output_name(call: CallStatement, scope: Scope) -> str:
    (argument,) = match_arguments(call, OUTPUT, [Parameter("name", ArgType("a name"))])["name"]
    if (name := name_in(argument.value, scope)).lower() == "input":
        raise ModelError(argument.span, "an output cannot be called `input`", "choose another name")
    return name


def check_name(name: str, span: Span, others: Mapping[str, Span]) -> None:
    """Such names stand in C, in `metrics.jsonl` and for table columns, whose letter case does not count."""
    if not _IDENTIFIER.fullmatch(name):
        hint = "use ASCII letters, digits and `_`, and put each `input` outside all blocks"
        raise ModelError(span, f"`{shortened(name)}` cannot name an input or an output", hint)
    if f"{name.lower()}_".startswith("val_"):
        raise ModelError(span, f"the metrics of `{name}` would read as those of validation", "choose another name")
    if earlier := next((other for other in others if other.lower() == name.lower()), None):
        hint = "choose another name; a block can take it as a parameter"
        note = f"`{earlier}` is at {others[earlier]}"
        raise ModelError(span, f"`{name}` is the name of another input or output", hint, [note])

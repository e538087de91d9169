"""Parses text into a syntax tree, and words syntax errors in the language's own terms."""

import sys
import unicodedata
from dataclasses import replace
from functools import cache
from io import BytesIO
from itertools import pairwise
from math import isfinite
from pathlib import Path
from typing import Any, cast

import lark
from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args

from convgen.language import limits, syntax
from convgen.language.source import ModelError, Source, Span, nearest, shortened
from convgen.language.syntax import SIZE_WITH_NAME, Argument, Constant, Expression, Name, Operation, Statement
from convgen.layers.formulas import CALLABLE, FUNCTIONS
from convgen.runtime.cache import cached_if_possible

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_ARITHMETIC = "arithmetic goes in parentheses, as in `(2 * width - 1)`; a path goes in double quotes"
_MAX_DIGITS = 20  # of an integer literal: enough for a 64-bit seed
_STATEMENT = "a statement is a name, then its values and `key=value` options, with spaces between them"


def _span(token: Token) -> Span:
    return cast(Span, token.value)  # see `_feed`


def _name(token: Token) -> Name:
    if len(token) > limits.NAME_LENGTH:
        raise ModelError(_span(token), f"this name is past the limit of {limits.NAME_LENGTH} letters", "shorten it")
    return Name(_span(token), unicodedata.normalize("NFC", str(token)))


def _number(span: Span, text: str) -> int | float:
    if not isfinite(float(text)):
        raise ModelError(span, "this number is too large", "numbers stay below 1e308")
    return int(text) if text.isdigit() and len(text) <= _MAX_DIGITS else float(text)


@v_args(inline=True)
class _Tree(Transformer[Token, Any]):
    def start(self, *statements: Statement) -> tuple[Statement, ...]:
        return statements

    body = start

    def let(self, name: Token, value: Expression) -> Statement:
        if isinstance(value, Operation) and value.operator.text == "auto":
            return syntax.Let(_span(name), _name(name), value.operands[0], is_auto=True)
        return syntax.Let(_span(name), _name(name), value)

    def block(self, modifier: Token | None, name: Token, parameters: Any, body: tuple[Statement, ...]) -> Statement:
        if modifier and modifier.lower() != "shared":
            hint = nearest(modifier, ["shared"]) or "start a new statement with a newline or `;`"
            raise ModelError(_span(modifier), f"unexpected `{shortened(modifier)}` in front of `block`", hint)
        return syntax.Block(_span(name), _name(name), parameters, body, is_shared=bool(modifier))

    def parameters(self, *parts: object) -> tuple[object, ...]:
        return parts[1:-1]

    def parameter(self, name: Token, default: Expression | None) -> tuple[Name, Expression | None]:
        return _name(name), default

    def train(self, keyword: Token, body: tuple[Statement, ...]) -> Statement:
        return syntax.Train(_span(keyword), body)

    def repeat(
        self, keyword: Token, count: Expression, counter: Token | None, body: tuple[Statement, ...]
    ) -> Statement:
        return syntax.Repeat(_span(keyword).to(count.span), count, _name(counter) if counter else None, body)

    def labelled(self, label: Token, statement: Any) -> Statement:
        return syntax.Labelled(_span(label), _name(label), statement)

    def from_(self, keyword: Token, label: Expression) -> Statement:
        return syntax.From(_span(keyword).to(label.span), label)

    def call(self, name: Token, *arguments: Argument) -> Statement:
        if len(arguments) > limits.ARGUMENTS:
            raise ModelError(_span(name), f"a statement's limit is {limits.ARGUMENTS} arguments", "split it in two")
        for first, second in pairwise(arguments):
            if first.span.end == second.span.start:
                both = first.span.to(second.span)
                is_call = first.span.text.lower() in CALLABLE and second.span.text.startswith("(")
                hint = "a call goes in parentheses, as in `(abs(x))`" if is_call else f"{SIZE_WITH_NAME}; {_ARITHMETIC}"
                raise ModelError(both, f"`{shortened(both.text)}` is not one value", hint)
        span = _span(name).to(arguments[-1].span) if arguments else _span(name)
        return syntax.CallStatement(span, _name(name), arguments)

    def option(self, key: Token, value: Expression) -> Argument:
        return Argument(_span(key).to(value.span), _name(key), value)

    def argument(self, value: Expression) -> Argument:
        return Argument(value.span, None, value)

    def signed(self, sign: Token, digits: Token) -> Expression:
        if sign.end_pos != digits.start_pos:
            raise ModelError(_span(sign), f"unexpected `{sign}`", _ARITHMETIC)
        span = _span(sign).to(_span(digits))
        return Constant(span, _number(span, digits) * (-1 if sign == "-" else 1))

    def number(self, digits: Token) -> Expression:
        return Constant(_span(digits), _number(_span(digits), digits))

    def size(self, token: Token) -> Expression:
        parts = token.lower().replace("\N{MULTIPLICATION SIGN}", "x").split("x")
        return Constant(_span(token), tuple(int(_number(_span(token), part)) for part in parts))

    def string(self, token: Token) -> Expression:
        return Constant(_span(token), token[1:-1])

    def name(self, token: Token) -> Expression:
        return _name(token)

    def list_(self, opening: Token, *rest: Any) -> Expression:
        return syntax.ListOf(_span(opening).to(_span(rest[-1])), rest[:-1])

    def parenthesized(self, opening: Token, inner: Expression, closing: Token) -> Expression:
        return replace(inner, span=_span(opening).to(_span(closing)))

    def unary(self, sign: Token, operand: Expression) -> Expression:
        span = _span(sign).to(operand.span)
        if sign == "-":
            return _operation(span, Name(_span(sign), "neg"), operand)
        return _operation(span, Name(_span(sign), "*"), operand, Constant(_span(sign), 1))

    def binary(self, left: Expression, operator: Token, right: Expression) -> Expression:
        return _operation(left.span.to(right.span), _name(operator), left, right)

    def function_call(self, name: Token, _opening: Token, *rest: Any) -> Expression:
        *operands, closing = rest
        function = _name(name).text.lower()
        if function not in (*CALLABLE, "auto"):
            hint = nearest(function, CALLABLE) or f"the functions are {', '.join(CALLABLE)}; a product needs its `*`"
            raise ModelError(_span(name), f"unknown function `{name}`", hint)
        span, arity = _span(name).to(_span(closing)), 1 if function == "auto" else FUNCTIONS[function].arity
        if len(operands) != arity and function == "auto":
            message = "`auto` takes one number, for when neither data nor weights give the classes"
            raise ModelError(span, message, "write `let classes = auto(10)`")
        if len(operands) != arity:
            form = f"{function}({('x', 'a, b', 'condition, a, b')[arity - 1]})"
            message = f"`{function}` takes {arity} value{'s' * (arity > 1)}, not {len(operands)}"
            raise ModelError(span, message, f"its form is `{form}`")
        return _operation(span, Name(_span(name), function), *operands)


def _operation(span: Span, operator: Name, *operands: Expression) -> Expression:
    depth = 1 + max(operand.depth if isinstance(operand, Operation) else 0 for operand in operands)
    if depth > limits.OPERATORS:
        message = f"this expression is past the limit of {limits.OPERATORS} operators"
        raise ModelError(operator.span, message, "name its parts with `let`, or use several `map`s")
    return Operation(span, operator, operands, depth)


@cache
def _parser() -> Lark:
    """Its tables are cached, as they take far longer to work out than a model takes to parse."""
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")

    def saved() -> bytes:
        Lark(grammar, parser="lalr", lexer="basic", transformer=_Tree()).save(file := BytesIO())
        return file.getvalue()

    return Lark.load(BytesIO(cached_if_possible((grammar, _Tree, lark.__version__, sys.version), saved)))


def parse(source: Source) -> tuple[Statement, ...]:
    seen: list[Token] = []
    unclosed: list[Token] = []
    try:
        return _feed(source, seen, unclosed)
    except UnexpectedCharacters as error:
        start = error.pos_in_stream or 0
        raise _stray_character(Span(source, start, start + 1, error.line)) from None
    except UnexpectedToken as error:
        raise _stray_token(error, seen, unclosed) from None


def _feed(source: Source, seen: list[Token], unclosed: list[Token]) -> tuple[Statement, ...]:
    """Feeds the parser each token, with its span as its value. Skips newlines in round and square brackets."""
    parser: Any = _parser().parse_interactive(source.text)
    for token in parser.lexer_thread.lex(parser.parser_state):
        if token[0] == "\n" and unclosed and unclosed[-1] != "{":
            continue
        token.value = span = Span(source, token.start_pos, token.end_pos, token.line)
        seen.append(token)
        parser.feed_token(token)
        if token in _CLOSERS:
            unclosed.append(token)
        elif unclosed and token == _CLOSERS[unclosed[-1]]:
            unclosed.pop()
        if len(unclosed) > limits.NESTING:
            raise ModelError(span, f"nesting is past the limit of {limits.NESTING} levels", "use `let` and `block`")
        if len(seen) > limits.TOKENS:
            message = f"the file is past the limit of {limits.TOKENS:,} tokens"
            raise ModelError(span, message, "write what recurs once, with `block` and `repeat`")
    return tuple(parser.feed_eof())


def _stray_character(span: Span) -> ModelError:
    char = span.text
    if char == '"':
        return ModelError(span, "this string has no end", 'close it with `"` on the same line')
    if char == "\N{REPLACEMENT CHARACTER}":
        return ModelError(span, "this is not UTF-8 text", "save the model as a plain text file in UTF-8")
    if char in ".\\~" or "QUOTATION" in unicodedata.name(char, "") or char in "'`":
        hint = 'paths and other strings go in straight double quotes: "data/train.npz"'
    elif char in "^&|!":
        hint = "a power is `**`; comparisons give 1 or 0, so `*` is and, `max` is or, and `== 0` is not"
    else:
        hint = "names are made of letters, digits and `_`, and a comment starts with `#`"
    shown = f"`{char}`" if char.isascii() and char.isprintable() else unicodedata.name(char, ascii(char))
    return ModelError(span, f"unexpected character {shown}", hint)


def _stray_token(error: UnexpectedToken, seen: list[Token], unclosed: list[Token]) -> ModelError:
    token, at_end = seen[-1], error.token.type == "$END"
    inside = unclosed[-1] if unclosed else None
    if inside and (at_end or (inside != "{" and (token in (";", "{", "}") or token.line != seen[-2].end_line))):
        hint = f"add its `{_CLOSERS[inside]}`" + (", or a comma between its items" if inside == "[" else "")
        return ModelError(_span(inside), f"this `{inside}` is never closed", hint)
    if at_end or token.type == "_END":
        last = token if at_end and token.type != "_END" else seen[-2]
        hint = _expected_hint(error.expected)
        return ModelError(_span(last), f"something is missing after `{shortened(last)}`", hint)
    message = f"unexpected `{shortened(token)}`"
    previous = seen[-2] if len(seen) > 1 else ""
    for word in (token, previous if token in (":", "=") else ""):
        if word.lower() in syntax.STATEMENT_KEYWORDS and (word is previous or "NAME" in error.expected):
            assert isinstance(word, Token)
            hint = "choose another name, or start a new statement with a newline or `;`"
            return ModelError(_span(word), f"`{word}` is a keyword", hint)
    if previous in ("-", "+") and inside != "(" and token.type == "NAME":
        return ModelError(_span(seen[-2]), f"unexpected `{previous}`", _ARITHMETIC)
    return ModelError(_span(token), message, _token_hint(token, inside, error.expected))


def _token_hint(token: Token, inside: Token | None, expected: set[str]) -> str:
    if token in _CLOSERS.values() and not (inside and token == _CLOSERS[inside]):
        return f"the `{inside}` on line {inside.line} is still open" if inside else "nothing is open here"
    if inside == "[":
        return "put commas between a list's items, and arithmetic in parentheses: `[3, (k + 1)]`"
    if token == "," and inside == "(":
        return f"a size is written `3x5` or `[3, 5]`, and {_STATEMENT}"
    if token.type in ("PLUS", "MINUS", "TIMES", "POWER", "COMPARISON") and inside != "(":
        return "a comment starts with `#`" if token == "//" else _ARITHMETIC
    if token.type == "COMPARISON" and "NUMBER" not in expected:
        return "comparisons give 1 or 0, and do not chain: write `(0 < x) * (x < 1)`"
    if token == "=" and inside == "(":
        return "a comparison is `==`, and a function's values have no keys"
    if token in (",", "=", ":") and "LBRACE" not in expected:
        return f"{_STATEMENT}: `conv 16 3 pad=same`, `batch 32`, `let width = 16`"
    if token == "{":
        return "braces go with `block name(...)`, `repeat n` and `train`"
    return _expected_hint(expected)


def _expected_hint(expected: set[str]) -> str:
    for terminal, hint in (
        ("REPEAT", _STATEMENT),
        ("NUMBER", "a value belongs here"),
        ("CLOSE_ROUND", "an operator or `)` belongs here"),
        ("LBRACE", "a body in braces belongs here: `{ ... }`"),
        ("EQUAL", "write `let name = value`"),
        ("NAME", "a name belongs here"),
    ):
        if terminal in expected:
            return hint
    return "start a new statement with a newline or `;`"

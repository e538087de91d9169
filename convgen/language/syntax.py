"""The syntax tree of a model file."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from convgen.language.source import Span, shortened

SIZE_WITH_NAME = "a size with a name in it is a list, as in `[3, k]`"  # a hint
STATEMENT_KEYWORDS = ("let", "block", "repeat", "as", "from", "train")
KEYWORDS = (*STATEMENT_KEYWORDS, "in", "channels", "true", "false")
# Users' names may not be these. The list never grows, so that a new layer or keyword breaks no model file.
RESERVED = (
    *KEYWORDS,
    *("input", "conv", "depthwise", "separable", "deconv", "filter", "dense", "maxpool", "avgpool", "global_avgpool"),
    *("global_maxpool", "batchnorm", "groupnorm", "layernorm", "relu", "relu6", "clamp", "elu", "leaky_relu", "prelu"),
    *("sigmoid", "tanh", "gelu", "silu", "hardswish", "hardsigmoid", "softmax", "dropout", "scale", "identity"),
    *("flatten", "reshape", "upsample", "pixel_shuffle", "crop", "add", "mul", "concat"),
)


@dataclass(frozen=True)
class Syntax:
    span: Span


@dataclass(frozen=True)
class Constant(Syntax):
    value: int | float | str | tuple[int, ...]


@dataclass(frozen=True)
class Name(Syntax):
    text: str


@dataclass(frozen=True)
class ListOf(Syntax):
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Operation(Syntax):
    """An operator or a function, applied."""

    operator: Name
    operands: tuple[Expression, ...]
    depth: int


Expression: TypeAlias = Constant | Name | ListOf | Operation


@dataclass(frozen=True)
class Argument(Syntax):
    key: Name | None
    value: Expression


@dataclass(frozen=True)
class CallStatement(Syntax):
    """A layer, a block or a setting, with its arguments."""

    name: Name
    arguments: tuple[Argument, ...]

    @cached_property
    def text(self) -> str:
        return shortened(self.span.text, 120)


@dataclass(frozen=True)
class From(Syntax):
    label: Expression


@dataclass(frozen=True)
class Repeat(Syntax):
    count: Expression
    counter: Name | None
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Labelled(Syntax):
    label: Name
    statement: CallStatement | From | Repeat


@dataclass(frozen=True)
class Let(Syntax):
    name: Name
    value: Expression
    is_auto: bool = False  # `value` is the default for a number of classes


@dataclass(frozen=True)
class Block(Syntax):
    name: Name
    parameters: tuple[tuple[Name, Expression | None], ...]  # with their defaults
    body: tuple[Statement, ...]
    is_shared: bool = False  # every use has the same weights


@dataclass(frozen=True)
class Train(Syntax):
    body: tuple[Statement, ...]


Statement: TypeAlias = CallStatement | From | Repeat | Labelled | Let | Block | Train

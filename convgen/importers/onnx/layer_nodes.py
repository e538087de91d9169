"""The layers of a model that is being imported, before they have names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from convgen.graph.network import Array
from convgen.graph.tensor import Origin
from convgen.layers import LAYERS
from convgen.layers.arguments import StatementError, format_shape, literal
from convgen.layers.context import LayerContext, ModelContext, Value
from convgen.layers.signature import Call

Shape = tuple[int, ...]
MERGES = ("add", "mul", "concat")
RESIZES = ("upsample", "crop")
MOST_ELEMENTS = 2**28  # of a tensor with its batch: the import keeps a position for each


class Unsupported(Exception):
    """Why a node cannot be imported. `node` describes it, if it is not the one being read."""

    def __init__(self, reason: str, node: str = "") -> None:
        super().__init__(reason)
        self.reason, self.node = reason, node


def check_size(shape: Shape) -> None:
    if prod(shape) > MOST_ELEMENTS:
        limit = f"the import's limit of {MOST_ELEMENTS:,} elements"
        raise Unsupported(f"{format_shape(shape)} is past {limit}: export it with a smaller batch or input")


@dataclass(eq=False)
class Step:
    """A layer of the language, or one of two kinds that `folding` later turns into such layers.

    Those are `affine`, with a `gain` and an `offset` for each channel, and `pick`, which gives the `channels` that
    it lists (zeros for -1).
    """

    kind: str
    inputs: tuple[Step, ...] = field(repr=False)
    shape: Shape
    arguments: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict, repr=False)  # by role, in PyTorch's layouts
    rearranged: dict[str, Step] = field(default_factory=dict, repr=False)  # so that two readers share one

    @property
    def operands(self) -> tuple[Step, ...]:
        """The inputs whose values it reads. The second input of `upsample` or `crop` only gives its size."""
        return self.inputs[:1] if self.kind in RESIZES else self.inputs

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def pixels(self) -> int:
        return prod(self.shape[1:])


def layer(kind: str, *inputs: Step, weights: Mapping[str, Array] | None = None, **arguments: Any) -> Step:
    """The language checks the arguments and the weights' shapes, and works out the output's shape."""
    signature = LAYERS[kind]
    for parameter in signature.parameters:
        value = arguments.get(parameter.name)
        if value is not None and value not in parameter.arg_type.words and parameter.arg_type.check(value) is None:
            raise Unsupported(
                f"`{parameter.name}` of `{kind}` must be {parameter.arg_type.description}, not {literal(value)}"
            )
    values = [_stand_in(step.shape) for step in inputs]
    ctx = LayerContext(Origin(kind), ModelContext())
    given = {**Call.with_defaults(signature).arguments, **arguments, "labels": values[1:]}
    try:
        output = signature.call((ctx, *values[:1]), given)
    except StatementError as cause:
        raise Unsupported(cause.message) from None
    needed = {variable.name.removeprefix(f"{kind}."): variable.shape for variable in ctx.variables}
    for role, numbers in (weights or {}).items():
        if numbers.shape != needed[role]:
            raise Unsupported(f"its {role} is {format_shape(numbers.shape)}, but must be {format_shape(needed[role])}")
    return Step(kind, inputs, output.shape, arguments, dict(weights or {}))


def _stand_in(shape: Shape) -> Value:
    value: Value = LAYERS["input"].call((LayerContext(Origin("input"), ModelContext()),), {"shape": shape})
    return value


def tidy(number: Any) -> float:
    """The shortest decimal that stands for a float32: 0.1, not 0.10000000149."""
    single = np.float32(number) if abs(number) <= np.finfo(np.float32).max else number
    return float(str(single)) if float(single) == number else float(number)


def in_order(output: Step) -> list[Step]:
    """The steps that `output` depends on. A merge's longest branch comes first, so that each is written in one run."""
    depths: dict[Step, int] = {}
    for step in _walk(output, {}):
        depths[step] = 1 + max((depths[source] for source in step.inputs), default=0)
    return _walk(output, depths)


def _walk(output: Step, depths: Mapping[Step, int]) -> list[Step]:
    order: dict[Step, None] = {}
    stack = [output]
    while stack:
        step = stack[-1]
        if waiting := [source for source in step.inputs if source not in order]:
            if step.kind in ("concat", *RESIZES):  # its first operand must be the current output
                stack.append(next((source for source in waiting if source is not step.inputs[0]), waiting[0]))
            else:
                stack.append(max(waiting, key=lambda source: depths.get(source, 0)))
        else:
            order[stack.pop()] = None
    return list(order)

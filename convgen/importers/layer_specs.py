"""The layers of a model that is being imported, before they have names."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from convgen.graph.network import Array
from convgen.graph.primitives import Stored
from convgen.graph.tensor import Origin
from convgen.layers import LAYERS
from convgen.layers.arguments import MAX_SPATIAL_AXES, StatementError, format_shape, literal
from convgen.layers.context import LayerContext, Value, graph_shape
from convgen.layers.formulas import substituted
from convgen.layers.signature import Call

Shape = tuple[int, ...]
MERGES = ("add", "mul", "concat", "map")
RESIZES = ("upsample", "crop")
OUTPUTS = "outputs"  # the pseudo-layer that a model with several outputs ends in. It reads them, and has their `names`
MAX_ELEMENTS = 2**28  # in a tensor, batch included: a view stores an index for each element


class Unsupported(Exception):
    """Why a node cannot be imported. `node` names it, if it is not the node being translated."""

    def __init__(self, reason: str, node: str = "") -> None:
        super().__init__(reason)
        self.reason, self.node = reason, node


def check_size(shape: Shape) -> None:
    if prod(shape) > MAX_ELEMENTS:
        limit = f"the import's limit of {MAX_ELEMENTS:,} elements"
        raise Unsupported(f"{format_shape(shape)} is past {limit}: export it with a smaller batch or input")


def check_spatial_axes(count: int, least: int = 0) -> None:
    if not least <= count <= MAX_SPATIAL_AXES:
        raise Unsupported(f"its data has {count} spatial axes, and convgen's layers have one to three")


@dataclass(eq=False)
class LayerSpec:
    """A layer of the language, or one of two pseudo-layers that `folding` removes later.

    `affine` has a `gain` and an `offset` for each channel. `gather` outputs its listed `channels`, with zeros for -1.
    The leaves of a `map`'s formula are indices into its inputs.
    """

    kind: str
    inputs: tuple[LayerSpec, ...] = field(repr=False)
    shape: Shape
    arguments: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict, repr=False)  # by role, in PyTorch's layouts
    layout_cache: dict[Hashable, LayerSpec] = field(default_factory=dict, repr=False)  # shared by its consumers
    origins: dict[str, Any] = field(default_factory=dict, repr=False)  # by role, the tensors that weights came from
    owner: LayerSpec | None = field(default=None, repr=False)  # one of the layers with which it shares its weights
    is_summed: bool = False  # an average that a later factor, its number of pixels, turns into a sum

    @property
    def operands(self) -> tuple[LayerSpec, ...]:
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


def make_layer(
    kind: str, *inputs: LayerSpec, weights: Mapping[str, Array] | None = None, **arguments: Any
) -> LayerSpec:
    """Runs the language's layer function, to check the arguments and the weights, and to infer the output's shape."""
    for name, arg_type in ((parameter.name, parameter.arg_type) for parameter in LAYERS[kind].parameters):
        value = arguments.get(name)
        if name != "formula" and value is not None and value not in arg_type.words and arg_type.check(value) is None:
            raise Unsupported(f"`{name}` of `{kind}` must be {arg_type.description}, not {literal(value)}")
    ctx = LayerContext(Origin(kind))
    values = [Value(ctx.build.tensor(graph_shape(each.shape), Stored()), each.shape) for each in inputs]
    try:
        output = expand_layer(ctx, kind, values, arguments)
    except StatementError as cause:
        raise Unsupported(cause.message) from None
    needed = {variable.name.removeprefix(f"{kind}."): variable.shape for variable in ctx.variables}
    for role, numbers in (weights or {}).items():
        if numbers.shape != needed[role]:
            raise Unsupported(f"its {role} is {format_shape(numbers.shape)}, but must be {format_shape(needed[role])}")
    return LayerSpec(kind, inputs, output.shape, arguments, dict(weights or {}))


def unscaled_input(shape: Shape, kind: str = "input") -> LayerSpec:
    return LayerSpec(kind, (), shape, {"shape": shape}, {"mean": np.zeros(shape[0]), "std": np.ones(shape[0])})


def shift(source: LayerSpec, offset: Array, is_frozen: bool, gain: Array | None = None) -> LayerSpec:
    """A batch norm that stands for `gain * x + offset`. Only its offset may be learnt."""
    ones = np.ones_like(offset)
    weights = {"weight": ones if gain is None else gain, "bias": offset, "running_mean": 0 * ones, "running_var": ones}
    return make_layer("batchnorm", source, weights=weights, eps=0, frozen=is_frozen or ("weight", "statistics"))


def expand_layer(ctx: LayerContext, kind: str, inputs: Sequence[Value], arguments: Mapping[str, Any]) -> Value:
    """The layer's output in primitives. Its weights are left in `ctx`."""
    signature = LAYERS[kind]
    given = {**Call.with_defaults(signature).arguments, **arguments, "labels": inputs[1:]}
    if kind == "map":
        named = [replace(value, name=str(at)) for at, value in enumerate(inputs)]
        given["formula"] = substituted(arguments["formula"], named.__getitem__)
    output: Value = signature.call((ctx, *inputs[:1]), given)
    return output


def shortest(number: Any) -> float:
    """The shortest decimal that rounds to the same float32: 0.1, not 0.10000000149."""
    single = np.float32(number) if abs(number) <= np.finfo(np.float32).max else number
    return float(str(single)) if float(single) == number else float(number)


def topological_order(output: LayerSpec) -> list[LayerSpec]:
    """`output` and its ancestors. A merge's deepest branch comes first, so that each branch prints without a break."""
    depths: dict[LayerSpec, int] = {}
    for layer in _walk(output, {}):
        depths[layer] = 1 + max((depths[source] for source in layer.inputs), default=0)
    return _walk(output, depths)


def _walk(output: LayerSpec, depths: Mapping[LayerSpec, int]) -> list[LayerSpec]:
    order: dict[LayerSpec, None] = {}
    stack = [output]
    while stack:
        layer = stack[-1]
        if waiting := [source for source in layer.inputs if source not in order]:
            if layer.kind in ("concat", *RESIZES):  # its first operand must be the current output
                stack.append(next((source for source in waiting if source is not layer.inputs[0]), waiting[0]))
            elif layer.kind == OUTPUTS:
                stack.append(waiting[0])
            else:
                stack.append(max(waiting, key=lambda source: depths.get(source, 0)))
        else:
            order[stack.pop()] = None
    return list(order)

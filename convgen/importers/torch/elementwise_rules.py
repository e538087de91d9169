"""Rules for activations and arithmetic. Their parameters have PyTorch's names."""

import operator
from functools import partial
from math import isfinite, prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.fx import Node

from convgen.importers.layer_specs import Unsupported, make_layer, shift, shortest
from convgen.importers.torch.translator import Translator, channel_axis_of, rule, spellings
from convgen.importers.view_layers import affine, by_channel, elementwise, merged
from convgen.importers.views import CHANNELS_FIRST, CHANNELS_LAST, View
from convgen.layers.formulas import Formula

_SAME_NAME = ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish", "hardsigmoid", "mish")
_MERGES = {"+": "add", "*": "mul"}
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_X = 0  # in a formula, the layer's first input


def activation(kind: str, t: Translator, input: Any, inplace: bool = False) -> View:
    return elementwise(t.view(input), kind)


for _kind in _SAME_NAME:
    rule(*spellings(_kind))(partial(activation, _kind))


@rule(*spellings("leaky_relu"))
def leaky_relu(t: Translator, input: Any, negative_slope: float = 0.01, inplace: bool = False) -> View:
    return elementwise(t.view(input), "leaky_relu", slope=negative_slope)


@rule(F.elu)
def elu(t: Translator, input: Any, alpha: float = 1.0, inplace: bool = False) -> View:
    return elementwise(t.view(input), "elu", alpha=alpha)


@rule(F.selu, torch.selu)
def selu(t: Translator, input: Any, inplace: bool = False) -> View:
    return elementwise(elu(t, input, _SELU_ALPHA), "scale", factor=_SELU_SCALE)


@rule(F.glu)
def glu(t: Translator, input: Any, dim: int = -1) -> View:
    view, (axis,) = t.view(input), t.axes(input, dim)
    values, gates = (
        view.moved(partial(np.take, indices=each, axis=axis)) for each in np.arange(view.shape[axis]).reshape(2, -1)
    )
    return merged("mul", values, elementwise(gates, "sigmoid"))


@rule(F.gelu)
def gelu(t: Translator, input: Any, approximate: str = "none") -> View:
    return elementwise(t.view(input), "gelu", approximate=approximate)


@rule(F.softplus)
def softplus(t: Translator, input: Any, beta: float = 1.0, threshold: float = 20.0) -> View:
    if threshold != 20:
        raise Unsupported("`softplus` has no other threshold")
    return elementwise(t.view(input), "softplus", beta=beta)


@rule(*spellings("hardtanh"))
def hardtanh(t: Translator, input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> View:
    if (min_val, max_val) == (0, 6):
        return elementwise(t.view(input), "relu6")
    return elementwise(t.view(input), "clamp", low=min_val, high=max_val)


@rule(*spellings("clamp", "clip"))
def clamp(t: Translator, input: Any, min: Any = None, max: Any = None) -> View:
    """Unlike the layer of that name, it passes the gradient at the bounds."""
    if t.is_for_model:
        return elementwise(t.view(input), "clamp", low=min, high=max)
    if min is not None and max is not None and _number(min) > _number(max):
        raise Unsupported("its bounds are the wrong way round")
    formula: Any = _X
    for comparison, bound in (("<", min), (">", max)):
        if bound is not None:
            formula = Formula("where", (Formula(comparison, (_X, _number(bound))), _number(bound), formula))
    return elementwise(t.view(input), "map", formula=formula)


rule(*spellings("clamp_min"))(lambda t, input, min: clamp(t, input, min=min))
rule(*spellings("clamp_max"))(lambda t, input, max: clamp(t, input, max=max))


def function(formula: Formula, t: Translator, input: Any) -> View:
    return elementwise(t.view(input), "map", formula=formula)


_FORMULAS = {
    **{name: Formula(name, (_X,)) for name in ("exp", "log", "sqrt", "abs", "erf", "sin", "cos", "neg")},
    "square": Formula("**", (_X, 2.0)),
    "rsqrt": Formula("**", (_X, -0.5)),
    "reciprocal": Formula("/", (1.0, _X)),
    "softsign": Formula("/", (_X, Formula("+", (Formula("abs", (_X,)), 1.0)))),
    "tanhshrink": Formula("-", (_X, Formula("tanh", (_X,)))),
    "logsigmoid": Formula("neg", (Formula("softplus", (Formula("neg", (_X,)),)),)),
}
for _name, _formula in _FORMULAS.items():
    rule(*spellings(_name))(partial(function, _formula))
rule(operator.neg)(partial(function, _FORMULAS["neg"]))


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or not isfinite(value):
        raise Unsupported("an operand is no finite number")
    return float(value)


def _single_number(t: Translator, operand: Any) -> Any:
    """A model's constant of one element, such as the exponent of GeM pooling, as a number. Or else the operand."""
    is_single = operand in t.constants and t.constants[operand].size == 1
    return shortest(t.constants[operand].item()) if is_single else operand


def arithmetic(symbol: str, t: Translator, input: Any, other: Any) -> View:
    if symbol == "-" and input in t.constants:
        return affine(t.view(other), np.array(-1.0), t.weight(input))
    if symbol not in ("+", "-", "*"):
        input, other = (_single_number(t, each) for each in (input, other))
    if not isinstance(input, Node):
        return elementwise(t.view(other), "map", formula=Formula(symbol, (_number(input), _X)))
    if not isinstance(other, Node):
        if symbol == "*":
            return elementwise(t.view(input), "scale", factor=_number(other))
        return elementwise(t.view(input), "map", formula=Formula(symbol, (_X, _number(other))))
    if symbol in _MERGES and _is_weight(t, input):
        input, other = other, input
    if symbol in ("+", "-", "*", "/") and _is_weight(t, other):
        return _with_weight(symbol, t, input, other)
    return _of_tensors(symbol, t, input, other)


_SYMBOLS: dict[str, tuple[object, ...]] = {
    "+": (operator.add, operator.iadd, *spellings("add")),
    "-": (operator.sub, operator.isub, *spellings("sub")),
    "*": (operator.mul, operator.imul, *spellings("mul")),
    "/": (operator.truediv, operator.itruediv, *spellings("div")),
    "**": (operator.pow, *spellings("pow")),
    "max": (torch.maximum, "maximum"),
    "min": (torch.minimum, "minimum"),
}
for _symbol, _targets in _SYMBOLS.items():
    rule(*_targets)(partial(arithmetic, _symbol))


def _is_weight(t: Translator, operand: Node) -> bool:
    """Whether it is the same for all samples, and varies along at most one axis."""
    if t.is_for_model:
        return operand in t.constants
    shape = t.info(operand).shape
    is_shared = len(shape) < len(t.shape) or (shape[0] == 1 and shape != (t.batch, *t.shape[1:]))
    return is_shared and not t.is_computed(operand) and prod(shape) == max(shape, default=1)


def _with_weight(symbol: str, t: Translator, input: Node, weight: Node) -> View:
    values = t.weight(weight)
    if t.info(input).shape != (t.batch, *t.shape[1:]) or np.broadcast_shapes(values.shape, t.shape) != t.shape:
        raise Unsupported("its constant is larger than a sample")
    if t.is_for_model:
        if symbol in _MERGES and t.trains(weight):
            view, (table,) = by_channel(t.view(input), values)
            if table.size == values.size:
                scale = partial(make_layer, "scale", weights={"weight": table}, factor=1, learn=True)
                layer = scale(view.layer) if symbol == "*" else shift(view.layer, table, False)
                t.bind(layer, **{"weight" if symbol == "*" else "bias": weight})
                return view.on(layer)
        gain = values if symbol == "*" else 1 / values if symbol == "/" else np.ones(())
        return affine(t.view(input), gain, values if symbol == "+" else -values if symbol == "-" else np.zeros(()))
    axis = CHANNELS_LAST if values.shape[-1:] == (values.size,) != (1,) else CHANNELS_FIRST
    axis = channel_axis_of(t.view(input)) if values.size == 1 else axis
    source = t.view(input, axis).with_axis(axis, 1).to_layer()
    padded = (1,) * (len(t.shape) - values.ndim) + values.shape
    if symbol == "/" or values.size != padded[axis] or values.size not in (1, source.channels):
        raise Unsupported("no layer applies such a weight")
    if symbol == "*":
        layer = make_layer("scale", source, factor=1, learn=True)
    else:
        layer = make_layer("batchnorm", source, eps=0, frozen=True)
    t.bind(layer, **{{"*": "weight", "+": "bias", "-": "running_mean"}[symbol]: weight})
    return View.of(layer, 1).with_axis(1, axis)


def _of_tensors(symbol: str, t: Translator, *operands: Node) -> View:
    if any(len(t.info(each).shape) != len(t.shape) for each in operands):
        raise Unsupported("its operands differ in their number of axes")
    axis = channel_axis_of(t.view(max(operands, key=lambda each: (prod(t.info(each).shape), t.is_computed(each)))))
    views = [t.view(each, axis) for each in operands]
    if symbol in _MERGES:
        return merged(_MERGES[symbol], *views)
    return merged("map", *views, formula=Formula(symbol, (_X, 1)))

"""A translation rule for each ONNX operator. A rule returns the node's output, or a list of them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, TypeAlias

import numpy as np
import onnx

from convgen.exporters.onnx.activations import FUNCTIONS, OPERATORS, erf
from convgen.graph.network import Array
from convgen.importers import view_layers
from convgen.importers.layer_specs import Shape, Unsupported, make_layer, shortest
from convgen.importers.layout_ops import LOWEST, ZERO
from convgen.importers.onnx import conv_pool, formulas, resize
from convgen.importers.onnx.formulas import Activation, Data, Operand, Term
from convgen.importers.onnx.nodes import Node, evaluated
from convgen.importers.onnx.quantized import rounded
from convgen.importers.views import View
from convgen.layers.windows import MAX_PADDED_GROWTH, MAX_PADDED_PIXELS

Rule: TypeAlias = Callable[[Node], Data | Sequence[Data]]
_MAX_FORMULA_DEPTH = 24  # nested terms
_AS_LOW_AS_ANY = -3e38  # a pad for a max-pool: about the least float32 or bfloat16
_LRN_ATTRIBUTES = (("alpha", "alpha", 1e-4), ("beta", "beta", 0.75), ("k", "bias", 1.0))
_IN_TRAINING = "it is in training mode: export the model in evaluation mode"


def _term(node: Node, function: object, *operands: Operand | float | None, axes: Shape = ()) -> Term:
    def prepared(operand: Any) -> Operand:
        if isinstance(operand, Term) and operand.depth >= _MAX_FORMULA_DEPTH:
            node.view_of(operand)
        return operand if isinstance(operand, Term | View) else np.asarray(operand, float)

    return Term(node.description, function, tuple(map(prepared, operands)), axes)


def _arithmetic(function: Callable[..., Any]) -> Rule:
    return lambda node: _term(node, function, *node.inputs)


def _activation(node: Node, kind: str, x: Data | None = None, **arguments: Any) -> Term:
    return _term(node, Activation(kind, arguments), x or node.data())


def _single_activation(kind: str, attributes: dict[str, str], node: Node) -> Term:
    arguments = {name: node.get(key) for name, key in attributes.items() if key in node.attributes}
    return _activation(node, kind, **arguments)


def _variadic(node: Node, function: Callable[..., Any]) -> Any:
    """Folds `function` over any number of inputs, starting with one that is not a constant."""
    operands: list[Any] = sorted(node.inputs, key=lambda operand: isinstance(operand, np.ndarray))
    return reduce(lambda first, second: _term(node, function, first, second), operands)


def _clip(node: Node, x: Data, low: Any, high: Any) -> Data:
    x = x if low is None else _term(node, np.maximum, x, low)
    return x if high is None else _term(node, np.minimum, x, high)


def _hard_sigmoid(node: Node) -> Data:
    sloped = _term(node, np.multiply, node.data(), node.get("alpha", 0.2))
    return _clip(node, _term(node, np.add, sloped, node.get("beta", 0.5)), 0, 1)


def _selu(node: Node) -> Data:
    curve = _activation(node, "elu", alpha=node.get("alpha", 1.67326319))
    return _term(node, np.multiply, curve, node.get("gamma", 1.05070102))


def _celu(node: Node) -> Data:
    alpha = node.get("alpha", 1.0)
    return _term(node, np.multiply, _activation(node, "elu", _term(node, np.divide, node.data(), alpha)), alpha)


def _swish(node: Node) -> Data:
    sloped = _term(node, np.multiply, node.data(), node.get("alpha", 1.0))
    return _term(node, np.multiply, node.data(), _activation(node, "sigmoid", sloped))


def _sign(node: Node) -> Data:
    above, below = (_term(node, compare, node.data(), 0) for compare in (np.greater, np.less))
    return _term(node, np.subtract, above, below)


def _cast(node: Node) -> Data:
    like = node.inputs[-1]
    wanted = node.get("to") or (isinstance(like, np.ndarray) and onnx.helper.np_dtype_to_tensor_dtype(like.dtype))
    if wanted and wanted not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
        raise Unsupported(f"it rounds to {onnx.TensorProto.DataType.Name(wanted).lower()}, and layers work in floats")
    x = node.data()
    return x if isinstance(x, View) else _term(node, np.float64, x)


def _axes(x: Data, axes: Any) -> Shape:
    return tuple(sorted(np.arange(len(x.shape))[axes].ravel().tolist()))


def _reduction(function: Callable[..., Any]) -> Rule:
    def rule(node: Node) -> Data:
        x, given = node.data(), node.optional(1, "axes")
        if given is None and node.get("noop_with_empty_axes"):
            return x
        every = slice(2 if node.proto.op_type.startswith("Global") else 0, None)
        axes = _axes(x, every if given is None else given)
        term = _term(node, function, x, axes=axes)
        if node.get("keepdims", 1):
            return term
        return node.view_of(term).moved(lambda index: index.squeeze(axes), node.description)

    return rule


def _transpose(node: Node) -> Term:
    x = node.data()
    return formulas.transposition(node.description, x, tuple(node.get("perm", range(len(x.shape))[::-1])))


def _reshape(node: Node) -> Data | list[View]:
    """A Reshape that only moves axes of size 1 is a transpose, and so may be part of a formula."""
    x = node.data()
    new = evaluated(node.proto, node.opset, [np.broadcast_to(False, x.shape), node.optional(1)])[0].shape
    if len(new) != len(x.shape) or [size for size in new if size != 1] != [size for size in x.shape if size != 1]:
        return _layout_operator(node)
    olds, news = (np.argsort(np.equal(shape, 1), kind="stable") for shape in (x.shape, new))
    return formulas.transposition(node.description, x, tuple(olds[np.argsort(news)].tolist()))


def _layout_operator(node: Node) -> list[View]:
    def output(number: int, index: Array) -> Array:
        return evaluated(node.proto, node.opset, [index, *node.inputs[1:]])[number]

    for position in range(1, len(node.inputs)):
        node.optional(position)
    return [node.view().moved(partial(output, number), node.description) for number in range(len(node.proto.output))]


def _pad(node: Node) -> View:
    x, mode = node.view(), node.get("mode", "constant")
    pads = np.zeros((len(x.shape), 2), int)
    axes, given = node.optional(3), node.optional(2, "value")
    pads[slice(None) if axes is None else axes] = node.constant(1, "pads").reshape(2, -1).T
    value = 0 if given is None else given.item()
    if pads.max() > 0 and mode == "constant" and not (value == 0 or value < _AS_LOW_AS_ANY):
        raise Unsupported(f"`pad` has no constant but zero, and this is {value:g}")
    if prod((x.shape + pads.clip(0).sum(1)).tolist()) > max(MAX_PADDED_PIXELS, MAX_PADDED_GROWTH * x.index.size):
        raise Unsupported(f"its padding is past the limit of {MAX_PADDED_GROWTH} times the map's own size")
    kept = tuple(slice(-min(before, 0), min(after, 0) or None) for before, after in pads)
    fill: Any = {"constant_values": LOWEST if value else ZERO} if mode == "constant" else {}
    if mode != "constant" and pads.min() < 0 < pads.max():
        raise Unsupported(f"it both cuts and pads by {mode}")
    return x.moved(lambda index: np.pad(index, pads.clip(0), mode, **fill)[kept], node.description)


def _concat(node: Node) -> View:
    parts = [node.view(position) for position in range(len(node.inputs))]
    result = view_layers.concat(parts, node.get("axis", 1))
    return result if result in parts else result.moved(np.asarray, node.description)


def _matmul(node: Node) -> View:
    matrix = node.constant(1)
    if not 2 <= matrix.ndim <= len(node.data().shape) + 1 or prod(matrix.shape[:-2]) > 1:
        raise Unsupported("its weights must be one matrix")
    return view_layers.matmul(node.view(), matrix.reshape(matrix.shape[-2:]).T, None)


def _gemm(node: Node) -> View:
    x, matrix, bias = node.view(), node.constant(1), node.optional(2)
    if len(x.shape) != 2 and node.get("transA"):
        raise Unsupported("it transposes a map")
    x = x.moved(np.transpose, node.description) if node.get("transA") else x
    matrix = (matrix if node.get("transB") else matrix.T) * node.get("alpha", 1.0)
    if bias is not None:
        rows = np.broadcast_to(bias, (*bias.shape[:-1], len(matrix))).reshape(-1, len(matrix))
        if (rows[1:] != rows[0]).any():
            raise Unsupported("its bias differs from sample to sample")
        bias = rows[0] * node.get("beta", 1.0)
    return view_layers.matmul(x, matrix, bias)


def _over_channels(x: Data, values: Array) -> Array:
    return values.reshape(-1, *[1] * (len(x.shape) - 2))


def _prelu(node: Node) -> View:
    x, slope = node.view(), node.constant(1)
    return view_layers.prelu(x, _over_channels(x, slope) if node.opset < 7 and slope.ndim == 1 else slope)


def _batchnorm(node: Node) -> View:
    if node.get("training_mode") or any(node.proto.output[1:]):
        raise Unsupported(_IN_TRAINING)
    x = node.view()
    x, tables = view_layers.by_channel(x, *(_over_channels(x, node.constant(position)) for position in range(1, 5)))
    weights = dict(zip(("weight", "bias", "running_mean", "running_var"), tables, strict=True))
    momentum = round(1 - node.get("momentum", 0.9), 6)
    return x.on(make_layer("batchnorm", x.layer, weights=weights, momentum=momentum, eps=_epsilon(node)))


def _epsilon(node: Node) -> float:
    return float(f"{node.get('epsilon', 1e-5):.7g}")  # float32's digits


def _instance_norm(node: Node) -> View:
    x = node.view()
    gain, offset = (_over_channels(x, node.constant(position)) for position in (1, 2))
    return view_layers.normalized(x, _axes(x, slice(2, None)), _epsilon(node), gain, offset)


def _group_norm(node: Node) -> View:
    x = node.view()
    grouped = x.reshaped((x.shape[0], node.get("num_groups"), -1))
    result = view_layers.normalized(grouped, (2,), _epsilon(node), np.array(1), np.array(0)).reshaped(x.shape)
    # Before opset 21, the scale and bias were per group.
    gain, offset = (values.repeat(x.shape[1] // len(values)) for values in (node.constant(1), node.constant(2)))
    return view_layers.affine(result, _over_channels(x, gain), _over_channels(x, offset))


def _layer_norm(node: Node) -> View:
    x, offset = node.view(), node.optional(2)
    axes = _axes(x, slice(node.get("axis", -1), None))
    return view_layers.normalized(x, axes, _epsilon(node), node.constant(1), np.array(0) if offset is None else offset)


def _softmax(node: Node) -> View:
    x = node.view()
    axes = node.get("axis", -1) if node.opset >= 13 else slice(node.get("axis", 1), None)
    return view_layers.over_channels(x, "softmax" if node.proto.op_type == "Softmax" else "log_softmax", _axes(x, axes))


def _lp_normalization(node: Node) -> View:
    if node.get("p", 2) != 2:
        raise Unsupported("`l2norm` has p=2")
    return view_layers.over_channels(node.view(), "l2norm", _axes(node.data(), node.get("axis", -1)))


def _lrn(node: Node) -> View:
    if node.get("size") % 2 == 0:
        raise Unsupported("ONNX centres a window of even size otherwise than `lrn`")
    x = node.view().materialized(1)
    numbers: dict[str, Any] = {name: shortest(node.get(key, default)) for name, key, default in _LRN_ATTRIBUTES}
    return x.on(make_layer("lrn", x.layer, size=node.get("size"), **numbers))


def _dropout(node: Node) -> Data:
    ratio, training = node.optional(1, "ratio"), node.optional(2)
    rate = 0.5 if ratio is None else shortest(ratio.item())
    if training and rate:
        raise Unsupported(_IN_TRAINING)
    return view_layers.elementwise(node.view(), "dropout", rate=rate) if rate else node.data()


LAYOUT_OPERATORS = (
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "DepthToSpace", "SpaceToDepth"),
    *("Slice", "Split", "Gather", "GatherND", "Expand", "Tile"),
)
RULES: dict[str, Rule] = {
    **{operator: _arithmetic(function) for operator, function in FUNCTIONS.values() if operator != "Floor"},
    "Conv": conv_pool.conv,
    "ConvTranspose": conv_pool.deconv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": conv_pool.pool,
    "AveragePool": conv_pool.pool,
    "GlobalAveragePool": _reduction(np.mean),
    "GlobalMaxPool": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMax": _reduction(np.max),
    "ReduceSum": _reduction(np.sum),
    "ReduceL2": _reduction(np.linalg.norm),
    "LpNormalization": _lp_normalization,
    "LRN": _lrn,
    "BatchNormalization": _batchnorm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    **{operator: partial(_single_activation, kind, names) for kind, (operator, names) in OPERATORS.items()},
    "Clip": lambda node: _clip(node, node.data(), node.optional(1, "min"), node.optional(2, "max")),
    "PRelu": _prelu,
    "Celu": _celu,
    "Selu": _selu,
    "Gelu": lambda node: _activation(node, "gelu", approximate=node.get("approximate", "none")),
    "Swish": _swish,
    "HardSigmoid": _hard_sigmoid,
    "Mish": lambda node: _activation(node, "mish"),
    "Softsign": lambda node: _term(
        node, np.divide, node.data(), _term(node, np.add, _term(node, np.abs, node.data()), 1)
    ),
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "QuantizeLinear": rounded,
    "Dropout": _dropout,
    "Max": lambda node: _variadic(node, np.maximum),
    "Min": lambda node: _variadic(node, np.minimum),
    "Erfc": lambda node: _term(node, np.subtract, 1, _term(node, erf, node.data())),  # not ONNX's, but Keras writes it
    "Reciprocal": lambda node: _term(node, np.divide, 1, node.data()),
    "Abs": _arithmetic(np.abs),
    "Sign": _sign,
    "Greater": _arithmetic(np.greater),
    "GreaterOrEqual": _arithmetic(np.greater_equal),
    "Not": lambda node: _term(node, np.equal, node.data(), 0),
    "And": _arithmetic(np.multiply),
    "Or": _arithmetic(np.maximum),
    "Sum": lambda node: _variadic(node, np.add),
    "Mean": lambda node: _term(node, np.divide, _variadic(node, np.add), len(node.inputs)),
    "Concat": _concat,
    "Resize": resize.resize,
    "Upsample": resize.resize,
    "Pad": _pad,
    "Identity": Node.data,
    "Cast": _cast,
    "CastLike": _cast,
    **dict.fromkeys(LAYOUT_OPERATORS, _layout_operator),
    "Transpose": _transpose,
    "Reshape": _reshape,
}

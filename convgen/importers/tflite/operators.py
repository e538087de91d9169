"""A rule for each TensorFlow Lite operator. It gives the name of its ONNX result, or a list of them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from convgen.importers.layer_specs import Unsupported
from convgen.importers.tflite.writer import BOUNDS, Writer


def _conv(node: Writer, order: Sequence[int], activation: int) -> str:
    weights = node.constant(1).transpose(order)
    dilations = [node.option(activation + each, default=1) for each in (2, 1)]
    options = {"group": node.tensor(0).shape[3] // weights.shape[1], "dilations": dilations, **node.window()}
    return node.activated(node.channels_first("Conv", node.input(), weights, *node.bias(2), **options), activation)


def _conv_3d(node: Writer) -> str:
    strides, dilations = ([node.option(first + each, default=1) for each in (0, 2, 1)] for first in (1, 5))
    options = node.window() | {"strides": strides, "dilations": dilations}
    weights = node.constant(1).transpose(4, 3, 0, 1, 2)
    return node.activated(node.channels_first("Conv", node.input(), weights, *node.bias(2), **options), 4)


def _transposed_conv(node: Writer) -> str:
    weights, strides = node.constant(1).transpose(3, 0, 1, 2), node.window()["strides"]
    full = (np.array(node.tensor(2).shape[1:3]) - 1) * strides + weights.shape[2:]
    surplus = full - node.op.outputs[0].shape[1:3]
    cut = surplus.clip(0)
    sizes = {"pads": [*cut // 2, *cut - cut // 2], "output_padding": [*cut - surplus], "strides": strides}
    return node.activated(node.channels_first("ConvTranspose", node.input(2), weights, *node.bias(3), **sizes), 3)


def _pool(operator: str, node: Writer) -> str:
    size = [node.option(4), node.option(3)]
    return node.activated(node.channels_first(operator, node.input(), kernel_shape=size, **node.window()), 5)


def _dense(node: Writer) -> str:
    if node.option(1, "b"):
        raise Unsupported(f'the weights for "{node.op.outputs[0].name}" are shuffled')
    weights = node.constant(1)
    x = node("Reshape", node.input(), [*node.op.outputs[0].shape[:-1], weights.shape[1]])
    bias = node.bias(2)
    x = node("MatMul", x, weights.T)
    return node.activated(node("Add", x, *bias) if bias else x, 0)


def _pad(node: Writer, mode: str = "constant") -> str:
    return node("Pad", node.input(), node.constant(1).T.ravel(), *(each.ravel()[0] for each in node.bias(2)), mode=mode)


def _mirror_pad(node: Writer) -> str:
    if node.option(0, "b") and node.constant(1).max() > 1:
        raise Unsupported(f'"{node.op.outputs[0].name}" is padded symmetrically, which no layer does')
    return _pad(node, "edge" if node.option(0, "b") else "reflect")


def _resize(node: Writer, mode: str, corners_field: int) -> str:
    aligns, centres = (node.option(corners_field + each, "?") for each in (0, 1))
    coordinates = "align_corners" if aligns else "half_pixel" if centres else "asymmetric"
    rounding = "round_prefer_ceil" if aligns or centres else "floor"
    batch, height, width, channels = node.op.outputs[0].shape
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    return node.channels_first("Resize", node.input(), "", "", [batch, channels, height, width], **options)


def _strided_slice(node: Writer) -> str:
    if node.option(2) or node.option(3):
        raise Unsupported(f'the slice "{node.op.outputs[0].name}" has an ellipsis or a new axis')
    starts, stops, steps = (node.constant(position) for position in (1, 2, 3))
    axes = np.arange(len(starts))
    from_start, to_end, is_index = (node.option(field) >> axes & 1 for field in (0, 1, 4))
    far = np.sign(steps) * 2**31
    starts = np.where(from_start, -far, starts)
    stops = np.where(is_index, starts % node.tensor(0).shape[: len(axes)] + 1, np.where(to_end, far, stops))
    return _reshape(node, node("Slice", node.input(), starts, stops, axes, steps))


def _slice(node: Writer) -> str:
    return node("Slice", node.input(), node.constant(1), node.constant(1) + node.op.outputs[0].shape)


def _reshape(node: Writer, x: str | None = None) -> str:
    return node("Reshape", x or node.input(), node.op.outputs[0].shape)


def _softmax(node: Writer) -> str:
    beta = node.option(0, "f")
    return node("Softmax", node.input() if beta == 1 else node("Mul", node.input(), beta), axis=-1)


def _arithmetic(operator: str, node: Writer) -> str:
    return node.activated(node(operator, node.input(0), node.input(1)), 0)


def _plain(operator: str, node: Writer) -> str:
    return node(operator, *node.inputs())


def _reduce(operator: str, node: Writer) -> str:
    return node(operator, node.input(), node.constant(1).ravel(), keepdims=int(node.option(0, "?")))


def _concat(node: Writer) -> str:
    return node.activated(node("Concat", *node.inputs(), axis=node.option(0)), 1)


def _pack(node: Writer) -> str:
    axis = node.option(1)
    return node("Concat", *(node("Unsqueeze", each, [axis]) for each in node.inputs()), axis=axis)


def _parts(node: Writer, position: int, axis: int) -> list[str]:
    """Cuts an input into the operator's results."""
    size, results = node.tensor(position).shape[axis], node.op.outputs
    lengths = [size * prod(each.shape) // prod(node.tensor(position).shape) for each in results]
    bounds = pairwise(accumulate(lengths, initial=0))
    parts = (node("Slice", node.input(position), [start], [stop], [axis]) for start, stop in bounds)
    return [node("Reshape", part, result.shape) for part, result in zip(parts, results, strict=True)]


def _gather(node: Writer) -> str:
    if node.option(1):
        raise Unsupported(f'the GATHER for "{node.op.outputs[0].name}" has batch axes')
    return node("Gather", node.input(), node.constant(1), axis=node.option(0))


def _cast(node: Writer) -> str:
    if (result := node.op.outputs[0]).dtype.kind != "f":
        raise Unsupported(f'the CAST for "{result.name}" rounds to whole numbers, and layers work in floats')
    return node("Identity", node.input())


_PLAIN = {"LOGISTIC": "Sigmoid", "HARD_SWISH": "HardSwish", "PRELU": "PRelu", "MAXIMUM": "Max", "MINIMUM": "Min"}
_PLAIN |= {name: name.title() for name in ("RELU", "TANH", "ELU", "EXP", "LOG", "SQRT", "ABS", "NEG", "POW")}
_PLAIN |= {"QUANTIZE": "Identity", "DEQUANTIZE": "Identity", "LOG_SOFTMAX": "LogSoftmax"}
_PLAIN |= {"SIN": "Sin", "COS": "Cos", "ADD_N": "Sum", "SIGN": "Sign", "SELECT": "Where", "SELECT_V2": "Where"}
_PLAIN |= {"LESS": "Less", "LESS_EQUAL": "LessOrEqual", "GREATER": "Greater", "GREATER_EQUAL": "GreaterOrEqual"}
_REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_MAX": "ReduceMax"}
LINEAR = ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
RULES: dict[str, Callable[[Writer], str | list[str]]] = {
    "CONV_2D": lambda node: _conv(node, (0, 3, 1, 2), 3),
    "DEPTHWISE_CONV_2D": lambda node: _conv(node, (3, 0, 1, 2), 4),
    "CONV_3D": _conv_3d,
    "TRANSPOSE_CONV": _transposed_conv,
    "FULLY_CONNECTED": _dense,
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "SOFTMAX": _softmax,
    "CONCATENATION": _concat,
    "PACK": _pack,
    "UNPACK": lambda node: _parts(node, 0, node.option(1)),
    "SPLIT": lambda node: _parts(node, 1, node.constant(0).item()),
    "SPLIT_V": lambda node: _parts(node, 0, node.constant(2).item()),
    "GATHER": _gather,
    "TILE": lambda node: node("Tile", node.input(), node.constant(1)),
    "CAST": _cast,
    "SQUARE": lambda node: node("Pow", node.input(), 2.0),
    "SQUARED_DIFFERENCE": lambda node: node("Pow", node("Sub", *node.inputs()), 2.0),
    "RSQRT": lambda node: node("Reciprocal", node("Sqrt", node.input())),
    "L2_NORMALIZATION": lambda node: node.activated(node("LpNormalization", node.input(), axis=-1), 0),
    "RELU_0_TO_1": lambda node: node("Clip", node.input(), 0.0, 1.0),
    "RELU6": lambda node: node("Clip", node.input(), *BOUNDS[3]),
    "RELU_N1_TO_1": lambda node: node("Clip", node.input(), *BOUNDS[2]),
    "LEAKY_RELU": lambda node: node("LeakyRelu", node.input(), alpha=float(node.option(0, "f"))),
    "GELU": lambda node: node("Gelu", node.input(), approximate="tanh" if node.option(0, "?") else "none"),
    "TRANSPOSE": lambda node: node("Transpose", node.input(), perm=node.constant(1).tolist()),
    "DEPTH_TO_SPACE": lambda node: node.channels_first("DepthToSpace", node.input(), blocksize=node.option(0)),
    "SPACE_TO_DEPTH": lambda node: node.channels_first("SpaceToDepth", node.input(), blocksize=node.option(0)),
    "RESIZE_BILINEAR": lambda node: _resize(node, "linear", 2),
    "RESIZE_NEAREST_NEIGHBOR": lambda node: _resize(node, "nearest", 0),
    "STRIDED_SLICE": _strided_slice,
    "SLICE": _slice,
    "MIRROR_PAD": _mirror_pad,
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    **dict.fromkeys(RESHAPES, _reshape),
    **{name: partial(_arithmetic, name.title()) for name in ("ADD", "SUB", "MUL", "DIV")},
    **{name: partial(_reduce, operator) for name, operator in _REDUCTIONS.items()},
    **{name: partial(_plain, operator) for name, operator in _PLAIN.items()},
}

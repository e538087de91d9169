"""Each layer as the operators that PyTorch would export, as runtimes are tuned for those."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod, sqrt
from typing import Any

import numpy as np
import onnx

from convgen.exporters.onnx.activations import FORMULA_OPERATORS, OPERATORS, applied
from convgen.exporters.onnx.sound import features
from convgen.exporters.onnx.writer import Writer
from convgen.graph.geometry import adaptive_average, nearest, padded
from convgen.graph.network import Array
from convgen.layers.formulas import interpreted

_MAX_OFFSET = 1000  # |mean| / std of the input, up to which float32 still resolves 1e-4 std


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in padding]


def _input(node: Writer, x: str, **_: Any) -> str:
    """The input is float64 where rounding it to float32 before subtracting the mean would lose precision."""
    mean, std = node.values("mean"), node.values("std")
    raw, is_wide = x, mean.dtype == np.float64 and (abs(mean) > _MAX_OFFSET * abs(std)).any()
    if mean.any():
        x = node("Sub", x, node.per_channel("mean", np.float64 if is_wide else np.float32))
    if is_wide:
        node.graph.wide_inputs.add(node.layer.name)
        x = node("Cast", x, to=onnx.TensorProto.FLOAT)
    x = node("Div", x, node.per_channel("std")) if (std != 1).any() else x
    node.graph.unscaled[x] = raw
    return x


def _conv(node: Writer, x: str, roles: Sequence[str] = ("weight", "bias"), **arguments: Any) -> str:
    _, channels, *kernel = node.values(roles[0]).shape
    window = node.window(kernel_shape=kernel, strides=arguments["stride"], dilations=arguments["dilation"])
    groups = node.shapes[0][0] // channels
    return node("Conv", x, *node.weights(*roles), pads=_pads(node.padding), group=groups, **window)


def _separable(node: Writer, x: str, **arguments: Any) -> str:
    x = _conv(node, x, ["depthwise.weight"], **arguments)
    return node("Conv", x, *node.weights("pointwise.weight", "pointwise.bias"), kernel_shape=node.each_axis(1))


def _deconv(node: Writer, x: str, kernel: Any, stride: Any, dilation: Any, output_pad: Any, **rest: Any) -> str:
    """With a stride above the kernel size, `same` and `causal` give negative padding, which lengthens the output."""
    overhangs = [max(-after, 0) for _, after in node.padding]
    zeros, output_pads = np.divmod(np.add(output_pad, overhangs), node.each_axis(stride))
    if zeros.any():  # ONNX Runtime needs output_padding < stride; one more zero of input adds a stride
        x = node("Pad", x, [*[0] * (node.rank + 4), *zeros])
    options = node.window(kernel_shape=kernel, strides=stride, dilations=dilation, output_padding=output_pads.tolist())
    pads = [max(cut, 0) for cut in _pads(node.padding)]
    return node("ConvTranspose", x, *node.weights("weight", "bias"), pads=pads, group=rest["groups"], **options)


def _pool(node: Writer, operator: str, x: str, **attributes: Any) -> str:
    """Runtimes disagree on whether `ceil_mode` keeps a window that starts past the input, so none is left there."""
    kernel, sizes = node.each_axis(node.layer.arguments["size"]), node.shapes[0]
    befores, afters = np.transpose(node.padding)
    extents, strides = np.array([(each.extent, each.stride) for each in node.layer.geometry], int).T.tolist()
    overhangs = (np.array(node.layer.shape[1:]) - 1) * strides + extents - befores - sizes[1:]  # past the input's end
    if (np.maximum(befores, afters) >= kernel).any():  # with a dilation; ONNX Runtime takes no such pads
        x = node("Pad", x, [0, 0, *befores, 0, 0, *overhangs.clip(0)], -np.inf)
        return node(operator, x, kernel_shape=kernel, strides=strides, **attributes)
    ceil = bool((overhangs > afters).any())
    if ceil:
        afters = overhangs.clip(0, afters)
        if (overhangs < 0).any():
            x = _sliced(node, x, np.zeros_like(overhangs), sizes[1:] + overhangs.clip(max=0))
    pads = [*befores.tolist(), *afters.tolist()]
    return node(operator, x, kernel_shape=kernel, strides=strides, pads=pads, ceil_mode=ceil, **attributes)


def _sliced(node: Writer, x: str, starts: Array, ends: Array) -> str:
    return node("Slice", x, starts, ends, np.arange(2, 2 + node.rank))


def _batchnorm(node: Writer, x: str, momentum: float, eps: float, **_: Any) -> str:
    weights = node.weights("weight", "bias", "running_mean", "running_var")
    return node("BatchNormalization", x, *weights, epsilon=float(eps), momentum=1.0 - momentum)


def _groupnorm(node: Writer, x: str, groups: int, eps: float, **_: Any) -> str:
    """Avoids GroupNormalization, which is recent and changed its meaning in opset 21."""
    grouped = node.reshaped(x, [groups, prod(node.layer.shape) // groups])
    x = node("InstanceNormalization", grouped, np.ones(groups), np.zeros(groups), epsilon=float(eps))
    x = node("Mul", node.reshaped(x, node.layer.shape), node.per_channel("weight"))
    return node("Add", x, node.per_channel("bias"))


def _instancenorm(node: Writer, x: str, eps: float, **_: Any) -> str:
    channels = node.layer.shape[0]
    weights: Sequence[Any] = node.weights("weight", "bias") or (np.ones(channels), np.zeros(channels))
    return node("InstanceNormalization", x, *weights, epsilon=float(eps))


def _l2norm(node: Writer, x: str, eps: float) -> str:
    return node("Div", x, node("Clip", node("ReduceL2", x, axes=[1]), eps))


def _lrn(node: Writer, x: str, size: int, alpha: float, beta: float, k: float) -> str:
    """ONNX Runtime's LRN takes only images and odd sizes, and ONNX centres an even window otherwise than PyTorch."""
    channels, *spatial = shape = node.layer.shape
    if size % 2 and alpha:
        image = x if node.rank == 2 else node.reshaped(x, [channels, 1, prod(spatial)])
        x = node("LRN", image, size=size, alpha=float(alpha), beta=float(beta), bias=float(k))
        return x if node.rank == 2 else node.reshaped(x, shape)
    squares = node.reshaped(node("Mul", x, x), [1, channels, prod(spatial)])
    pads = [size // 2, 0, (size - 1) // 2, 0]
    means = node.reshaped(node("AveragePool", squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1), shape)
    return node("Div", x, node("Pow", node("Add", node("Mul", means, float(alpha)), float(k)), float(beta)))


def _layernorm(node: Writer, x: str, eps: float, **_: Any) -> str:
    last = [0, *range(2, 2 + node.rank), 1]
    x = node("Transpose", x, perm=last) if node.rank else x
    x = node("LayerNormalization", x, *node.weights("weight", "bias"), axis=-1, epsilon=float(eps))
    return node("Transpose", x, perm=np.argsort(last).tolist()) if node.rank else x


def _clamp(node: Writer, x: str, low: float | None, high: float | None) -> str:
    return node("Clip", x, *("" if bound is None else bound for bound in (low, high)))


def _activation(node: Writer, x: str, **arguments: Any) -> str:
    if node.layer.kind in OPERATORS:
        operator, attributes = OPERATORS[node.layer.kind]
        return node(operator, x, **{attributes[name]: float(value) for name, value in arguments.items()})
    return str(applied(node.layer.kind, x, lambda function, *inputs: node(function.operator, *inputs), **arguments))


def _gelu(node: Writer, x: str, approximate: str = "none") -> str:
    """Runtimes fuse the exact form into one kernel only if it is written this way."""
    if approximate != "none":
        return _activation(node, x, approximate=approximate)
    curve = node("Erf", node("Div", x, sqrt(2)))
    return node("Mul", node("Mul", x, node("Add", curve, 1.0)), 0.5)


def _upsample(node: Writer, x: str, factor: Any, mode: str, align_corners: bool, **_: Any) -> str:
    olds, news = np.array(node.shapes[0]), np.array(node.layer.shape)
    factors = news / olds if factor is None else np.where(news == olds, 1, [1, *node.each_axis(factor)])
    if mode == "nearest" and (factors % 1).any():  # Resize would compute source indices in floats
        for axis in range(1, 1 + node.rank):
            matrix = nearest(olds[axis], news[axis], None if factor is None else float(factors[axis]))
            x = node("Gather", x, matrix.starts, axis=axis + 1)
        return x
    if not (factors % 1).any():
        extent: list[Any] = [[1.0, *factors]]
    elif align_corners or np.allclose(olds * factors, news, rtol=1e-12):
        extent = ["", node("Concat", node("Shape", x, end=1), news, axis=0)]
    else:  # rounding a factor to float32 must not lower a size
        singles = factors.astype(np.float32)
        extent = [[1.0, *np.where(singles < factors, np.nextafter(singles, np.inf), singles)]]
    if mode == "nearest":
        return node("Resize", x, "", *extent, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    alignment = "align_corners" if align_corners else "half_pixel"
    return node("Resize", x, "", *extent, mode="linear", coordinate_transformation_mode=alignment)


def _adaptive_avgpool(node: Writer, x: str, **_: Any) -> str:
    """One AveragePool where the windows are regular, and else a matrix product along each axis."""
    matrices = list(map(adaptive_average, node.shapes[0][1:], node.layer.shape[1:]))
    if all(each.size % len(each.starts) == 0 for each in matrices):
        kernel = [len(each.weights[0]) for each in matrices]
        return node("AveragePool", x, kernel_shape=kernel, strides=kernel)
    for matrix in reversed(matrices):
        weights = np.zeros((matrix.size, len(matrix.starts)))
        for result, (start, band) in enumerate(zip(matrix.starts, matrix.weights, strict=True)):
            weights[start : start + len(band), result] = band
        x = node("Transpose", node("MatMul", x, weights), perm=[0, 1, node.rank + 1, *range(2, node.rank + 1)])
    return x


def _pad(node: Writer, x: str, margins: Any, mode: str) -> str:
    sides = [(each, each) if isinstance(each, int) else each for each in node.each_axis(margins)]
    if mode != "circular":
        name = {"zeros": "constant", "reflect": "reflect", "replicate": "edge"}[mode]
        return node("Pad", x, _pads([(0, 0), (0, 0), *sides]), mode=name)
    for axis, (size, (before, after)) in enumerate(
        zip(node.shapes[0][1:], sides, strict=True), 2
    ):  # Pad wraps from opset 19
        x = node("Gather", x, padded(size, before, after, mode).starts, axis=axis)
    return x


def _shuffle(node: Writer, x: str, groups: int) -> str:
    channels, *spatial = node.layer.shape
    x = node.reshaped(x, [groups, channels // groups, *spatial])
    return node.reshaped(node("Transpose", x, perm=[0, 2, 1, *range(3, 3 + node.rank)]), node.layer.shape)


def _pixel_unshuffle(node: Writer, x: str, factor: Any) -> str:
    split = np.column_stack([node.layer.shape[1:], node.each_axis(factor)]).ravel()
    order = [0, 1, *range(3, 2 + len(split), 2), *range(2, 2 + len(split), 2)]
    return node.reshaped(node("Transpose", node.reshaped(x, [node.shapes[0][0], *split]), perm=order), node.layer.shape)


def _reduce(node: Writer, x: str, how: str) -> str:
    return node("ReduceSum", x, [1]) if how == "sum" else node(f"Reduce{how.capitalize()}", x, axes=[1])


def _pixel_shuffle(node: Writer, x: str, factor: Any) -> str:
    factors = node.each_axis(factor)
    if factors == factors[:1] * 2:  # a square block in 2-D
        return node("DepthToSpace", x, blocksize=factors[0], mode="CRD")
    x = node.reshaped(x, [node.layer.shape[0], *factors, *node.shapes[0][1:]])
    order = [0, 1, *(each for axis in range(2, 2 + node.rank) for each in (axis + node.rank, axis))]
    return node.reshaped(node("Transpose", x, perm=order), node.layer.shape)


def _crop(node: Writer, x: str, at: str, **_: Any) -> str:
    sizes = np.array(node.layer.shape[1:])
    starts = (node.shapes[0][1:] - sizes) * ("start", "center", "end").index(at) // 2
    return _sliced(node, x, starts, starts + sizes)


def _broadcastable(node: Writer, inputs: Sequence[str]) -> list[str]:
    """ONNX aligns shapes at their last axes, and convgen at the channels."""
    return [
        name if len(shape) > node.rank else node("Unsqueeze", name, np.arange(len(shape) + 1, 2 + node.rank))
        for name, shape in zip(inputs, node.shapes, strict=True)
    ]


def _merge(operator: str) -> Callable[..., str]:
    return lambda node, *inputs, **_: reduce(partial(node, operator), _broadcastable(node, inputs))


class _Booleans(str):
    """The name of a comparison's result."""


def _map(node: Writer, *inputs: str, formula: Any) -> str:
    names = dict(zip(node.layer.inputs, _broadcastable(node, inputs), strict=True))

    def number(value: Any) -> Any:
        return node("Cast", value, to=onnx.TensorProto.FLOAT) if isinstance(value, _Booleans) else value

    def call(function: str, first: Any, *others: Any) -> str:
        if function == "where":
            condition = first if isinstance(first, _Booleans) else call("!=", first, 0.0)
            return node("Where", condition, *map(number, others))
        if function == "!=":
            return _Booleans(node("Not", call("==", first, *others)))
        result = node(FORMULA_OPERATORS[function], *map(number, (first, *others)))
        return _Booleans(result) if function[0] in "<=>" else result

    return str(number(interpreted(formula, lambda value: names[value.name], call)))


RULES: dict[str, Callable[..., str]] = {
    "input": _input,
    "conv": _conv,
    "whiten": lambda node, x, **_: _conv(node, x, stride=1, dilation=1),
    "detect": lambda node, x, **_: _conv(node, x, stride=1, dilation=1),
    "depthwise": _conv,
    "separable": _separable,
    "deconv": _deconv,
    "filter": lambda node, x, **arguments: _conv(node, x, ["kernel"], **arguments),
    "dense": lambda node, x, **_: node("Gemm", x, *node.weights("weight", "bias"), transB=1),
    "maxpool": lambda node, x, **given: _pool(node, "MaxPool", x, dilations=node.each_axis(given["dilation"])),
    "avgpool": lambda node, x, count_pad, **_: _pool(node, "AveragePool", x, count_include_pad=count_pad),
    "global_avgpool": lambda node, x: node("Flatten", node("GlobalAveragePool", x)),
    "global_maxpool": lambda node, x: node("Flatten", node("GlobalMaxPool", x)),
    "adaptive_avgpool": _adaptive_avgpool,
    "reduce": _reduce,
    "batchnorm": _batchnorm,
    "instancenorm": _instancenorm,
    "l2norm": _l2norm,
    "lrn": _lrn,
    "groupnorm": _groupnorm,
    "layernorm": _layernorm,
    "relu6": lambda node, x: _clamp(node, x, 0.0, 6.0),
    "clamp": _clamp,
    "prelu": lambda node, x, **_: node("PRelu", x, node.per_channel("weight")),
    "gelu": _gelu,
    "hardsigmoid": lambda node, x: node("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "softmax": lambda node, x: node("Softmax", x, axis=1),
    "log_softmax": lambda node, x: node("LogSoftmax", x, axis=1),
    # ONNX has no rate of 1, and drops only elements.
    "dropout": lambda node, x, rate, per_channel: x if per_channel or rate == 1 else node("Dropout", x, rate),
    "droppath": lambda node, x, rate: x,
    "scale": lambda node, x, factor, learn, **_: node("Mul", x, node.per_channel("weight") if learn else factor),
    "identity": lambda node, x: x,
    "flatten": lambda node, x: node("Flatten", x),
    "reshape": lambda node, x, shape: node.reshaped(x, shape),
    "upsample": _upsample,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "shuffle": _shuffle,
    "permute": lambda node, x, order: node("Transpose", x, perm=[0, *(axis + 1 for axis in order)]),
    "slice": lambda node, x, start, stop: node("Slice", x, [start], [node.shapes[0][0] if stop is None else stop], [1]),
    "pad": _pad,
    "crop": _crop,
    "map": _map,
    "melspectrogram": features,
    "mfcc": features,
    "add": _merge("Add"),
    "mul": _merge("Mul"),
    "concat": lambda node, *inputs, **_: node("Concat", *inputs, axis=1),
}


def rule_for(kind: str) -> Callable[..., str]:
    return RULES.get(kind) or _activation

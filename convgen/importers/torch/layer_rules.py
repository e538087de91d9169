"""Rules for convolutions, dense layers, norms, pools and resizing. Their parameters have PyTorch's names."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from convgen.importers import view_layers
from convgen.importers.layer_specs import LayerSpec, Shape, Unsupported, make_layer
from convgen.importers.layout_ops import BILINEAR, LayoutOp, upsampled, upsampling
from convgen.importers.torch.elementwise_rules import arithmetic
from convgen.importers.torch.translator import Translator, rule, spellings
from convgen.importers.views import CHANNELS_LAST, View, apply_ops
from convgen.importers.windows import Window, convolution, halves, pooling, transposed_convolution

_PLAIN = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
CONVOLUTIONS = (*_PLAIN, *_TRANSPOSED)


def _per_axis(value: Any, axes: int) -> Shape:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if not all(isinstance(each, int) for each in values):
        raise Unsupported("one of its sizes is no constant")
    return values * axes if len(values) == 1 else values


def _batched(t: Translator, x: Any, axes: int) -> View:
    if len(t.info(x).shape) != axes + 2:
        raise Unsupported("its input has no batch axis")
    return t.view(x)


def _window(view: View, kernel: Any, padding: Any, **options: Any) -> Window:
    axes = len(view.shape) - 2
    sizes = {name: _per_axis(value, axes) for name, value in options.items()}
    pads = None if isinstance(padding, str) else _per_axis(padding, axes) * 2
    window = Window.of(view, _per_axis(kernel, axes), pads=pads, **sizes)
    if padding == "same":
        window.pads[:] = halves(window.extents - 1)
    return window


def _of(layer: LayerSpec, channel_axis: int = 1) -> View:
    return View.of(layer, 1).with_axis(1, channel_axis)


@rule(*_PLAIN)
def conv(
    t: Translator,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> View:
    kernel = t.weight(weight)
    window = _window(_batched(t, input, kernel.ndim - 2), kernel.shape[2:], padding, strides=stride, dilations=dilation)
    result = convolution(window, kernel, bias and t.weight(bias), groups)
    t.bind(result.layer, weight=weight, bias=bias)
    return result


@rule(*_TRANSPOSED)
def deconv(
    t: Translator,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> View:
    kernel, options = t.weight(weight), {"strides": stride, "dilations": dilation, "output_pads": output_padding}
    window = _window(_batched(t, input, kernel.ndim - 2), kernel.shape[2:], padding, **options)
    result = transposed_convolution(window, kernel, bias and t.weight(bias), groups)
    t.bind(result.layer, weight=weight, bias=bias)
    return result


@rule(F.linear)
def linear(t: Translator, input: Any, weight: Any, bias: Any = None) -> View:
    if len(t.info(weight).shape) != 2 or len(t.info(input).shape) < 2:
        raise Unsupported("its weights are no matrix, or its input has no batch axis")
    source = t.view(input, CHANNELS_LAST).with_axis(CHANNELS_LAST, 1).to_layer()
    layer = view_layers.channel_matmul(source, t.weight(weight), bias and t.weight(bias))
    t.bind(layer, weight=weight, bias=bias)
    return _of(layer, CHANNELS_LAST)


@rule(F.batch_norm)
def batch_norm(
    t: Translator,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> View:
    if training and t.is_for_model:
        raise Unsupported("it keeps no running statistics")
    for node in filter(None, (running_mean, running_var)) if training else ():
        if node.op != "placeholder" or (t.info(node).strides, t.info(node).dtype) != ((1,), t.precision):
            raise Unsupported("its running statistics are no plain buffers")
    weights = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    options = {"momentum": momentum or 0.0, "eps": eps, "frozen": not (training or t.is_for_model)}
    return _of(t.weighted("batchnorm", t.view(input).to_layer(), weights, **options))


@rule(F.group_norm)
def group_norm(
    t: Translator, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> View:
    weights = {"weight": weight, "bias": bias}
    return _of(t.weighted("groupnorm", t.view(input).to_layer(), weights, groups=num_groups, eps=eps))


@rule(F.instance_norm)
def instance_norm(
    t: Translator,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> View:
    if running_mean or running_var:
        raise Unsupported("`instancenorm` keeps no running statistics")
    if weight or bias:
        return group_norm(t, input, t.shape[1], weight, bias, eps)
    return _of(make_layer("instancenorm", t.view(input).to_layer(), eps=eps))


@rule(F.layer_norm)
def layer_norm(
    t: Translator, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> View:
    if len(_per_axis(normalized_shape, 1)) != 1 or len(t.info(input).shape) < 2:
        raise Unsupported("`layernorm` works over one axis of each sample")
    source = t.view(input, CHANNELS_LAST).with_axis(CHANNELS_LAST, 1).to_layer()
    return _of(t.weighted("layernorm", source, {"weight": weight, "bias": bias}, eps=eps), CHANNELS_LAST)


@rule(F.local_response_norm)
def lrn(t: Translator, input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> View:
    return _of(make_layer("lrn", t.view(input).to_layer(), size=size, alpha=alpha, beta=beta, k=k))


@rule(F.prelu, "prelu")
def prelu(t: Translator, input: Any, weight: Any) -> View:
    per_channel = t.weight(weight).size > 1
    return _of(t.weighted("prelu", t.view(input).to_layer(), {"weight": weight}, per_channel=per_channel))


def _over_channels(kind: str, t: Translator, input: Any, dim: Any, **arguments: Any) -> View:
    (axis,) = t.axes(input, dim)
    return _of(make_layer(kind, t.view(input, axis).with_axis(axis, 1).to_layer(), **arguments), axis)


def softmax(kind: str, t: Translator, input: Any, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None) -> View:
    if dim is None:
        raise Unsupported("it names no axis")
    return _over_channels(kind, t, input, dim)


for _kind in ("softmax", "log_softmax"):
    rule(*spellings(_kind))(partial(softmax, _kind))


@rule(F.normalize)
def normalize(t: Translator, input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> View:
    if p != 2 or not isinstance(dim, int):
        raise Unsupported("`l2norm` takes the Euclidean length along one axis")
    return _over_channels("l2norm", t, input, dim, eps=eps)


def max_pool(
    axes: int,
    t: Translator,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> View:
    window = _window(_batched(t, input, axes), kernel_size, padding, strides=stride or kernel_size, dilations=dilation)
    return pooling(window, "maxpool", ceil_mode=ceil_mode, count_pad=False)


def avg_pool(
    axes: int,
    t: Translator,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> View:
    if divisor_override:
        raise Unsupported("`avgpool` has no other divisor")
    window = _window(_batched(t, input, axes), kernel_size, padding, strides=stride or kernel_size)
    return pooling(window, "avgpool", ceil_mode=ceil_mode, count_pad=count_include_pad)


def adaptive_pool(
    kind: str, axes: int, t: Translator, input: Any, output_size: Any, return_indices: bool = False
) -> View:
    source, sizes = _batched(t, input, axes).to_layer(), t.shape[2:]
    if prod(sizes) == 1:
        return _of(make_layer(f"global_{kind}", source)).reshaped(t.shape)
    if kind == "avgpool":
        return _of(make_layer("adaptive_avgpool", source, size=sizes))
    windows, remainders = np.divmod(source.shape[1:], sizes)
    if remainders.any():
        raise Unsupported("its windows differ in size")
    return _of(make_layer(kind, source, size=tuple(windows.tolist())))


for _axes in (1, 2, 3):
    rule(getattr(F, f"max_pool{_axes}d"), getattr(torch, f"max_pool{_axes}d"))(partial(max_pool, _axes))
    rule(getattr(F, f"avg_pool{_axes}d"))(partial(avg_pool, _axes))
    for _kind in ("avg", "max"):
        rule(getattr(F, f"adaptive_{_kind}_pool{_axes}d"))(partial(adaptive_pool, f"{_kind}pool", _axes))


def reduction(how: str, t: Translator, input: Any, dim: Any, keepdim: bool = False) -> View:
    view, axes = t.view(input), t.axes(input, dim)
    if how == "max" and not t.is_for_model:
        raise Unsupported("convgen's layers divide the gradient among equal values in another way")
    return view_layers.reduced(view, axes, how).reshaped(t.shape)


for _name, _how in (("mean", "mean"), ("sum", "sum"), ("amax", "max")):
    rule(*spellings(_name))(partial(reduction, _how))


@rule(*spellings("max"), omits_indices=True)
def maximum(t: Translator, input: Any, dim: Any, keepdim: bool = False) -> View | tuple[View, ...]:
    """Along an axis, or of two tensors."""
    return (reduction("max", t, input, dim),) if isinstance(dim, int) else arithmetic("max", t, input, dim)


@rule("norm", torch.norm)
def norm(t: Translator, input: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> View:
    if p not in (2, "fro"):
        raise Unsupported("it is not the Euclidean norm")
    return reduction("norm", t, input, dim)


@rule(torch.linalg.vector_norm)
def vector_norm(t: Translator, x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> View:
    return norm(t, x, ord, dim)


@rule(F.interpolate)
def interpolate(
    t: Translator,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> View:
    """PyTorch's positions depend on all these options, and on rounding. So they are compared on a probe."""
    source, sizes = t.view(input).to_layer(), t.shape[2:]
    probe = np.random.default_rng(0).random(source.shape[1:])
    arguments = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    expected = F.interpolate(torch.from_numpy(probe).to(t.precision)[None, None], *arguments)[0, 0].numpy()
    given = [tuple(np.broadcast_to(scale_factor, len(sizes)).tolist())] if scale_factor else []
    for factors, options in product([(None,) * len(sizes), *given], ({}, *BILINEAR)):
        if np.allclose(upsampled(probe, sizes, factors, **options), expected, rtol=0, atol=1e-4):
            by_size = upsampling(source.shape[1:], sizes, **options)
            return _of(
                apply_ops(source, [LayoutOp("upsample", {"factor": factors, **options}) if factors[0] else by_size])
            )
    raise Unsupported(f"at this size, `upsample` samples other positions than {mode}")


def shuffle(kind: str, t: Translator, input: Any, factor: int) -> View:
    return _of(make_layer(kind, _batched(t, input, 2).to_layer(), factor=factor))


for _kind in ("pixel_shuffle", "pixel_unshuffle"):
    rule(getattr(F, _kind))(partial(shuffle, _kind))


@rule(F.channel_shuffle)
def channel_shuffle(t: Translator, input: Any, groups: int) -> View:
    return _of(make_layer("shuffle", t.view(input).to_layer(), groups=groups))

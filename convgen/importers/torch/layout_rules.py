"""Rules for operators that only move elements. Their parameters have PyTorch's names."""

import operator
from functools import partial
from itertools import accumulate
from math import inf
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from convgen.importers import view_layers
from convgen.importers.layer_specs import Unsupported, make_layer
from convgen.importers.layout_ops import LOWEST, ZERO
from convgen.importers.torch.translator import Translator, channel_axis_of, rule
from convgen.importers.views import View

layout = partial(rule, is_layout=True)


def _named(*names: str) -> list[object]:
    return [*names, *(getattr(torch, name) for name in names if callable(getattr(torch, name, None)))]


@layout(
    *_named("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "to", "float")
)
def reshape(t: Translator, input: Any, *args: Any, **kwargs: Any) -> View:
    """Also copies and conversions that change no value."""
    if t.dtype not in (t.info(input).dtype, t.precision) or np.prod(t.info(input).shape[1:]) != np.prod(t.shape):
        raise Unsupported("it converts to another type")
    if any(isinstance(each, torch.dtype) and each != t.precision for each in (*args, *kwargs.values())):
        raise Unsupported("it converts to another type")
    view = t.view(input)
    return view if view.shape == t.shape else view.reshaped(t.shape)


@layout(*_named("permute"))
def permute(t: Translator, input: Any, *order: Any, dims: Any = None) -> View:
    first, *others = (axis % len(t.shape) for axis in np.ravel(dims or order).tolist())
    if first:
        raise Unsupported("it moves the batch axis")
    return t.view(input).moved(lambda index: index.transpose(first, *others))


@layout(*_named("transpose", "swapaxes"))
def transpose(t: Translator, input: Any, dim0: int, dim1: int) -> View:
    (first,), (second,) = t.axes(input, dim0), t.axes(input, dim1)
    return t.view(input).moved(lambda index: index.swapaxes(first, second))


@layout(*_named("movedim", "moveaxis"))
def movedim(t: Translator, input: Any, source: Any, destination: Any) -> View:
    t.axes(input, source), t.axes(input, destination)  # neither may be the batch's
    return t.view(input).moved(lambda index: np.moveaxis(index, source, destination))


@layout(*_named("narrow"))
def narrow(t: Translator, input: Any, dim: int, start: Any, length: int) -> View:
    (axis,) = t.axes(input, dim)
    if not isinstance(start, int):
        raise Unsupported("its start is no constant")
    return t.view(input).moved(lambda index: index.take(range(start, start + length), axis))


@layout("expand", "broadcast_to")
def expand(t: Translator, input: Any, *sizes: Any) -> View:
    view, shape = t.view(input), t.shape
    if len(view.shape) != len(shape):
        raise Unsupported("it adds an axis in front of the batch")
    return view.moved(lambda index: np.broadcast_to(index, shape))


@layout(operator.getitem)
def getitem(t: Translator, input: Any, key: Any) -> View:
    if isinstance(parts := t.views.get(input), tuple) and isinstance(key, int):
        part: View = parts[key]
        return part
    keys = key if isinstance(key, tuple) else (key,)
    numbers = (each for k in keys for each in ((k.start, k.stop, k.step) if isinstance(k, slice) else (k,)))
    if not all(each is None or each is ... or type(each) is int for each in numbers):
        raise Unsupported("it indexes by a tensor or a list")
    view = t.view(input)
    skips_batch = keys[:1] == (...,) and sum(each is not None for each in keys) <= len(view.shape)
    if keys[:1] != (slice(None),) and not skips_batch:
        raise Unsupported("it indexes the batch")
    return view.moved(lambda index: index[keys])


@layout(*_named("chunk", "split", "tensor_split"))
def split(t: Translator, input: Any, sections: Any, dim: int = 0) -> tuple[View, ...]:
    view, (axis,) = t.view(input), t.axes(input, dim)
    lengths = [result.shape[axis] for result in t.results]
    if sum(lengths) != view.shape[axis]:
        raise Unsupported("its parts overlap")
    parts = (slice(end - length, end) for end, length in zip(accumulate(lengths), lengths, strict=True))
    return tuple(view.moved(operator.itemgetter((*[slice(None)] * axis, part))) for part in parts)


@layout(F.pad, torch._C._nn.pad)
def pad(t: Translator, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> View:
    view = t.view(input)
    margins = [*[(0, 0)] * (len(view.shape) - len(pad) // 2), *zip(pad[-2::-2], pad[::-2], strict=True)]
    if margins[0] != (0, 0) or not all(isinstance(each, int) and each >= 0 for each in pad):
        raise Unsupported("it pads the batch, or by less than nothing")
    if mode != "constant":
        if margins[1] != (0, 0):
            raise Unsupported("its input has no batch axis")
        return View.of(make_layer("pad", view.to_layer(), margins=tuple(margins[2:]), mode=mode), 1)
    if value not in (None, 0, -inf):
        raise Unsupported(f"no layer pads with {value}")
    return view.moved(lambda index: np.pad(index, margins, constant_values=LOWEST if value else ZERO))


def dropout(
    per_channel: bool, t: Translator, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> View:
    """In evaluation mode. In training, `specialize` has made it a product with PyTorch's own mask."""
    if training and p:
        raise Unsupported("it draws random numbers")
    if not t.is_for_model or not p:
        return t.view(input)
    return View.of(make_layer("dropout", t.view(input).to_layer(), rate=p, per_channel=per_channel), 1)


layout(F.dropout)(partial(dropout, False))
layout(F.dropout1d, F.dropout2d, F.dropout3d)(partial(dropout, True))


@rule(torch.cat, torch.concat)
def cat(t: Translator, tensors: Any, dim: int = 0) -> View:
    if not isinstance(tensors, list | tuple):
        raise Unsupported("its parts are not listed")
    (axis,) = t.axes(tensors[0], dim)
    computed = next(filter(t.is_computed, tensors), None)
    channel_axis = channel_axis_of(t.view(computed)) if computed else axis
    return view_layers.concat([t.view(each, channel_axis) for each in tensors], axis)


@rule(torch.stack)
def stack(t: Translator, tensors: Any, dim: int = 0) -> View:
    if dim % len(t.shape) != 1 or len(t.shape) < 3:
        raise Unsupported("no layer stacks along this axis")
    return cat(t, tensors, 1).reshaped(t.shape)

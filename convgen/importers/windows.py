"""Layers for convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from convgen.graph.network import Array
from convgen.importers.layer_specs import LayerSpec, Shape, Unsupported, check_spatial_axes, make_layer, shortest
from convgen.importers.layout_ops import LOWEST, ZERO
from convgen.importers.view_layers import affine, channel_matmul
from convgen.importers.views import View, apply_ops

_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hardsigmoid", "softmax")
_MAX_FILTER_TAPS = 49  # a model file lists each tap


def _tuple(values: Array) -> tuple[Any, ...]:
    return tuple(values.tolist())


def halves(total: Array) -> Array:
    return np.column_stack([total // 2, total - total // 2])


@dataclass
class Window:
    """An operator's window. `table` has a row for each spatial axis, and the properties name its columns."""

    view: View
    table: Array
    is_same: bool = False  # the operator asks for `pad=same`

    @staticmethod
    def of(view: View, kernel: Shape, **options: Sequence[int] | None) -> "Window":
        """`strides`, `dilations` and `output_pads` have a number per axis. `pads` has the starts, then the ends."""
        axes = len(view.shape) - 2
        check_spatial_axes(axes, least=1)
        rows = [view.shape[2:], kernel, options.get("strides") or [1] * axes, options.get("dilations") or [1] * axes]
        if min(*rows[2], *rows[3]) < 1:
            raise Unsupported("it has a stride or a dilation below 1")
        pads = np.reshape(options.get("pads") or [0] * 2 * axes, (2, axes))
        return Window(view, np.array([*rows, *pads, options.get("output_pads") or [0] * axes]).T)

    sizes = property(lambda self: self.table[:, 0])
    kernel = property(lambda self: self.table[:, 1])
    strides = property(lambda self: self.table[:, 2])
    dilations = property(lambda self: self.table[:, 3])
    pads = property(lambda self: self.table[:, 4:6])
    output_pads = property(lambda self: self.table[:, 6])
    extents = property(lambda self: self.dilations * (self.kernel - 1) + 1)

    def same(self) -> Array:
        return halves((self.extents - 1 - (self.sizes - 1) % self.strides).clip(0))

    def drop_unit_axes(self, least: int) -> list[int]:
        """Exporters write 1-D and dense layers as 2-D ones. Drops the added axes, and returns their indices."""
        is_unit = (self.sizes == 1) & (self.kernel == 1) & ~self.pads.any(1) & (self.output_pads == 0)
        spare = len(self.table) - max(len(self.view.layer.shape) - 1, least)
        dropped = np.flatnonzero(is_unit)[: max(spare, 0)]
        self.table = np.delete(self.table, dropped, 0)
        self.view = self.view.reshaped((*self.view.shape[:2], *self.sizes))
        return [axis + 2 for axis in dropped.tolist()]

    def source(self, fills: tuple[int, ...], pool: bool = False) -> LayerSpec:
        """The window's input layer. A preceding Pad with one of the `fills` folds into the window's own padding."""
        layer, ops = self.view.layout_ops()
        if ops and ops[-1].kind == "pad":
            margins, fill = (ops[-1].arguments[key] for key in ("margins", "fill"))
            inner = apply_ops(layer, ops[:-1])
            fill = LOWEST if LOWEST in fills and inner.kind in _NEVER_NEGATIVE else fill
            if fill in fills and not (pool and ((self.pads + margins).max(1) >= self.extents).any()):
                self.pads[:] += margins
                self.sizes[:] = inner.shape[1:]
                return inner
        return apply_ops(layer, ops)

    def padding(self) -> Any:
        """The simplest `pad=` value, or None for no padding."""
        if self.is_same and (self.extents > 1).any() and np.array_equal(self.pads, self.same()):
            return "same"
        if not self.pads.any():
            return None
        if (self.pads[:, 0] == self.pads[:, 1]).all():
            return _tuple(self.pads[:, 0])
        if np.array_equal(self.pads, self.same()):
            return "same"
        causal = (self.pads[:, 0] == self.extents - 1).all() and not self.pads[:, 1].any()
        return "causal" if causal else tuple(map(_tuple, self.pads))

    def sliding(self) -> dict[str, Any]:
        return {"stride": _tuple(self.strides), "dilation": _tuple(self.dilations), "pad": self.padding() or "valid"}

    def result(self, layer: LayerSpec, dropped: list[int]) -> View:
        return View.of(layer, self.view.batch).moved(lambda index: np.expand_dims(index, dropped))


def _weights(weight: Array, window: Window, bias: Array | None) -> dict[str, Array]:
    return {"weight": weight.reshape(*weight.shape[:2], *window.kernel)} | ({} if bias is None else {"bias": bias})


def convolution(window: Window, weight: Array, bias: Array | None, groups: int) -> View:
    dropped = window.drop_unit_axes(least=int(groups > 1))
    source, weights = window.source((ZERO,)), _weights(weight, window, bias)
    options = {"kernel": _tuple(window.kernel), "bias": bias is not None, **window.sliding()}
    is_small = weight.shape[1] == 1 and weight[0].size <= _MAX_FILTER_TAPS and prod(window.kernel[:-2]) == 1
    if not source.shape[1:]:
        layer = channel_matmul(source, weights["weight"], bias)
    elif groups == 1 or groups != source.channels or len(weight) % groups:
        layer = make_layer("conv", source, weights=weights, filters=len(weight), groups=groups, **options)
    elif bias is None and len(weight) == groups and is_small and (weight == weight[0]).all():
        kernel = tuple(tuple(map(shortest, row)) for row in weights["weight"][0, 0].reshape(-1, window.kernel[-1]))
        layer = make_layer("filter", source, kernel=kernel, **window.sliding())
    else:
        layer = make_layer("depthwise", source, weights=weights, multiplier=len(weight) // groups, **options)
    return window.result(layer, dropped)


def transposed_convolution(window: Window, weight: Array, bias: Array | None, groups: int) -> View:
    dropped = window.drop_unit_axes(least=1)
    options = window.sliding()
    if (window.pads[:, 0] != window.pads[:, 1]).any():  # `same` and `causal` differ for `deconv`
        same = not window.output_pads.any() and np.array_equal(window.pads, halves(window.extents - window.strides))
        options["pad"] = "same" if same else tuple(map(_tuple, window.pads))
    options |= {"kernel": _tuple(window.kernel), "output_pad": _tuple(window.output_pads), "bias": bias is not None}
    source, weights = window.view.to_layer(), _weights(weight, window, bias)
    layer = make_layer("deconv", source, weights=weights, filters=weight.shape[1] * groups, groups=groups, **options)
    return window.result(layer, dropped)


def _dilated_average(window: Window, dropped: list[int], ceil: bool, count_pad: bool) -> View:
    """A `filter`, then a fixed scale for each pixel if windows differ in how many taps they count."""
    if prod(window.kernel[:-2]) > 1:
        raise Unsupported("`avgpool` has no dilation, and a `filter` stands in for it only within a slice")
    if (count := prod(_tuple(window.kernel))) > _MAX_FILTER_TAPS:
        raise Unsupported(f"`avgpool` has no dilation, and a `filter` stands in for it up to {_MAX_FILTER_TAPS} taps")
    befores, afters = window.pads.T.copy()
    if ceil:  # the last window may reach past the padding, if it starts before the input's end
        overhangs = -(window.sizes + befores + afters - window.extents) % window.strides
        window.pads[:, 1] += overhangs * (afters + overhangs < window.extents)
    kernel = tuple(map(_tuple, np.full(count, 1 / count).reshape(-1, window.kernel[-1])))
    layer = make_layer("filter", window.view.to_layer(), kernel=kernel, **window.sliding())
    view, gain = View.of(layer, window.view.batch), np.array(1.0)
    for axis, results in enumerate(layer.shape[1:]):
        starts, taps = np.arange(results) * window.strides[axis], np.arange(window.kernel[axis])
        places = starts[:, None] + taps * window.dilations[axis] - befores[axis]
        first, end = (-befores[axis], window.sizes[axis] + afters[axis]) if count_pad else (0, window.sizes[axis])
        if not (counted := ((first <= places) & (places < end)).sum(1)).all():
            raise Unsupported("one of its windows sees only padding")
        gain = np.multiply.outer(gain, len(taps) / counted)
    return affine(view, gain, np.array(0)).moved(lambda index: np.expand_dims(index, dropped))


def pooling(window: Window, kind: str, *, ceil_mode: bool, count_pad: bool) -> View:
    dropped = window.drop_unit_axes(least=1)
    unread = (window.sizes + window.pads.sum(1) - window.extents) % window.strides
    ceil = bool(ceil_mode and unread.any())
    count_pad = count_pad or not window.pads.any()
    if kind == "avgpool" and (window.extents != window.kernel).any():
        return _dilated_average(window, dropped, ceil, count_pad)
    fills = () if ceil else (LOWEST,) if kind == "maxpool" else (ZERO,) if count_pad else ()
    own_pads = window.pads.copy()
    source = window.source(fills, pool=True)
    if np.array_equal(window.kernel, window.sizes) and not window.pads.any():
        view = View.of(make_layer(f"global_{kind}", source), window.view.batch)
        return view.reshaped((*view.shape, *[1] * (len(window.sizes) + len(dropped))))
    # Keeps a `ceil_mode` that has no effect at this input size, as it may have one at another.
    ceil = ceil or (ceil_mode and np.array_equal(window.pads, own_pads))
    stride = None if np.array_equal(window.strides, window.kernel) else _tuple(window.strides)
    options: dict[str, Any] = {"count_pad": count_pad} if kind == "avgpool" else {"dilation": _tuple(window.dilations)}
    options |= {"stride": stride, "pad": window.padding() or 0, "ceil": ceil}
    layer = make_layer(kind, source, size=_tuple(window.kernel), **options)
    return window.result(layer, dropped)

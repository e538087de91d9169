"""Imports the operators that slide over a map: convolutions, pools and resizing."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from convgen.graph.network import Array
from convgen.interchange.computing import mixing
from convgen.interchange.moves import BILINEAR, LOWEST, ZERO, upsampled, upsampling
from convgen.interchange.nodes import Node, evaluated
from convgen.interchange.steps import Refusal, Shape, Step, layer, tidy
from convgen.interchange.views import CHANNELS_FIRST, CHANNELS_LAST, View, carried_out

_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hardsigmoid", "softmax")
_EXACT_FLOOR = ("nearest", "floor", "asymmetric")


def _plain(values: Array) -> tuple[Any, ...]:
    return tuple(values.tolist())


@dataclass
class _Window:
    """A node's window, with one row of `table` for each spatial axis."""

    view: View
    table: Array

    @staticmethod
    def of(node: Node, kernel: Shape) -> "_Window":
        view = node.view()
        axes = len(view.shape) - 2
        if not 1 <= axes <= 2:
            raise Refusal(f"its data has {axes} spatial axes, and convgen's layers have one or two")
        rows = [view.shape[2:], kernel, node.get("strides") or [1] * axes, node.get("dilations") or [1] * axes]
        pads = np.reshape(node.get("pads") or [0] * 2 * axes, (2, axes))
        return _Window(view, np.array([*rows, *pads, node.get("output_padding") or [0] * axes]).T)

    sizes = property(lambda self: self.table[:, 0])
    kernel = property(lambda self: self.table[:, 1])
    strides = property(lambda self: self.table[:, 2])
    dilations = property(lambda self: self.table[:, 3])
    pads = property(lambda self: self.table[:, 4:6])
    extras = property(lambda self: self.table[:, 6])
    extents = property(lambda self: self.dilations * (self.kernel - 1) + 1)

    def same(self) -> Array:
        total = (self.extents - 1 - (self.sizes - 1) % self.strides).clip(0)
        return np.column_stack([total // 2, total - total // 2])

    def settle_padding(self, rule: str) -> None:
        if rule != "NOTSET":
            self.pads[:] = {"VALID": 0, "SAME_UPPER": self.same(), "SAME_LOWER": self.same()[:, ::-1]}[rule]

    def drop_unit_axes(self, least: int) -> list[int]:
        """Exporters write 1-D and dense layers as 2-D ones. Gives the places of the axes that they added."""
        idle = (self.sizes == 1) & (self.kernel == 1) & ~self.pads.any(1) & (self.extras == 0)
        spare = len(self.table) - max(len(self.view.step.shape) - 1, least)
        dropped = np.flatnonzero(idle)[: max(spare, 0)]
        self.table = np.delete(self.table, dropped, 0)
        self.view = self.view.reshaped((*self.view.shape[:2], *self.sizes))
        return [axis + 2 for axis in dropped.tolist()]

    def source(self, fills: tuple[int, ...], pool: bool = False) -> Step:
        """The step to slide over. A Pad in front that has one of the `fills` joins the window's own padding."""
        step, moves = self.view.route()
        if moves and moves[-1].kind == "pad":
            margins, fill = (moves[-1].arguments[key] for key in ("margins", "fill"))
            inner = carried_out(step, moves[:-1])
            fill = LOWEST if LOWEST in fills and inner.kind in _NEVER_NEGATIVE else fill
            if fill in fills and not (pool and ((self.pads + margins).max(1) >= self.kernel).any()):
                self.pads[:] += margins
                self.sizes[:] = inner.shape[1:]
                return inner
        return carried_out(step, moves)

    def padding(self) -> Any:
        """In the plainest words."""
        if not self.pads.any():
            return None
        if (self.pads[:, 0] == self.pads[:, 1]).all():
            return _plain(self.pads[:, 0])
        if np.array_equal(self.pads, self.same()):
            return "same"
        causal = (self.pads[:, 0] == self.extents - 1).all() and not self.pads[:, 1].any()
        return "causal" if causal else tuple(map(_plain, self.pads))

    def sliding(self) -> dict[str, Any]:
        return {"stride": _plain(self.strides), "dilation": _plain(self.dilations), "pad": self.padding() or "valid"}

    def result(self, step: Step, dropped: list[int]) -> View:
        return View.of(step, self.view.batch).moved(lambda index: np.expand_dims(index, dropped))


def _weights(weight: Array, window: _Window, bias: Array | None) -> dict[str, Array]:
    return {"weight": weight.reshape(*weight.shape[:2], *window.kernel)} | ({} if bias is None else {"bias": bias})


def conv(node: Node) -> View:
    weight, bias, groups = node.constant(1), node.optional(2), node.get("group", 1)
    window = _Window.of(node, weight.shape[2:])
    window.settle_padding(node.get("auto_pad", "NOTSET"))
    dropped = window.drop_unit_axes(least=int(groups > 1))
    source, weights = window.source((ZERO,)), _weights(weight, window, bias)
    options = {"kernel": _plain(window.kernel), "bias": bias is not None, **window.sliding()}
    if not source.shape[1:]:
        step = mixing(source, weights["weight"], bias)
    elif groups == 1 or groups != source.channels or len(weight) % groups:
        step = layer("conv", source, weights=weights, filters=len(weight), groups=groups, **options)
    elif bias is None and weight.shape[:2] == (groups, 1) and weight[0].size <= 49 and (weight == weight[0]).all():
        cells = tuple(tuple(map(tidy, row)) for row in np.atleast_2d(weights["weight"][0, 0]))
        step = layer("filter", source, kernel=cells, **window.sliding())
    else:
        step = layer("depthwise", source, weights=weights, multiplier=len(weight) // groups, **options)
    return window.result(step, dropped)


def deconv(node: Node) -> View:
    weight, bias, groups = node.constant(1), node.optional(2), node.get("group", 1)
    window, rule = _Window.of(node, weight.shape[2:]), node.get("auto_pad", "NOTSET")
    if node.get("output_shape") or rule.startswith("SAME"):
        wanted = node.get("output_shape", window.sizes * window.strides)[-len(window.sizes) :]
        surplus = (window.sizes - 1) * window.strides + window.extents + window.extras - wanted
        window.extras[:] += (-surplus).clip(0)
        halves = np.column_stack([surplus // 2, surplus - surplus // 2]).clip(0)
        window.pads[:] = halves if rule == "SAME_UPPER" else halves[:, ::-1]
    dropped = window.drop_unit_axes(least=1)
    options = window.sliding()
    if (window.pads[:, 0] != window.pads[:, 1]).any():  # the words mean other things to `deconv`
        surplus = window.extents - window.strides
        same = not window.extras.any() and np.array_equal(window.pads.T, [surplus // 2, surplus - surplus // 2])
        options["pad"] = "same" if same else tuple(map(_plain, window.pads))
    step = layer(
        "deconv",
        window.view.arranged(),
        weights=_weights(weight, window, bias),
        filters=weight.shape[1] * groups,
        kernel=_plain(window.kernel),
        output_pad=_plain(window.extras),
        groups=groups,
        bias=bias is not None,
        **options,
    )
    return window.result(step, dropped)


def pool(node: Node) -> View:
    kind = "maxpool" if node.proto.op_type == "MaxPool" else "avgpool"
    window, rule = _Window.of(node, tuple(node.get("kernel_shape"))), node.get("auto_pad", "NOTSET")
    window.settle_padding(rule)
    dropped = window.drop_unit_axes(least=1)
    unread = (window.sizes + window.pads.sum(1) - window.extents) % window.strides
    ceil = bool(node.get("ceil_mode") and rule == "NOTSET" and unread.any())
    count_pad = bool(node.get("count_include_pad") or not window.pads.any())
    if (window.extents != window.kernel).any():
        if kind == "maxpool" or ceil or not count_pad:
            raise Refusal(f"`{kind}` has no dilation")
        cells = np.atleast_2d(np.full(window.kernel, 1 / window.kernel.prod()))
        source = window.source((ZERO,))
        return window.result(layer("filter", source, kernel=tuple(map(_plain, cells)), **window.sliding()), dropped)
    fills = () if ceil else (LOWEST,) if kind == "maxpool" else (ZERO,) if count_pad else ()
    source = window.source(fills, pool=True)
    if np.array_equal(window.kernel, window.sizes) and not window.pads.any():
        view = View.of(layer(f"global_{kind}", source), window.view.batch)
        return view.reshaped((*view.shape, *[1] * (len(window.sizes) + len(dropped))))
    stride = None if np.array_equal(window.strides, window.kernel) else _plain(window.strides)
    options: dict[str, Any] = {"count_pad": count_pad} if kind == "avgpool" else {}
    step = layer(
        kind, source, size=_plain(window.kernel), stride=stride, pad=window.padding() or 0, ceil=ceil, **options
    )
    return window.result(step, dropped)


def resize(node: Node) -> View:
    """Of the many ways to place the cells, those are taken that come to the same as `upsample` at these sizes."""
    view, attributes = node.view(), dict(node.attributes)
    scales: Array | None
    if node.opset < 11:
        scales, sizes = node.constant(1, "scales"), None
        attributes = {"mode": node.get("mode", "nearest").replace("bilinear", "linear"), "nearest_mode": "floor"}
        attributes["coordinate_transformation_mode"] = "asymmetric"
    else:
        scales, sizes = node.optional(2), node.optional(3)
    mode, placing = attributes.get("mode", "nearest"), attributes.get("coordinate_transformation_mode", "half_pixel")
    if mode == "cubic" or placing == "tf_crop_and_resize":
        raise Refusal(f"`upsample` has nothing like {mode if mode == 'cubic' else placing}")
    if attributes.pop("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Refusal("`upsample` has no keep_aspect_ratio_policy")
    extents: Array = np.ones(len(view.shape), np.float32) if sizes is None else np.array(view.shape)
    extents[attributes.pop("axes", slice(None))] = scales if sizes is None else sizes
    news: Array = np.floor(extents * np.array(view.shape, np.float32)).astype(int) if sizes is None else extents
    if (kept := extents == (1 if sizes is None else view.shape)).all():
        return view
    if not kept[0] or not (kept[1] or kept[-1]) or len(view.shape) < 3:
        raise Refusal("it resizes the batch or the channels")
    axis = view.channel_axis() if kept[1] and kept[-1] else CHANNELS_FIRST if kept[1] else CHANNELS_LAST
    source = view.with_axis(axis, 1).arranged()
    olds, news, extents = (np.delete(each, [0, axis]) for each in (view.shape, news, extents))
    probes = [np.random.default_rng(0).random(size) for size in olds]
    results = [_resized(probe, extent, attributes) for probe, extent in zip(probes, extents, strict=True)]
    for options in BILINEAR if mode == "linear" else [{}]:
        if all(
            result.shape == (new,) and np.allclose(result, upsampled(probe, (new,), **options), rtol=0, atol=1e-5)
            for probe, result, new in zip(probes, results, news.tolist(), strict=True)
        ):
            step = carried_out(source, [upsampling(_plain(olds), _plain(news), **options)])
            return View.of(step, view.batch).with_axis(1, axis)
    rounding = f" and {attributes.get('nearest_mode', 'round_prefer_floor')}" if mode == "nearest" else ""
    raise Refusal(f"`upsample` does not place its cells as {mode} resizing with {placing}{rounding} does at this size")


def _resized(probe: Array, extent: Any, attributes: dict[str, Any]) -> Array:
    """`extent` is a scale or, if its type is whole, a size."""
    is_size, placing = isinstance(extent, np.integer), attributes.get("coordinate_transformation_mode")
    if is_size and (attributes.get("mode", "nearest"), attributes.get("nearest_mode"), placing) == _EXACT_FLOOR:
        return upsampled(probe, (int(extent),))  # the reference would round its fractions
    if placing == "tf_half_pixel_for_nn":  # of opset 11 alone; rounding down from it is rounding to the nearest centre
        if attributes.get("nearest_mode") != "floor":
            raise Refusal("`upsample` has nothing like tf_half_pixel_for_nn")
        attributes = attributes | {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}
    names = ["x", "", "", "sizes"] if is_size else ["x", "", "scales", ""]
    proto = onnx.helper.make_node("Resize", names, ["y"], **attributes)
    return evaluated(proto, 19, [probe, None, *[np.array([extent])] * 2])[0]

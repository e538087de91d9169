"""Imports Resize and Upsample, in any coordinate mode that gives the same result as `upsample` at the given sizes."""

from collections.abc import Callable
from fractions import Fraction
from itertools import product
from typing import Any

import numpy as np

from convgen.graph.network import Array
from convgen.importers.layer_specs import Shape, Unsupported, check_size, make_layer
from convgen.importers.layout_ops import BILINEAR, LayoutOp, upsampled, upsampling
from convgen.importers.onnx.nodes import Node
from convgen.importers.views import CHANNELS_FIRST, CHANNELS_LAST, View, apply_ops

_COORDINATES = "coordinate_transformation_mode"
_DEFAULTS = {"mode": "nearest", _COORDINATES: "half_pixel", "nearest_mode": "round_prefer_floor"}
_LIKE_UPSAMPLE = {"mode": "nearest", _COORDINATES: "asymmetric", "nearest_mode": "floor"}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
}


def resize(node: Node) -> View:
    view, attributes = node.view(), _attributes(node)
    mode, coordinates = attributes["mode"], attributes[_COORDINATES]
    if mode == "cubic" or coordinates in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        raise Unsupported(f"`upsample` has nothing like {mode if mode == 'cubic' else coordinates}")
    extents, are_sizes = _extents(node, view.shape)
    if (kept := extents == (view.shape if are_sizes else 1)).all():
        return view
    if not kept[0] or not (kept[1] or kept[-1]) or len(view.shape) < 3:
        raise Unsupported("it resizes the batch or the channels")
    shape = tuple(map(int, extents if are_sizes else extents * np.array(view.shape, np.float32)))
    check_size(shape)
    if shape == view.shape:  # PyTorch and ONNX Runtime then copy, whatever the scales
        return view
    axis = view.channel_axis() if kept[1] and kept[-1] else CHANNELS_FIRST if kept[1] else CHANNELS_LAST
    source = view.with_axis(axis, 1).to_layer()
    olds, news = source.shape[1:], tuple(np.delete(shape, [0, axis]).tolist())
    candidates = BILINEAR if mode == "linear" else [{}]
    make_layer("upsample", source, size=news, **candidates[0])  # checks the size limits before any array is made
    if attributes.get("antialias") and mode == "linear" and any(np.less(news, olds)):
        raise Unsupported("`upsample` has no antialiasing")
    by_size: tuple[float | None, ...] = (None,) * len(olds)
    scales = by_size if are_sizes else tuple(map(_fraction, np.delete(extents, [0, axis])))
    wanted = [_positions(*each, attributes) for each in zip(olds, news, scales, strict=True)]
    for factors, options in product([by_size, scales], candidates):
        if all(
            np.allclose(positions, upsampled(np.arange(old), (new,), [factor], **options), 0, 1e-5)
            for positions, old, new, factor in zip(wanted, olds, news, factors, strict=True)
        ):
            op = LayoutOp("upsample", {"size": news, **options}) if are_sizes else upsampling(olds, news, **options)
            layer = apply_ops(source, [LayoutOp("upsample", {"factor": factors, **options}) if factors[0] else op])
            if layer.shape[1:] == news:
                return View.of(layer, view.batch).with_axis(1, axis)
    rounding = f" and {attributes['nearest_mode']}" if mode == "nearest" else ""
    raise Unsupported(f"at this size, `upsample` samples other positions than {mode} with {coordinates}{rounding}")


def _fraction(scale: np.float32) -> float:
    """The simple fraction that was rounded to this float32, if there is one."""
    simple = float(Fraction(float(scale)).limit_denominator(1000))
    return simple if abs(simple - scale) <= np.spacing(scale) else float(scale)


def _attributes(node: Node) -> dict[str, Any]:
    """The attributes that say how one axis is resized, converted to the latest opset."""
    if node.opset < 11:
        return _LIKE_UPSAMPLE | {"mode": node.get("mode", "nearest").replace("bilinear", "linear")}
    attributes = _DEFAULTS | node.attributes
    if (attributes[_COORDINATES], attributes["nearest_mode"]) == ("tf_half_pixel_for_nn", "floor"):  # of opset 11 alone
        attributes |= {_COORDINATES: "half_pixel", "nearest_mode": "round_prefer_ceil"}
    return attributes


def _extents(node: Node, shape: Shape) -> tuple[Array, bool]:
    """A scale or a size for each axis, and whether they are sizes."""
    axes, sizes = node.get("axes", slice(None)), node.optional(3)
    if sizes is None:
        scales = np.ones(len(shape), np.float32)
        scales[axes] = node.constant(1, "scales") if node.opset < 11 else node.constant(2)
        if not np.isfinite(scales).all():
            raise Unsupported("its scales are not finite")
        return scales, False
    extents, policy = np.array(shape), node.get("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch":
        ratios = sizes / extents[axes]
        exact = extents[axes] * (ratios.min() if policy == "not_larger" else ratios.max())
        sizes = exact.round()
        if not np.allclose(exact, sizes, rtol=1e-12):
            raise Unsupported("`upsample` has no keep_aspect_ratio_policy that rounds a size")
    extents[axes] = sizes
    return extents, True


def _positions(old: int, new: int, factor: float | None, attributes: dict[str, Any]) -> Array:
    """Where in the input each result lies along one axis, as ONNX defines it."""
    scale, results = Fraction(new, old) if factor is None else Fraction(factor).limit_denominator(10**8), np.arange(new)
    centred = ((2 * results + 1) * scale.denominator - scale.numerator) / (2 * scale.numerator)
    positions = {
        "asymmetric": results * scale.denominator / scale.numerator,
        "half_pixel": centred,
        "half_pixel_symmetric": centred + float(old - new / scale) / 2,
        "pytorch_half_pixel": centred * (new > 1),
        "align_corners": results * (old - 1) / max(new - 1, 1),
    }[attributes[_COORDINATES]]
    if attributes["mode"] == "nearest":
        positions = _ROUNDINGS[attributes["nearest_mode"]](positions)
    return np.asarray(positions.clip(0, old - 1))

"""Folds constant scales, shifts and channel gathers into the weights of the preceding layer, and joins `map`s."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from convgen.exporters.onnx.activations import activations
from convgen.graph.network import Array
from convgen.importers.layer_specs import LayerSpec, check_size, make_layer, shift, shortest, topological_order
from convgen.importers.layout_ops import gather_ops
from convgen.importers.view_layers import channel_matmul
from convgen.layers.formulas import Formula, leaves, operator_count, substituted

LINEAR = ("conv", "depthwise", "deconv", "dense")
NORMS = ("batchnorm", "groupnorm", "layernorm")
_MAX_OPERATORS = 32  # in a joined `map`
_CHANNELWISE = (*activations(), "prelu", "dropout", "scale", "batchnorm")


def folded(output: LayerSpec, kept: Container[LayerSpec] = ()) -> list[LayerSpec]:
    """The layers in printing order, with no pseudo-layers left. The last is the output. `kept` keep their weights."""
    layers = topological_order(output)
    consumers = Counter(source for layer in layers for source in layer.inputs)
    new: dict[LayerSpec, LayerSpec] = {}
    single_use: set[LayerSpec] = set()  # these may be rewritten
    for old in layers:
        layer = replace(old, inputs=tuple(new[source] for source in old.inputs))
        if layer.kind == "affine":
            layer = _fold_affine(layer.inputs[0], layer.weights["gain"], layer.weights["offset"], single_use)
            layer.origins = old.origins if layer.kind in NORMS else layer.origins  # a norm's weights came as the gain
        elif layer.kind == "gather":
            layer = _fold_gather(layer.inputs[0], layer.weights["channels"], single_use) or _gather_as_layer(layer)
        elif layer.kind in ("add", "mul"):
            layer = _fuse_merges(layer, single_use)
        new[old] = layer = _join_maps(layer, single_use)
        single_use.add(layer)
        if consumers[old] != 1 or old in kept:
            single_use.discard(layer)
    return topological_order(new[output])


def _fold_affine(source: LayerSpec, gain: Array, offset: Array, single_use: set[LayerSpec]) -> LayerSpec:
    weights, kind, may_change = source.weights, source.kind, source in single_use
    if may_change and kind == "crop" and source.inputs[0].kind in LINEAR:  # as Keras adds a deconv's bias
        return replace(source, inputs=(_fold_affine(source.inputs[0], gain, offset, single_use),))
    if may_change and kind == "scale" and not weights:
        return _fold_affine(source.inputs[0], gain * source.arguments["factor"], offset, single_use)
    if may_change and kind == "instancenorm":
        weights = {"weight": gain, "bias": offset}
        return make_layer("groupnorm", *source.inputs, weights=weights, groups=source.channels, **source.arguments)
    if may_change and kind == "input" and gain.all():
        std = weights["std"] / gain
        return replace(source, weights={"mean": weights["mean"] - offset * std, "std": std})
    if may_change and (kind in NORMS or (kind in LINEAR and offset.any())):
        weight, factors = weights["weight"], gain
        if kind == "deconv":
            groups = source.arguments["groups"]
            factors = gain.reshape(groups, -1).repeat(len(weight) // groups, 0)
        weight = weight * factors.reshape(factors.shape + (1,) * (weight.ndim - factors.ndim))
        weights = weights | {"weight": weight, "bias": weights.get("bias", 0) * gain + offset}
        arguments = source.arguments | ({"bias": True} if kind in LINEAR else {})
        return replace(source, arguments=arguments, weights=weights)
    if offset.any() and (offset == offset[0]).all() and (gain == gain[0]).all():
        factor, term = shortest(gain[0]), shortest(offset[0])
        scaled = 0 if factor == 1 else Formula("*", (0, factor))
        return make_layer("map", source, formula=Formula("+" if term > 0 else "-", (scaled, abs(term))))
    if offset.any():
        return shift(source, offset, True, gain)
    if (gain == gain[0]).all():
        return make_layer("scale", source, factor=shortest(gain[0]))
    return make_layer("scale", source, weights={"weight": gain}, factor=1, learn=True)


def _fold_gather(source: LayerSpec, channels: Array, single_use: set[LayerSpec]) -> LayerSpec | None:
    """`source` rewritten to output `channels`, if possible. Not if one repeats: training would untie the copies."""
    if source not in single_use or channels.min() < 0 or len(set(channels.tolist())) < len(channels):
        return None
    weights = {role: values[channels] for role, values in source.weights.items() if len(values) == source.channels}
    result = replace(source, shape=(len(channels), *source.shape[1:]), weights=source.weights | weights)
    if source.kind == "dense" or (source.kind == "conv" and source.arguments.get("groups", 1) == 1):
        result.arguments = source.arguments | {"units" if source.kind == "dense" else "filters": len(channels)}
        return result
    if source.kind in _CHANNELWISE:
        inner = _fold_gather(source.inputs[0], channels, single_use)
        return inner and replace(result, inputs=(inner,))
    return None


def _gather_as_layer(gather: LayerSpec) -> LayerSpec:
    (source,), channels = gather.inputs, gather.weights["channels"]
    if ops := gather_ops(source.channels, channels):
        return reduce(lambda layer, op: make_layer(op.kind, layer, **op.arguments), ops, source)
    check_size((gather.channels, source.channels))
    matrix = gather.weights["channels"][:, None] == np.arange(source.channels)
    return channel_matmul(source, matrix.astype(np.float32), frozen=True)


def _fuse_merges(layer: LayerSpec, single_use: set[LayerSpec]) -> LayerSpec:
    first, *others = layer.inputs
    if first.kind == layer.kind and first in single_use and len(first.inputs) < 8:
        return replace(layer, inputs=(*first.inputs, *others))
    return layer


def _formula_of(layer: LayerSpec) -> Any:
    """What a layer computes, as a `map` would say it; or None."""
    arguments = layer.arguments
    match layer.kind:
        case "map":
            return arguments["formula"]
        case "add" | "mul":
            operands: list[Any] = list(range(len(layer.inputs)))
            return reduce(lambda *pair: Formula("+" if layer.kind == "add" else "*", pair), operands)
        case "scale" if not layer.weights:
            return Formula("neg", (0,)) if arguments["factor"] == -1 else Formula("*", (0, float(arguments["factor"])))
        case "tanh" | "sigmoid" | "softplus" if arguments.get("beta", 1) == 1:
            return Formula(layer.kind, (0,))
        case "clamp":
            low, high = arguments.get("low"), arguments.get("high")
            above = 0 if low is None else Formula("max", (0, float(low)))  # an `int` would be an input's index
            return above if high is None else Formula("min", (above, float(high)))
    return None


def _join_maps(layer: LayerSpec, single_use: set[LayerSpec]) -> LayerSpec:
    """Next to a `map`, plain arithmetic joins its formula. A `sigmoid` that follows stays, as a loss looks for it."""
    formula = _formula_of(layer)
    if not formula or layer.kind == "sigmoid":
        return layer
    if layer.kind != "map" and not any(source.kind == "map" and source in single_use for source in layer.inputs):
        return layer

    def inlined(source: LayerSpec, room: int) -> Any:
        own = _formula_of(source) if source in single_use and room else None
        if own:
            whole = substituted(own, lambda at: inlined(source.inputs[at], room // 2))
            return whole if operator_count(whole) <= room else source
        return source

    joined = substituted(formula, lambda at: inlined(layer.inputs[at], _MAX_OPERATORS))
    if operator_count(joined) > _MAX_OPERATORS:
        return layer
    inputs = list(dict.fromkeys(leaves(joined)))
    return make_layer("map", *inputs, formula=substituted(joined, inputs.index))

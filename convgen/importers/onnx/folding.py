"""Tidies imported steps: fixed arithmetic and reorderings of channels move into the weights in front of them."""

from collections import Counter
from dataclasses import replace

import numpy as np

from convgen.exporters.onnx.activations import activations
from convgen.graph.network import Array
from convgen.importers.onnx.layer_nodes import MERGES, Step, check_size, in_order, layer, tidy
from convgen.importers.onnx.view_layers import mixing

_LINEAR = ("conv", "depthwise", "deconv", "dense")
NORMS = ("batchnorm", "groupnorm", "layernorm")
_CHANNEL_BY_CHANNEL = (*activations(), "prelu", "dropout", "scale", "batchnorm")


def folded(output: Step) -> list[Step]:
    """Layers of the language alone, in the order to write them. The last is the output."""
    steps = in_order(output)
    readers = Counter(source for step in steps for source in step.inputs)
    new: dict[Step, Step] = {}
    alone: set[Step] = set()  # with one reader, so that they may change
    joins: dict[tuple[Step, ...], Step] = {}
    for old in steps:
        step = replace(old, inputs=tuple(new[source] for source in old.inputs))
        if step.kind == "affine":
            step = _scaled(step.inputs[0], step.weights["gain"], step.weights["offset"], alone)
        elif step.kind == "pick":
            step = _picked(step.inputs[0], step.weights["channels"], alone) or _selection(step)
        elif step.kind == "concat":
            step = _extending(step, joins)
        elif step.kind in MERGES:
            step = _in_one(step, alone)
        new[old] = step
        if readers[old] == 1:
            alone.add(step)
        else:
            alone.discard(step)
    return in_order(new[output])


def _scaled(source: Step, gain: Array, offset: Array, alone: set[Step]) -> Step:
    weights, kind, may_change = source.weights, source.kind, source in alone
    if may_change and kind == "crop" and source.inputs[0].kind in _LINEAR:  # as Keras adds a deconv's bias
        return replace(source, inputs=(_scaled(source.inputs[0], gain, offset, alone),))
    if may_change and kind == "scale" and not weights:
        return _scaled(source.inputs[0], gain * source.arguments["factor"], offset, alone)
    if may_change and kind == "input" and gain.all():
        std = weights["std"] / gain
        return replace(source, weights={"mean": weights["mean"] - offset * std, "std": std})
    if may_change and (kind in NORMS or (kind in _LINEAR and offset.any())):
        weight = weights["weight"]
        if kind == "deconv":
            groups = source.arguments["groups"]
            factors = gain.reshape(groups, -1).repeat(len(weight) // groups, 0)
        else:
            factors = gain
        changed = {
            "weight": weight * factors.reshape(factors.shape + (1,) * (weight.ndim - factors.ndim)),
            "bias": weights.get("bias", 0) * gain + offset,
        }
        arguments = source.arguments | ({"bias": True} if kind in _LINEAR else {})
        return replace(source, arguments=arguments, weights=weights | changed)
    if offset.any():
        fixed = {"weight": gain, "bias": offset, "running_mean": np.zeros_like(gain), "running_var": np.ones_like(gain)}
        return layer("batchnorm", source, weights=fixed, eps=0, frozen=True)
    if (gain == gain[0]).all():
        return layer("scale", source, factor=tidy(gain[0]))
    return layer("scale", source, weights={"weight": gain}, factor=1, learn=True)


def _picked(source: Step, channels: Array, alone: set[Step]) -> Step | None:
    """`source` changed to give those channels, if it can be. None may be doubled, or training would part them."""
    if source not in alone or channels.min() < 0 or len(set(channels.tolist())) < len(channels):
        return None
    weights = {role: values[channels] for role, values in source.weights.items() if len(values) == source.channels}
    result = replace(source, shape=(len(channels), *source.shape[1:]), weights=source.weights | weights)
    if source.kind == "dense" or (source.kind == "conv" and source.arguments.get("groups", 1) == 1):
        result.arguments = source.arguments | {"units" if source.kind == "dense" else "filters": len(channels)}
        return result
    if source.kind in _CHANNEL_BY_CHANNEL:
        inner = _picked(source.inputs[0], channels, alone)
        return inner and replace(result, inputs=(inner,))
    return None


def _selection(pick: Step) -> Step:
    (source,) = pick.inputs
    check_size((pick.channels, source.channels))
    matrix = pick.weights["channels"][:, None] == np.arange(source.channels)
    return mixing(source, matrix.astype(np.float32), frozen=True)


def _extending(step: Step, joins: dict[tuple[Step, ...], Step]) -> Step:
    """DenseNet lists all earlier outputs each time, where adding one to the last list would do."""
    parts = step.inputs
    earlier = joins.get(parts[:-1])
    joins[parts] = replace(step, inputs=(earlier, parts[-1])) if earlier else step
    return joins[parts]


def _in_one(step: Step, alone: set[Step]) -> Step:
    first, *others = step.inputs
    if first.kind == step.kind and first in alone and len(first.inputs) < 8:
        return replace(step, inputs=(*first.inputs, *others))
    return step

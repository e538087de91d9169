"""Warnings about what is legal in a model, but probably a mistake."""

from collections.abc import Iterator

from convgen.language import Definition, Layer
from convgen.layers.arguments import format_shape
from convgen.layers.losses import LOSS_ACTIVATIONS

_Warnings = Iterator[tuple[Layer, str]]


def lint(definition: Definition) -> list[str]:
    layers = {layer.name: layer for layer in definition.layers}
    found = [*_dropped_pixels(layers), *_unused_branches(definition), *_double_softmax(definition, layers)]
    found.sort(key=lambda item: item[0].span.start)
    return [f"{layer.span}: warning: {message}" for layer, message in found]


def _dropped_pixels(layers: dict[str, Layer]) -> _Warnings:
    """Not for a kernel smaller than its stride, which skips pixels on purpose."""
    for layer in layers.values():
        axes = ("row", "column") if len(layer.geometry) == 2 else ("pixel",) * len(layer.geometry)
        lost = [
            axis if each.dropped == 1 else f"{each.dropped} {axis}s"
            for axis, each in zip(axes, layer.geometry, strict=True)
            if each.dropped and each.extent >= each.stride
        ]
        if lost:
            shape = format_shape(layers[layer.inputs[0]].shape)
            remedy = "ceil=true" if "ceil" in layer.arguments else "pad=same"
            what = " and the last ".join(lost)
            yield layer, f"the stride of {layer.name} drops the last {what} of its {shape} input; `{remedy}` keeps all"


def _unused_branches(definition: Definition) -> _Warnings:
    used = {definition.output.name, *(name for layer in definition.layers for name in layer.inputs)}
    for layer in definition.layers:
        if layer.name not in used:
            yield layer, f"the output of {layer.name} is never used; join its branch with `add`, `mul` or `concat`"


def _double_softmax(definition: Definition, layers: dict[str, Layer]) -> _Warnings:
    producers: dict[str, Layer] = {}  # for each output that holds probabilities, the softmax or sigmoid
    for layer in definition.layers:
        earlier = producers.get(layer.inputs[0]) if len(layer.inputs) == 1 and not layer.variables else None
        if layer.kind == "softmax" and layer.output.channels == 1:
            yield layer, f"{layer.name} has one channel, so it always gives 1; use `sigmoid`"
        if layer.kind == "softmax" and earlier:
            which = "a second softmax" if earlier.kind == "softmax" else "a softmax of probabilities"
            yield layer, f"{layer.name} is {which}, after {earlier.name}; it flattens them, so remove one"
        if latest := layer if layer.kind in LOSS_ACTIVATIONS.values() else earlier:
            producers[layer.name] = latest
    loss = definition.loss_for(None).name
    last, applied = producers.get(definition.output.name), LOSS_ACTIVATIONS.get(loss)
    if last and applied and not definition.output.logits(applied):
        yield last, f"`{loss}` would take the output of {last.name} for logits; end the model in one `{applied}`"

"""`convgen summary`: a table of a model's layers, with totals, and warnings of what is legal but probably a mistake."""

from collections import Counter
from collections.abc import Callable, Iterator
from math import ceil

from convgen.graph.named import SOLE
from convgen.graph.network import Kind
from convgen.graph.primitives import Conv
from convgen.graph.tensor import ancestry
from convgen.language import Definition, Layer
from convgen.layers.arguments import format_shape, literal
from convgen.layers.formulas import Formula, leaves
from convgen.report.receptive_fields import receptive_fields
from convgen.report.tables import table

HEADINGS = ("layer", "kind", "output", "padding", "parameters", "FLOPs", "field")
TEXT_COLUMNS = 4
_Warnings = Iterator[tuple[Layer, str]]


class LayerTable:
    """A row under `HEADINGS` for each layer, and the totals."""

    def __init__(self, definition: Definition) -> None:
        tensors = ancestry(layer.output.tensor for layer in definition.layers)
        fields, flops = receptive_fields(definition, tensors), Counter[str]()
        for tensor in tensors:
            if isinstance(op := tensor.op, Conv):
                flops[tensor.origin.name] += 2 * op.weights.shape.size * op.window.positions
        self.parameters, self.flops = 0, sum(flops[layer.name] for layer in definition.layers)
        self.rows: list[tuple[str, ...]] = []
        for layer in definition.layers:
            parameters = sum(each.size for each in layer.variables if is_weight(each.name))
            counts = (f"{count:,}" if count else "" for count in (parameters, flops[layer.name]))
            field = format_shape(ceil(round(size, 6)) for size in sizes) if (sizes := fields[layer.name]) else "all"
            self.rows.append((layer.name, layer.kind, format_shape(layer.shape), _padding(layer), *counts, field))
            self.parameters += parameters


def summary_lines(definition: Definition, memory: Callable[[], int] | None = None) -> Iterator[str]:
    """`memory` returns the bytes that training needs. It is slow, so the table is yielded first."""
    layers = LayerTable(definition)
    frozen = layers.parameters - sum(each.size for each in definition.variables if each.kind is Kind.TRAINABLE)
    yield from table(HEADINGS, layers.rows, TEXT_COLUMNS)
    yield ""
    if SOLE not in definition.outputs:
        ends = (
            f"{name} ({format_shape(value.shape)}, from {value.name})" for name, value in definition.outputs.items()
        )
        yield f"Outputs: {', '.join(ends)}"
    yield f"Parameters: {layers.parameters:,}" + (f", of which {frozen:,} are frozen" if frozen else "")
    yield f"FLOPs: {layers.flops:,} to predict one sample, in convolutions and dense layers"
    if memory:
        needed = memory()
        yield f"Memory: {needed / 1e6:,.1f} MB ({needed:,} bytes) to train at batch {definition.settings.batch}"
    if warnings := lint(definition):
        yield from ("", *warnings)


def is_weight(name: str) -> bool:
    """Whether a variable counts as a parameter: frozen ones do, but running statistics and input scaling do not."""
    return name.endswith((".weight", ".bias"))


def _padding(layer: Layer) -> str:
    """In the syntax of `pad=`."""
    pairs = [slide.padding for slide in layer.geometry if slide.padding]
    if any(before != after for before, after in pairs):
        return literal(pairs)
    return format_shape(before for before, _ in (pairs if len(set(pairs)) > 1 else pairs[:1]))


def lint(definition: Definition) -> list[str]:
    layers = definition.layers_by_name
    found = [*_dropped_pixels(layers), *_unused_branches(definition), *_double_softmax(definition, layers)]
    found.sort(key=lambda item: item[0].span.start)
    return [f"{layer.span}: warning: {message}" for layer, message in found]


def _dropped_pixels(layers: dict[str, Layer]) -> _Warnings:
    """Not for a kernel smaller than its stride, which skips pixels on purpose."""
    for layer in layers.values():
        axes = ("slice", "row", "column")[-rank:] if (rank := len(layer.geometry)) > 1 else ("pixel",) * rank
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
    used = {*map(str, definition.outputs.values()), *(name for layer in definition.layers for name in layer.inputs)}
    for term in definition.settings.loss.terms if definition.settings.loss else ():
        used.update(map(str, leaves(term.arguments.get("formula", 0.0))))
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
        function = each.function if isinstance(each := layer.arguments.get("formula"), Formula) else layer.kind
        if latest := layer if function in ("softmax", "sigmoid") else earlier:
            producers[layer.name] = latest
    for name, loss in definition.loss_for(None).by_output.items():
        output = definition.outputs[name]
        last, applied = producers.get(output.name), loss.activation
        if last and applied and not output.logits(applied):
            yield (
                last,
                f"`{loss.name}` would take the output of {last.name} for logits; end the model in one `{applied}`",
            )

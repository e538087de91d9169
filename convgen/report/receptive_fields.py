"""Each layer's receptive field and cumulative stride, in pixels of the model's input."""

from collections.abc import Sequence
from fractions import Fraction

from convgen.graph.primitives import Over, Reduce
from convgen.graph.tensor import Tensor, ancestry
from convgen.language import Definition
from convgen.language.settings import main_shape
from convgen.layers.arguments import LARGEST


def strides_of(definition: Definition, axis: int) -> dict[str, Fraction]:
    """For each layer that outputs a map, the distance between two neighbouring outputs along a spatial axis."""
    strides: dict[str, Fraction] = {}
    one, rank = Fraction(1), len(main_shape(definition.input_shapes.values())) - 1
    for layer in (layer for layer in definition.layers if layer.output.spatial):
        like = layer.kind == "upsample" and layer.arguments["like"]
        stride = next((strides[name] for name in ([like.name] if like else layer.inputs) if name in strides), one)
        if not like and len(layer.geometry) == rank and (own := layer.geometry[axis].stride) != 1:
            stride = min(stride * Fraction(own).limit_denominator(1000), Fraction(LARGEST))
        strides[layer.name] = stride
    return strides


def receptive_fields(definition: Definition, tensors: Sequence[Tensor] = ()) -> dict[str, tuple[float, ...] | None]:
    """None where an output depends on the whole input. Padding counts, so a field may be larger than the input."""
    layers, rank = definition.layers, len(main_shape(definition.input_shapes.values())) - 1
    tensors = tensors or ancestry(layer.output.tensor for layer in layers)
    global_ = {each.origin.name for each in tensors if isinstance(each.op, Reduce) and each.op.over is Over.PIXELS}
    fronts = {layer.name: front for layer in layers if (front := layer.output.front_end)}
    global_ = global_ - fronts.keys() | {name for name, front in fronts.items() if front.top_db}
    strides = [strides_of(definition, axis) for axis in range(rank)]
    sizes = {layer.name: layer.output.spatial for layer in layers}
    fields: dict[str, tuple[float, ...] | None] = {
        layer.name: (1,) * rank if len(layer.shape) > rank else None for layer in definition.inputs.values()
    }
    for layer in (layer for layer in layers if layer.inputs):
        sources, source = [field for name in layer.inputs if (field := fields[name])], layer.inputs[0]
        is_reshaped = layer.kind == "permute" or (not layer.geometry and sizes[layer.name] != sizes[source])
        if layer.name in global_ or is_reshaped or len(sources) < len(layer.inputs):
            fields[layer.name] = None
        elif layer.geometry:
            axes = zip(sources[0], layer.geometry, strides, strict=True)
            fields[layer.name] = tuple(size + (each.extent - 1) * float(stride[source]) for size, each, stride in axes)
        else:
            fields[layer.name] = tuple(map(max, *sources)) if sources[1:] else sources[0]
    return fields

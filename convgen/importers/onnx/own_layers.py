"""Takes back the layers that convgen's own export spells out in nodes: the features of sound, and `detect`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import helper

from convgen.errors import reported_as
from convgen.exporters.onnx.own_layers import OWN_LAYERS_KEY
from convgen.importers.layer_specs import LayerSpec, Shape, shift, topological_order
from convgen.importers.onnx.nodes import shape_of
from convgen.language import Layer, parse_model
from convgen.layers.arguments import format_shape
from convgen.layers.boxes import BOX_CHANNELS
from convgen.util.checksums import is_unedited


@dataclass(frozen=True)
class OwnLayers:
    """`model` is the file without their nodes: it takes features in place of sound, and gives no boxes."""

    model: onnx.ModelProto
    sounds: Mapping[str, Sequence[Layer]] = field(default_factory=dict)  # by input: it, and the layers of its features
    thresholds: Mapping[str, float] = field(default_factory=dict)  # a detector's

    @staticmethod
    def of(model: onnx.ModelProto, shape: Shape | None, output: str | None) -> "OwnLayers":
        """An edited file may no longer compute what it records. It goes by its nodes, as with `shape` or `output`."""
        text = next((each.value for each in model.metadata_props if each.key == OWN_LAYERS_KEY), None)
        if not text or shape or output or not is_unedited(content := model.SerializeToString()):
            return OwnLayers(model)
        graph = (model := onnx.ModelProto.FromString(content)).graph
        with reported_as("its record of layers is damaged", ValueError, TypeError, LookupError, AttributeError):
            record, inputs = json.loads(text), {each.name: each for each in graph.input}
            sounds = {name: _cut_out(graph, inputs[name], **each) for name, each in record.get("sounds", {}).items()}
            thresholds = {name: float(value) for name, value in record.get("detect", {}).items()}
        if thresholds:
            del graph.output[1:]
        return OwnLayers(model, sounds, thresholds)

    def restored(self, layers: Sequence[LayerSpec]) -> list[LayerSpec]:
        """Changes the translated layers in place, as others refer to them."""
        for layer in (each for each in layers if each.kind == "input"):
            name = layer.arguments.get("name") or next((each.name for each in self.model.graph.input), "")
            if name in self.sounds:
                _put_in_front(layer, *self.sounds[name])
        if self.thresholds:
            head = next(each for each in reversed(layers) if each.kind != "round")
            head.kind, head.arguments = "detect", {"classes": head.channels - BOX_CHANNELS, **self.thresholds}
        return topological_order(layers[-1]) if self.sounds else [*layers]


def _cut_out(
    graph: onnx.GraphProto, source: onnx.ValueInfoProto, rate: int, features: Mapping[str, str]
) -> Sequence[Layer]:
    """Makes `source` the features that were computed from it. A layer's nodes are named for it."""
    text = "\n".join([f"input {format_shape(shape_of(source.type)[1:])} rate={rate}", *features.values()])
    layers = parse_model(text, OWN_LAYERS_KEY).layers
    if not all(each.output.front_end for each in layers[1:]):
        raise ValueError("it has other layers than those of sound")
    if features:
        *earlier, last = (at for at, node in enumerate(graph.node) if node.name.rpartition("/")[0] in features)
        graph.node[last].CopyFrom(helper.make_node("Identity", [source.name], graph.node[last].output))
        for at in reversed(earlier):
            del graph.node[at]
        for axis, size in zip(source.type.tensor_type.shape.dim[1:], layers[-1].shape, strict=True):
            axis.dim_value = size
    return layers


def _put_in_front(given: LayerSpec, sound: Layer, *features: Layer) -> None:
    """Turns the input `given` into the last layer of its features. A scaling that it has absorbed follows them."""
    given.arguments |= {"shape": sound.shape, "rate": sound.output.rate}
    if not features:
        return
    mean, std = given.weights["mean"], given.weights["std"]
    layer = replace(given, shape=sound.shape, weights={"mean": 0 * mean[:1], "std": std[:1] ** 0})
    for each in features:
        arguments = {name: value for name, value in each.arguments.items() if value is not None}
        layer = LayerSpec(each.kind, (layer,), each.shape, arguments)
    vars(given).update(vars(shift(layer, -mean / std, True, 1 / std) if mean.any() or (std != 1).any() else layer))

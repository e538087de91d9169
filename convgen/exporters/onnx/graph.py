"""Builds a model's ONNX graph from its layers."""

import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import onnx
from onnx import helper, numpy_helper

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.exporters.onnx.boxes import add_boxes
from convgen.exporters.onnx.rules import rule_for
from convgen.exporters.onnx.writer import Nodes, Writer
from convgen.graph.network import Array
from convgen.language import Definition
from convgen.layers.ensembling import mirrorings
from convgen.util.checksums import BLANK_CHECKSUM

OPSET = 17
CLASS_NAMES_KEY = "class_names"
SCHEMA_KEY = "convgen.schema"


def _graph(definition: Definition, tensors: Mapping[str, Array]) -> Nodes:
    graph, layers = Nodes(tensors), {layer.name: layer for layer in definition.layers}
    writers = {
        name: Writer(graph, layer, [layers[each].output for each in layer.inputs], layers[layer.owner or name])
        for name, layer in layers.items()
    }

    def write(last: str, given: Mapping[str, str], source: str = "input") -> dict[str, str]:
        """Adds the layers that lead to `last` from those that are `given`, and gives each one's output."""
        needed, values = {last}, dict(given)
        for name in reversed(layers):
            needed.update(layers[name].inputs if name in needed and name not in given else ())
        for name, layer in layers.items():
            if name in needed and name not in given:
                inputs = [values[each] for each in layer.inputs] or [source]
                values[name] = rule_for(layer.kind)(writers[name], *inputs, **layer.arguments)
        return values

    averaged = {}
    if flips := mirrorings(definition.settings.tta, definition.input_shape):
        node = writers[scores := definition.scores_layer]

        def flipped(x: str, axes: Sequence[int]) -> str:
            return node("Slice", x, *([each] * len(axes) for each in (-1, -(2**62))), axes, [-1] * len(axes))

        views = [write(scores, {})[scores]]
        for axes in flips:
            view = write(scores, {}, flipped("input", axes))[scores]
            views.append(flipped(view, axes) if node.rank else view)
        averaged[scores] = node("Mean", *views)
    values = write(definition.output.name, averaged)
    if graph.nodes and graph.nodes[-1].output[0] == values[definition.output.name]:
        graph.nodes[-1].output[0] = "output"
    else:
        graph.nodes.append(helper.make_node("Identity", [values[definition.output.name]], ["output"], "Identity"))
    return _without_unused(graph)


def _without_unused(graph: Nodes) -> Nodes:
    """Such as the input's scaling, where only a `melspectrogram` follows."""
    needed = {"output"}
    for node in reversed(graph.nodes):
        needed.update(node.input if node.output[0] in needed else ())
    graph.nodes = [node for node in graph.nodes if node.output[0] in needed]
    graph.initializers = {name: values for name, values in graph.initializers.items() if name in needed}
    return graph


def onnx_model(definition: Definition, tensors: Mapping[str, Array], schema: Schema) -> onnx.ModelProto:
    graph = _graph(definition, tensors)
    if (size := sum(values.nbytes for values in graph.initializers.values())) > onnx.checker.MAXIMUM_PROTOBUF * 0.99:
        raise Error(f"the weights take {size:,} bytes, and an ONNX file holds 2 GB at most")
    first = helper.make_tensor_value_info("input", graph.input_type, ["batch", *definition.input_shape])
    last = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["batch", *definition.output_shape])
    boxes = [add_boxes(graph, definition)] if definition.detector else []
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, definition.name, [first], [last, *boxes]),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="convgen",
        producer_version=version("convgen"),
    )
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in graph.initializers.items())
    names = {CLASS_NAMES_KEY: json.dumps(schema.class_names)} if schema.class_names else {}
    helper.set_model_props(model, {**names, SCHEMA_KEY: schema.to_json(), "convgen.seal": BLANK_CHECKSUM})
    return model

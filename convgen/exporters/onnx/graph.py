"""Builds a model's ONNX graph from its layers."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib.metadata import version

import onnx
from onnx import helper, numpy_helper

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.exporters.onnx.boxes import add_boxes
from convgen.exporters.onnx.own_layers import own_layers
from convgen.exporters.onnx.rules import rule_for
from convgen.exporters.onnx.writer import Nodes, Writer
from convgen.graph.network import Array
from convgen.language import Definition
from convgen.language.settings import main_shape
from convgen.layers.ensembling import View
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

    def write(lasts: Iterable[str], given: Mapping[str, str], sources: Mapping[str, str]) -> dict[str, str]:
        """Adds the layers that lead to `lasts` from those that are `given`, and gives each one's output."""
        needed, values = {*lasts}, dict(given)
        for name in reversed(layers):
            needed.update(layers[name].inputs if name in needed and name not in given else ())
        for name, layer in layers.items():
            if name in needed and name not in given:
                inputs = [values[each] for each in layer.inputs] or [sources.get(name, name)]
                values[name] = rule_for(layer.kind)(writers[name], *inputs, **layer.arguments)
        return values

    def viewed(layer: str, x: str, view: View) -> str:
        node, sizes = writers[layer], writers[layer].layer.shape[1:]
        for axis, size in enumerate(sizes, -len(sizes)):
            if view.shift:
                x = node("Gather", x, view.sources(axis, size), axis=axis)
            elif axis in view.flipped:
                x = node("Slice", x, [-1], [-(2**62)], [axis], [-1])
        return x

    averaged, shape = {}, main_shape(definition.input_shapes.values())
    if tta := definition.settings.tta:
        scores = [definition.of(name).scores_layer for name in definition.outputs]
        images = [layer.name for layer in definition.inputs.values() if len(layer.shape) == len(shape)]
        views = {
            view: write(scores, {}, {name: viewed(name, name, view) for name in images})
            for view in (View(), *tta.views(shape))
        }
        for name in scores:
            averaged[name] = writers[name]("Mean", *(viewed(name, seen[name], view) for view, seen in views.items()))
    values = write(map(str, definition.outputs.values()), averaged, {})
    ends = {_output_name(definition, name): values[output.name] for name, output in definition.outputs.items()}
    reads = Counter([*ends.values(), *(each for node in graph.nodes for each in node.input)])
    producers = {node.output[0]: node for node in graph.nodes}
    for name, value in ends.items():
        if value in producers and reads[value] == 1:
            producers[value].output[0] = name
        else:
            graph.nodes.append(helper.make_node("Identity", [value], [name], f"{name}/Identity"))
    return _without_unused(graph, ends)


def _output_name(definition: Definition, name: str) -> str:
    """A sole output keeps its label only beside several inputs, as in `predict`."""
    return name or definition.output_label * definition.has_several or "output"


def _without_unused(graph: Nodes, outputs: Iterable[str]) -> Nodes:
    """Such as the input's scaling, where only a `melspectrogram` follows."""
    needed = {*outputs}
    for node in reversed(graph.nodes):
        needed.update(node.input if node.output[0] in needed else ())
    graph.nodes = [node for node in graph.nodes if node.output[0] in needed]
    graph.initializers = {name: values for name, values in graph.initializers.items() if name in needed}
    return graph


def _described(name: str, shape: tuple[int, ...], is_wide: bool = False) -> onnx.ValueInfoProto:
    kind = onnx.TensorProto.DOUBLE if is_wide else onnx.TensorProto.FLOAT
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])


def onnx_model(definition: Definition, tensors: Mapping[str, Array], schema: Schema) -> onnx.ModelProto:
    graph = _graph(definition, tensors)
    if (size := sum(values.nbytes for values in graph.initializers.values())) > onnx.checker.MAXIMUM_PROTOBUF * 0.99:
        raise Error(f"the weights take {size:,} bytes, and an ONNX file holds 2 GB at most")
    inputs = [_described(each.name, each.shape, each.name in graph.wide_inputs) for each in definition.inputs.values()]
    outputs = [_described(_output_name(definition, name), shape) for name, shape in definition.output_shapes.items()]
    outputs += [add_boxes(graph, definition)] if definition.detector else []
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, definition.name, inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="convgen",
        producer_version=version("convgen"),
    )
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in graph.initializers.items())
    names = {CLASS_NAMES_KEY: json.dumps(schema.class_names)} if schema.class_names else {}
    helper.set_model_props(
        model, {**names, **own_layers(definition), SCHEMA_KEY: schema.to_json(), "convgen.seal": BLANK_CHECKSUM}
    )
    return model

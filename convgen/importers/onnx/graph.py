"""Opens an ONNX file, and finds its inputs, its outputs and the nodes between them."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]
from onnx import external_data_helper, inliner, numpy_helper

from convgen.errors import Error, reported_as
from convgen.graph.network import Array
from convgen.importers.layer_specs import Shape, Unsupported, check_size
from convgen.importers.onnx.nodes import describe_node
from convgen.language.source import printable, shortened
from convgen.layers.arguments import MAX_SPATIAL_AXES, format_shape


class GraphInput(NamedTuple):
    shape: Shape  # with the batch
    element_type: int


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[onnx.NodeProto]  # the outputs' ancestors, in topological order
    opset: int
    constants: dict[str, Array]
    consumers: Counter[str]  # how many nodes read each tensor
    inputs: dict[str, GraphInput]
    outputs: tuple[str, ...]
    batch: int
    has_dynamic_batch: bool  # then `batch` is 2, which exposes any node that mixes samples

    @property
    def main_input(self) -> GraphInput:
        """The first with the most axes."""
        return max(self.inputs.values(), key=lambda each: len(each.shape))


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise Error(f"{path} is cut short, damaged or not an ONNX file")
    try:
        for tensor in filter(external_data_helper.uses_external_data, _tensors(model)):
            _load_external_data(tensor, path)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot read the side file with the weights of {path}: {printable(str(error))}") from error
    return model


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """All tensors at any depth: in initializers, attributes, subgraphs and functions."""
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from [part] if isinstance(part, onnx.TensorProto) else _tensors(part)


def _load_external_data(tensor: onnx.TensorProto, path: Path) -> None:
    """Loads external data. The onnx package follows no symlinks, so that a model cannot read arbitrary files.

    Here one is followed if it stays in the model's folder, or in the folder that the model's own symlink leads to.
    """
    location = next((entry for entry in tensor.external_data if entry.key == "location"), None)
    if location is None:
        raise ValueError("a tensor does not name its file")
    side = Path(os.path.realpath(path.parent / location.value, strict=True))
    if not any(map(side.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
        raise ValueError(f"{location.value} leads out of the model's folder, to {side}. If you trust it, copy it there")
    location.value = side.name
    external_data_helper.load_external_data_for_tensor(tensor, str(side.parent))
    tensor.data_location = onnx.TensorProto.DEFAULT


def graph_of(model: onnx.ModelProto, shape: Shape | None = None, output: str | None = None) -> Graph:
    """`shape` is that of one sample, in the file's order of axes."""
    opset, graph = _opset(model), _inlined(model)
    outputs = _outputs(graph, output)
    used, nodes = Counter(outputs), []
    for node in reversed(sorted_nodes(graph)):
        if any(name in used for name in node.output if name):
            nodes.append(node)
            used.update(_input_names(node))
    with reported_as("its weights are damaged", ValueError, TypeError, KeyError):
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name in used}
    inputs = [each for each in graph.input if each.name in used and each.name not in constants]
    if not inputs:
        raise Error("its output depends on no input")
    if lost := [each.name for each in inputs if str(each.name).endswith(("/Sub/y:0", "/Sqrt/x:0"))]:
        raise Error(
            f"Keras has left out a Normalization layer's statistics, {quoted(lost)}: use Rescaling in its place"
        )
    are_open = [not all(axis.dim_value > 0 for axis in each.type.tensor_type.shape.dim[1:]) for each in inputs]
    shapes = [shape if is_open or not any(are_open) else None for is_open in are_open]
    found = {each.name: _input(each.type.tensor_type, own) for each, own in zip(inputs, shapes, strict=True)}
    if len(batches := {batch for _, batch in found.values()}) > 1:
        raise Error(f"its inputs {quoted([*found])} must all have the batch as their first axis, but those differ")
    (batch,), sources = batches, {name: source for name, (source, _) in found.items()}
    return Graph(nodes[::-1], opset, constants, used, sources, outputs, batch or 2, not batch)


def _input(tensor: onnx.TypeProto.Tensor, shape: Shape | None) -> tuple[GraphInput, int]:
    """With its batch, which is 0 if it is dynamic."""
    if any(axis.HasField("dim_value") and not axis.dim_value for axis in tensor.shape.dim):
        raise Error("its input is empty")
    sizes = [max(axis.dim_value, 0) for axis in tensor.shape.dim] or [0] * (1 + len(shape or ()))
    if len(sizes) == 1 and sizes[0]:  # a single sample
        batch, full = 1, _sample_shape(sizes, shape)
    else:
        batch = sizes[0]
        full = (batch or 2, *_sample_shape(sizes[1:], shape))
    try:
        check_size(full)
    except Unsupported as error:
        raise Error(f"its input of {error.reason}") from None
    return GraphInput(full, tensor.elem_type), batch


def _opset(model: onnx.ModelProto) -> int:
    opset: int = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=1)
    if opset > onnx.defs.onnx_opset_version():
        raise Error(f"it has opset {opset}, which is newer than the onnx package. Upgrade that, or export an older one")
    return opset


def _inlined(model: onnx.ModelProto) -> onnx.GraphProto:
    try:
        return (inliner.inline_local_functions(model) if model.functions else model).graph
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"its functions are damaged: {printable(str(error))}") from error


def sorted_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """A stable topological sort, as some exporters write nodes out of order."""
    nodes = list(graph.node)
    producers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    sources = ([producers[name] for name in _input_names(node) if name in producers] for node in nodes)
    sorter = TopologicalSorter(dict(enumerate(sources)))
    try:
        sorter.prepare()
    except CycleError as error:
        raise Unsupported("it depends on its own output", describe_node(nodes[error.args[1][0]])) from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heappush(ready, place)
        sorter.done(place := heappop(ready))
        order.append(nodes[place])
    return order


def _input_names(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _input_names(inner)


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{printable(shortened(str(name)))}"' for name in names[:8]) + ", ..." * (len(names) > 8)


def _outputs(graph: onnx.GraphProto, chosen: str | None) -> tuple[str, ...]:
    """`chosen` is a name, or several with commas between."""
    outputs = [each.name for each in graph.output]
    given = {*(name for node in graph.node for name in node.output), *(each.name for each in graph.input)} - {""}
    names = outputs if chosen is None else [chosen] if chosen in given else chosen.split(",")
    if missing := [name for name in names if name not in given]:
        raise Error(f"no node gives {quoted(missing)}. The graph's outputs are {quoted(outputs)}")
    return tuple(dict.fromkeys(names))


def _sample_shape(sizes: Sequence[int], given: Shape | None) -> Shape:
    """In `sizes`, a dynamic axis is 0."""
    shown = "x".join(str(size or "?") for size in sizes) or "not stated"
    if given is None and not (sizes and all(sizes)):
        example = format_shape(size or 224 for size in sizes or (3, 0, 0))
        raise Error(f"the shape of one sample is {shown}. Give all of it, as in --shape {example}")
    shape = given or tuple(sizes)
    if len(shape) != len(sizes) or any(size not in (0, own) for size, own in zip(sizes, shape, strict=True)):
        raise Error(f"--shape is {format_shape(shape)}, but the shape of one sample is {shown}")
    if len(shape) > 1 + MAX_SPATIAL_AXES:
        raise Error(f"one sample is {format_shape(shape)}, and convgen's layers have three spatial axes at most")
    return shape

"""Finds the first node with inconsistent shapes, by shape inference alone.

Translation takes time for each element of each tensor, so a corrupt size would keep it busy for long.
"""

from contextlib import suppress
from math import prod

import numpy as np
import onnx
from onnx import helper, shape_inference

from convgen.graph.network import Array
from convgen.importers.layer_specs import Shape, Unsupported, check_size
from convgen.importers.onnx.graph import Graph
from convgen.importers.onnx.nodes import MALFORMED, NEVER_FOLDED, describe_node, evaluated, inferred_types, shape_of
from convgen.layers.arguments import format_shape


def check_shapes(graph: Graph) -> None:
    """Raises `Unsupported`. Nodes whose shapes cannot be inferred are left to the translator."""
    values, constants = dict(graph.constants), {"", *graph.constants}
    with suppress(*MALFORMED):
        values |= {name: _dummy(*each) for name, each in graph.inputs.items()}
    for proto in graph.nodes:
        is_opaque = proto.domain or proto.op_type in (*NEVER_FOLDED, "If") or _has_unreliable_inference(proto)
        if is_opaque or any(name not in values for name in proto.input if name):
            continue
        inputs = [values.get(name) for name in proto.input]
        if proto.op_type in ("Shape", "Size") or constants.issuperset(proto.input):
            constants.update(proto.output)
            with suppress(Unsupported):
                values |= zip(proto.output, evaluated(proto, graph.opset, inputs), strict=False)
            continue
        try:
            with suppress(onnx.defs.SchemaError, *MALFORMED):
                values |= _results(proto, graph, inputs)
        except Unsupported as error:
            raise Unsupported(error.reason, describe_node(proto)) from None
    if graph.batch > 1 and any(name in values and values[name].shape[:1] != (graph.batch,) for name in graph.outputs):
        raise Unsupported("it does not keep the batch as the first axis", "the output")


def _has_unreliable_inference(proto: onnx.NodeProto) -> bool:
    """The onnx package keeps a last window that starts in the padding, and pads a ConvTranspose in its own way."""
    attributes = {each.name: each for each in proto.attribute}
    if "ceil_mode" in attributes:
        return bool(attributes["ceil_mode"].i)
    is_same = "auto_pad" in attributes and attributes["auto_pad"].s.startswith(b"SAME")
    return proto.op_type == "ConvTranspose" and (is_same or "output_shape" in attributes)


def _dummy(shape: Shape, element_type: int) -> Array:
    """An array that takes no memory."""
    check_size(shape)
    return np.broadcast_to(np.zeros((), helper.tensor_dtype_to_np_dtype(element_type)), shape)


def _results(proto: onnx.NodeProto, graph: Graph, inputs: list[Array | None]) -> dict[str, Array]:
    """Dummies for the outputs whose shapes are known."""
    shapes = [each.shape for each in inputs if each is not None]
    listed = ", ".join(format_shape(each) or "1" for each in shapes)
    mismatch = Unsupported(f"the shapes of its inputs do not fit: {listed}")
    try:
        types = inferred_types(proto, graph.opset, inputs)
    except shape_inference.InferenceError:
        raise mismatch from None
    known = {name: shape for name, each in types.items() if (shape := shape_of(each)) and min(shape) > 0}
    if proto.op_type in ("Conv", "ConvTranspose") and shapes[0][0] != graph.batch:  # as after a Reshape to -1
        raise Unsupported("its input does not have the batch as its first axis")
    if not _fits(proto, shapes, [*known.values()]):
        raise mismatch
    return {name: _dummy(shape, types[name].tensor_type.elem_type) for name, shape in known.items()}


def _fits(proto: onnx.NodeProto, inputs: list[Shape], outputs: list[Shape]) -> bool:
    """The consistency checks that onnx's shape inference omits."""
    attributes: dict[str, int] = {each.name: each.i for each in proto.attribute}
    match proto.op_type:
        case "Conv":
            return inputs[0][1] == inputs[1][1] * attributes.get("group", 1)
        case "ConvTranspose" | "InstanceNormalization":
            return inputs[0][1] == inputs[1][0]
        case "Reshape":
            return all(prod(shape) == prod(inputs[0]) for shape in outputs)
    return True

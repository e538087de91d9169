"""A detector's second output: its boxes, decoded and after non-maximum suppression."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from convgen.detection.decoding import MOST_FOUND
from convgen.exporters.onnx.writer import Nodes, Writer
from convgen.language import Definition
from convgen.layers.boxes import BOX_CHANNELS, LARGEST_GROWTH, OFFSET_STEP, SIZE_STEP


def add_boxes(graph: Nodes, definition: Definition) -> onnx.ValueInfoProto:
    """A row for each box of the batch: its sample, left, top, right, bottom, score and class."""
    layer = next(each for each in definition.layers if each.name == definition.output.name)
    detector, node = definition.detector, Writer(graph, replace(layer, name=f"{layer.name}/boxes"), [], layer)
    assert detector
    values = node.reshaped("output", [layer.shape[0], -1])
    offsets, growths, logits = (
        node("Slice", values, [start], [stop], [1])
        for start, stop in ((0, 2), (2, BOX_CHANNELS), (BOX_CHANNELS, layer.shape[0]))
    )
    strides, usual = (np.reshape(each, (2, 1)) for each in (detector.strides, detector.usual_size))
    points = (np.indices(detector.grid)[::-1].reshape(2, -1) + 0.5) * strides
    sides = node("Mul", node("Exp", node("Min", node("Mul", growths, SIZE_STEP), float(LARGEST_GROWTH))), usual)
    starts = node("Add", node("Mul", node("Sub", node("Mul", offsets, OFFSET_STEP), 0.5), sides), points)
    edges = node("Transpose", node("Concat", starts, node("Add", starts, sides), axis=1), perm=[0, 2, 1])
    # Logits are compared, as runtimes round small probabilities in ways of their own.
    with np.errstate(divide="ignore"):
        least = np.log(detector.conf) - np.log1p(-detector.conf)
    kept = node("NonMaxSuppression", edges, logits, [MOST_FOUND], [float(detector.iou)], [least])

    def columns(*numbers: int) -> str:  # of `kept`, which has the sample, the class and the point
        return node("Gather", kept, numbers, axis=1)

    boxes = node("Min", node("Max", node("GatherND", edges, columns(0, 2)), 0.0), np.tile(detector.size[::-1], 2) * 1.0)
    scores = node("Unsqueeze", node("Sigmoid", node("GatherND", logits, kept)), [1])
    sample, label = (node("Cast", columns(number), to=onnx.TensorProto.FLOAT) for number in (0, 1))
    node("Concat", sample, boxes, scores, label, axis=1)
    graph.nodes[-1].output[0] = "boxes"
    return helper.make_tensor_value_info("boxes", onnx.TensorProto.FLOAT, ["found", 7])

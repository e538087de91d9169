"""Exports an int8 model as ONNX: the float graph, with QuantizeLinear and DequantizeLinear wherever it rounds."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convgen.data.schema import Schema
from convgen.exporters.onnx import write_onnx
from convgen.exporters.onnx.graph import onnx_model
from convgen.graph.network import Array
from convgen.graph.quantized import Quantization
from convgen.language import Definition
from convgen.quantization.lowering import PROBABILITIES, named_points
from convgen.quantization.rounding import Rounding

_MOVES = ("MaxPool", "GlobalMaxPool", "Flatten", "Reshape", "Transpose", "DepthToSpace", "Dropout", "Slice")
_LINEAR = ("Conv", "ConvTranspose", "Gemm")


def export_onnx(
    definition: Definition, tensors: Mapping[str, Array], rounding: Rounding, schema: Schema, path: Path
) -> str:
    model = onnx_model(definition, tensors, schema)
    _Rewriter(model.graph, rounding, _points(definition, rounding, model.graph)).rewrite()
    return write_onnx(model, path)


def _points(definition: Definition, rounding: Rounding, graph: onnx.GraphProto) -> dict[str, Quantization]:
    """The quantization of each ONNX value that is rounded. A layer's nodes are named for it."""
    values = {f"{each.name}.{side}": each.name for each in definition.inputs.values() for side in ("input", "output")}
    for node in graph.node:
        layer = node.name.rpartition("/")[0]
        values.setdefault(f"{layer}.depthwise.output", node.output[0])
        values[f"{layer}.output"] = node.output[0]
    tensors = named_points(definition)
    softmaxes = {f"{layer.name}.output": PROBABILITIES for layer in definition.layers if layer.kind == "softmax"}
    wanted = {tensors[name]: each for name, each in {**softmaxes, **rounding.activations}.items()}
    return {values[name]: wanted[tensor] for name, tensor in tensors.items() if tensor in wanted and name in values}


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto, rounding: Rounding, points: dict[str, Quantization]) -> None:
        self._graph, self._rounding, self._points = graph, rounding, points
        self._constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self._nodes: list[onnx.NodeProto] = []
        self._rounded: dict[str, Quantization] = {}  # by the name under which nodes read them

    def rewrite(self) -> None:
        graph, renamed, folded = self._graph, {}, set()
        readers = Counter(name for node in graph.node for name in node.input)
        norms = {node.input[0]: node for node in graph.node if node.op_type == "BatchNormalization"}
        for name in (each.name for each in graph.input if each.name in self._points):
            renamed[name] = self._round(name, f"{name}/rounded", self._points[name])
        for node in (node for node in graph.node if node.name not in folded):
            node.input[:] = [renamed.get(name, name) for name in node.input]
            if node.op_type in _LINEAR and node.input[1] in self._rounding.weights:
                own, is_foldable = node.output[0], node.op_type != "ConvTranspose"
                norm = norms.get(own) if is_foldable and readers[own] == 1 and own not in self._points else None
                self._quantize_weights(node, norm)
                folded.update([norm.name] if norm else [])
            result = node.output[0]
            inherited = self._rounded.get(node.input[0]) if node.op_type in _MOVES else None
            if quantization := self._points.get(result, inherited):  # runtimes keep integers only between such pairs
                node.output[0] = f"{result}/real"
            self._nodes.append(node)
            if quantization:
                self._round(node.output[0], result, quantization)
        used = {name for node in self._nodes for name in node.input}
        nodes = [type(node).FromString(node.SerializeToString()) for node in self._nodes]
        del graph.node[:], graph.initializer[:]
        graph.node.extend(nodes)
        graph.initializer.extend(
            numpy_helper.from_array(v, name) for name, v in self._constants.items() if name in used
        )

    def _add(self, operator: str, source: str, result: str, scale: Array, zero: Array, **attributes: int) -> str:
        self._constants |= {f"{result}_scale": np.asarray(scale, np.float32), f"{result}_zero_point": zero}
        inputs = [source, f"{result}_scale", f"{result}_zero_point"]
        self._nodes.append(helper.make_node(operator, inputs, [result], f"{result}/{operator}", **attributes))  # type: ignore[arg-type]
        return result

    def _round(self, source: str, result: str, quantization: Quantization) -> str:
        numbers = np.array(quantization.scale), np.array(quantization.zero_point, np.int8)
        self._rounded[result] = quantization
        integers = self._add("QuantizeLinear", source, f"{result}/int8", *numbers)
        return self._add("DequantizeLinear", integers, result, *numbers)

    def _dequantized(self, name: str, integers: Array, scale: Array, axis: int) -> str:
        self._constants[name] = integers
        return self._add(
            "DequantizeLinear", name, f"{name}/real", scale, np.zeros(len(scale), integers.dtype), axis=axis
        )

    def _quantize_weights(self, node: onnx.NodeProto, norm: onnx.NodeProto | None) -> None:
        """Runtimes fuse a layer only if its batch norm is folded, and its bias is in the steps of its sums."""
        name, axis = node.input[1], int(node.op_type == "ConvTranspose")
        integers = self._rounding.integers(name, self._constants[name])
        scale = np.resize(self._rounding.weights[name].astype(float), integers.shape[axis])
        bias = self._constants[node.input[2]] if node.input[2:] else None
        if norm:
            weight, shift, mean, variance = (self._constants[each].astype(float) for each in norm.input[1:])
            gain = weight / np.sqrt(variance + next(each.f for each in norm.attribute if each.name == "epsilon"))
            integers = (integers.T * np.sign(gain)).T.clip(max=127).astype(np.int8)
            scale, bias = scale * np.abs(gain + (gain == 0)), ((0 if bias is None else bias) - mean) * gain + shift
            node.output[0] = norm.output[0]
        del node.input[1:]
        node.input.append(self._dequantized(f"{node.name}/weight", integers, scale, axis))
        if bias is not None:
            source = self._rounded.get(node.input[0])
            steps = np.resize(scale, len(bias)).astype(np.float32) * np.float32(source.scale if source else 0)
            if (np.abs(bias) < 2.0**30 * steps).all():
                node.input.append(
                    self._dequantized(f"{node.name}/bias", np.rint(bias / steps).astype(np.int32), steps, 0)
                )
            else:
                self._constants[f"{node.name}/bias"] = bias.astype(np.float32)
                node.input.append(f"{node.name}/bias")

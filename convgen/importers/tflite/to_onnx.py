"""Restates a TensorFlow Lite graph in ONNX's operators, on real numbers, with QuantizeLinear where it rounds."""

from pathlib import Path

import onnx
from onnx import helper

from convgen.errors import Error, reported_as
from convgen.importers.layer_specs import Unsupported
from convgen.importers.rounding import FROM_LITERT
from convgen.importers.tflite.file import DAMAGE, Operator, Tensor, read
from convgen.importers.tflite.operators import LINEAR, RESHAPES, RULES
from convgen.importers.tflite.writer import Writer
from convgen.language.source import printable
from convgen.util.system import shell_quote

_OPSET = 20


def read_tflite(path: Path, output: str | None = None) -> onnx.ModelProto:
    """`output` names the tensors to end at, with commas between."""
    with reported_as(f"cannot read {path}"):
        content = path.read_bytes()
    try:
        inputs, operators, outputs = read(content)
        outputs = outputs if output is None else _chosen(operators, output)
        return _model(inputs, _needed(operators, outputs), outputs)
    except Unsupported as error:
        raise Error(f"cannot import {path}: {printable(error.reason)}") from None
    except (*DAMAGE, ZeroDivisionError, TypeError) as error:
        raise Error(f"{path} is cut short, damaged or not a TensorFlow Lite file ({printable(str(error))})") from error


def _chosen(operators: list[Operator], output: str) -> list[Tensor]:
    tensors = {tensor.name: tensor for op in operators for tensor in op.outputs}
    names = [output] if output in tensors else output.split(",")
    if missing := [name for name in names if name not in tensors]:
        raise Unsupported(f'no operator gives "{missing[0]}"')
    return [tensors[name] for name in dict.fromkeys(names)]


def _needed(operators: list[Operator], outputs: list[Tensor]) -> list[Operator]:
    """A reshape's result has its shape, so the operators that work that out are not needed."""
    needed, used = set(outputs), list[Operator]()
    for op in reversed(operators):
        if needed.intersection(op.outputs):
            used.insert(0, op)
            needed.update(filter(None, op.inputs[: 1 if op.name in RESHAPES else None]))
    if unknown := {op.name: op.outputs[0].name for op in used if op.name not in RULES}:
        listed = ", ".join(f'{kind} ("{at}")' for kind, at in unknown.items())
        raise Unsupported(f"convgen has no layer for {listed}{_output_hint(used, outputs)}")
    return used


def _output_hint(operators: list[Operator], outputs: list[Tensor]) -> str:
    """Suggests `--output` where only decoding is unsupported, as behind a detector or a segmenter."""
    features, decoded, ends = set[Tensor](), set[Tensor](), list[Tensor]()
    for op in operators:
        if op.name not in RULES or decoded.intersection(op.inputs):
            if op.name in LINEAR:
                return ""
            decoded.update(op.outputs)
            ends += filter(None, op.inputs)
        elif op.name in LINEAR or features.intersection(op.inputs):
            features.update(op.outputs)
    option = "--output=" + ",".join(dict.fromkeys(each.name for each in (*ends, *outputs) if each in features))
    return f". To end the model in front of that, add {shell_quote(option)}" if features else ""


def _model(inputs: list[Tensor], operators: list[Operator], outputs: list[Tensor]) -> onnx.ModelProto:
    node = Writer()
    for tensor in inputs:
        node.op = Operator("input", [], [tensor], operators[0].options)
        node.define(tensor, tensor.name)
    for node.op in operators:
        if node.op.name == "DEQUANTIZE" and (weights := node.tensor(0).values) is not None:
            node.op.outputs[0].values = weights
            continue
        names = RULES[node.op.name](node)
        for result, name in zip(node.op.outputs, [names] if isinstance(names, str) else names, strict=True):
            node.define(result, name)
    if missing := [each.name for each in outputs if each not in node.names]:
        raise ValueError(f'nothing computes "{missing[0]}"')
    node.nodes += [helper.make_node("Identity", [node.names[each]], [each.name]) for each in outputs]
    first, last = ([_described(each) for each in tensors] for tensors in (inputs, outputs))
    graph = helper.make_graph(node.nodes, "tflite", first, last, node.constants)
    return helper.make_model(graph, producer_name=FROM_LITERT, opset_imports=[helper.make_opsetid("", _OPSET)])


def _described(tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, onnx.TensorProto.FLOAT, tensor.shape)

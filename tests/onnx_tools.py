"""Runs ONNX graphs and what they import as. PyTorch's twin stands in for the model, as compiling takes long."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper, parser

from convgen.importers.onnx.importer import imported
from tests.oracle import Twin


def int8_session(path):
    """By default, ONNX Runtime lets pairs of 8-bit products saturate on x86 without VNNI."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options)


def in_runtime(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def in_twin(definition, tensors, x):
    with torch.no_grad():
        kind = torch.float64 if x.dtype == np.float64 else torch.float32
        return Twin(definition, tensors, kind).eval()(torch.tensor(x, dtype=kind)).numpy()


def from_onnx(model, **options):
    return imported(model, Path("model.onnx"), **options)


def as_the_graph_would(result, x):
    """Takes and gives arrays with their channels where the graph has them."""
    x = np.moveaxis(x, -1, 1) if result.input_is_channels_last else x
    y = in_twin(result.definition, result.tensors, x.reshape(-1, *result.definition.input_shape))
    return np.moveaxis(y, 1, -1) if result.output_is_channels_last else y


def error_of(actual, expected):
    """As a share of the largest value."""
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / (np.abs(expected).max() or 1)


def body(result):
    """An imported model's layers on one line, with the shape in place, and without comments and settings."""
    text = re.sub(r"let shape = (\w+)(.*input) shape", r"\2 \1", result.definition.text, flags=re.DOTALL)
    lines = text.partition("train {")[0].splitlines()
    return "; ".join(line.strip() for line in lines if line and not line.startswith("#"))


def graph(shape, nodes, opset=17, kind="float"):
    """From `x` to `y`. As an input, `w4x3` stands for random weights, `[1, 2]` for integers and `0.5f` for a float."""
    constants, generator = {}, np.random.default_rng(0)

    def constant(match):
        if match["weights"]:
            values = generator.uniform(0.2, 1, [int(size) for size in match["weights"].split("x")]).astype(np.float32)
            values *= generator.choice([-1, 1], values.shape) if values.ndim > 1 else 1
        elif match["floats"]:
            values = np.array(json.loads(match["floats"]), np.float32)
        else:
            values = (
                np.array(json.loads(match["integers"]), np.int64) if match["integers"] else np.float32(match["number"])
            )
        constants[name := f"constant{len(constants)}"] = values
        return name

    literal = r"\bw(?P<weights>[\dx]+)|(?P<floats>\[[^]]*\])f|(?P<integers>\[[^]]+\])|(?P<number>-?[\d.][\d.e-]*)f\b"
    text = re.sub(r"\(.*?\)", lambda inputs: re.sub(literal, constant, inputs[0]), nodes).replace(";", "\n")
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g ({kind}[{shape}] x) => (float[] y) {{ {text} }}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    return model


def assert_agrees(model, sample=None, **options):
    tensor = model.graph.input[0].type.tensor_type
    batch, *sizes = (axis.dim_value for axis in tensor.shape.dim)
    x = np.random.default_rng(1).normal(0, 3, (batch or 3, *(sample or sizes)))
    x = x.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    result, expected = from_onnx(model, shape=sample, **options), in_runtime(model, x)
    actual = as_the_graph_would(result, x.astype(np.float64))
    assert error_of(actual.squeeze(), expected.squeeze()) < 1e-5
    return result

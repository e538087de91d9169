"""Exported graphs against ONNX Runtime, and against themselves once they are imported again."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from torch.nn import functional as F

from convgen import Error
from convgen.backends.common import formulas
from convgen.data.schema import Schema
from convgen.exporters.onnx import export_onnx
from convgen.exporters.onnx import graph as exporting
from convgen.exporters.onnx.activations import FUNCTIONS, activations
from convgen.exporters.onnx.graph import onnx_model
from convgen.exporters.onnx.rules import RULES
from convgen.graph.expr import Expr, clamp_max, clamp_min, select
from convgen.language import parse_model, read_model
from convgen.layers import LAYERS
from convgen.layers.activations import activation
from convgen.layers.arguments import Number
from tests import oracle
from tests.agreement import random_weights
from tests.layer_cases import LAYER_ROWS
from tests.onnx_tools import as_the_graph_would, body, error_of, from_onnx, in_runtime, in_twin
from tests.random_models import random_model

MODELS = sorted((Path(__file__).parents[2] / "models").glob("*.net"))
AWKWARD_ROWS = [
    ("3x5", "maxpool 2 pad=1 ceil=true"),  # ceil drops a window that starts in the padding
    ("3x5x6", "avgpool 2x3 stride=2 pad=1 ceil=true"),  # along one axis, while the other has one that hangs over
    ("3x9x8", "avgpool 1x3 stride=3x2 ceil=true"),
    ("3x5x4", "deconv 2 2 stride=3 pad=same"),
    ("3x5x4", "deconv 2 2 dilation=3 output_pad=2x0"),
    ("3x6x14", "upsample size=10x21"),
    ("3x6x14", "skip: relu; unused: conv 2 1; from skip"),
    ("3x4", "gelu; scale 2; hardswish; scale -3"),
    ("3x4", "output: tanh; batch: relu; add output"),
]
# ONNX, or its runtime, has no operator for these. They come back as so many more layers.
WITHOUT_AN_OPERATOR = {"lrn 4": 5, "lrn 5": 2, "adaptive_avgpool 3x4": 4, "adaptive_avgpool 5": 3}


def round_trip(definition, samples=3):
    """Checks the export and its import, which it gives."""
    generator = np.random.default_rng(0)
    tensors = random_weights(definition, generator)
    x = generator.normal(size=(samples, *definition.input_shape)).astype(np.float32)
    expected = in_twin(definition, tensors, x)
    model = onnx_model(definition, tensors, Schema())
    onnx.checker.check_model(model, full_check=True)
    assert error_of(in_runtime(model, x), expected) < 1e-4, definition.text
    again = from_onnx(model)
    result = as_the_graph_would(again, x)
    result = result[..., *[None] * (expected.ndim - result.ndim)]  # a map of one pixel may come back flat
    assert error_of(result, expected) < 1e-4, definition.text
    return again


def test_every_layer_has_a_rule_or_a_formula():
    assert {*RULES, *activations()} == set(LAYERS)


def test_formulas_may_use_every_function_but_noise():
    assert set(FUNCTIONS) == {*formulas._INFIX, *formulas._CALLS, "negate"} - {"uniform"}


def softsign(x: Expr) -> Expr:
    return x / (1 + select(x > 0, x, -x))


def softshrink(x: Expr, lambd: Number = 0.5) -> Expr:
    return clamp_min(x - lambd, 0) + clamp_max(x + lambd, 0)


@pytest.mark.parametrize(("formula", "row"), [(softsign, "softsign"), (softshrink, "softshrink lambd=0.3")])
def test_a_new_activation_needs_only_its_formula(formula, row, monkeypatch):
    monkeypatch.setitem(LAYERS, formula.__name__, None)  # so that it is removed afterwards
    monkeypatch.setitem(oracle.LAYERS, "softshrink", lambda shape, lambd: lambda own, x: F.softshrink(x, lambd))
    activation(formula)
    assert body(round_trip(parse_model(f"input 3x8; {row}", "new.net"))) == f"input 3x8; {row}"


@pytest.mark.parametrize(
    ("shape", "row"), [*((shape, row) for shape, rows in LAYER_ROWS.items() for row in rows), *AWKWARD_ROWS]
)
def test_a_layer_goes_out_and_comes_back_as_no_more_layers(shape, row):
    definition = parse_model(f"input {shape}; block row {{ {row} }}; row", "row.net")
    again = round_trip(definition)
    takes_two = "separable" in row or (shape, row) in AWKWARD_ROWS
    extra = max((count for start, count in WITHOUT_AN_OPERATOR.items() if start in row), default=takes_two)
    assert len(again.definition.layers) <= len(definition.layers) + extra, body(again)
    assert "frozen" not in body(again)


# A detector's export ends in suppression, which no model file has. test_detector.py checks it.
@pytest.mark.parametrize("path", [each for each in MODELS if each.stem != "detector"], ids=lambda path: path.stem)
@pytest.mark.sweep(every=3)
def test_the_example_models(path):
    definition = read_model(path, overrides={"tta": "none"})  # the twin takes only one view
    if len(definition.inputs) + len(definition.outputs) > 2:  # tests/several compares the values of such models
        again = from_onnx(onnx_model(definition, random_weights(definition, np.random.default_rng(0)), Schema()))
        assert again.definition.input_shapes == definition.input_shapes
    else:
        again = round_trip(definition, samples=1)
    assert again.definition.text.count("\n") < 50


@pytest.mark.slow
def test_random_models():
    for seed in range(30):
        round_trip(parse_model(random_model(seed)[0], "random.net"))


def test_the_file_has_a_dynamic_batch_the_scaling_and_the_class_names(tmp_path):
    definition = parse_model("input 2; dense 2 bias=false", "tiny.net")
    tensors = {"input.mean": np.array([1.0, 2]), "input.std": np.array([2.0, 4]), "dense1.weight": np.eye(2)}
    schema = Schema("classes", ('a "cat"\n', "dög"))
    export_onnx(definition, tensors, schema, tmp_path / "new" / "tiny.onnx")
    model = onnx.load(tmp_path / "new" / "tiny.onnx")
    for samples in (1, 5):
        assert in_runtime(model, np.full((samples, 2), 3, np.float32)).tolist() == [[1, 0.25]] * samples
    assert json.loads({each.key: each.value for each in model.metadata_props}["class_names"]) == list(
        schema.class_names
    )
    again = from_onnx(model)
    assert again.schema == schema
    assert {name: values.tolist() for name, values in again.tensors.items()} == {
        name: values.tolist() for name, values in tensors.items()
    }


def test_weights_past_what_a_file_holds_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting.onnx.checker, "MAXIMUM_PROTOBUF", 100)
    definition = parse_model("input 20; dense 2", "tiny.net")
    with pytest.raises(Error, match="2 GB at most"):
        export_onnx(definition, random_weights(definition, np.random.default_rng(0)), Schema(), tmp_path / "big.onnx")
    assert not list(tmp_path.iterdir())

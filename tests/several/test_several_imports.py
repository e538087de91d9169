"""Several inputs and outputs, to and from ONNX, and from PyTorch and TensorFlow Lite."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import convgen
from convgen.data.schema import Schema
from convgen.exporters.onnx.graph import onnx_model
from convgen.importers.tflite.to_onnx import read_tflite
from convgen.language import parse_model
from tests.agreement import random_weights
from tests.onnx_tools import error_of, from_onnx
from tests.oracle import Twin
from tests.random_models import random_branched_model
from tests.several.toys import PETS
from tests.tflite_files import Tflite, byte


class CenterNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 8, 4, 2, 1)
        )
        heads = {"heatmap": 5, "size": 2, "offset": 2}
        self.heads = nn.ModuleDict(
            {n: nn.Sequential(nn.Conv2d(8, 4, 3, 1, 1), nn.ReLU(), nn.Conv2d(4, c, 1)) for n, c in heads.items()}
        )

    def forward(self, image):
        features = self.trunk(image)
        return {
            name: head(features).sigmoid() if name == "heatmap" else head(features) for name, head in self.heads.items()
        }


class Pyramid(nn.Module):
    """An FPN, whose last level is made from another output."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Conv2d(width, 4, 3, 2, 1) for width in (3, 4, 4))
        self.laterals, self.smoothing = (
            nn.ModuleList(nn.Conv2d(c, 6, k, 1, k // 2) for _ in range(3)) for c, k in ((4, 1), (6, 3))
        )

    def forward(self, x):
        levels, top = (
            [lateral(x := stage(x).relu()) for stage, lateral in zip(self.stages, self.laterals, strict=True)],
            None,
        )
        for at in (2, 1, 0):
            top = levels[at] if top is None else levels[at] + F.interpolate(top, size=levels[at].shape[2:])
            levels[at] = self.smoothing[at](top)
        return (*levels, F.max_pool2d(levels[2], 1, 2))


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(6, 2)

    def forward(self, left, right, x):
        return self.head(torch.cat([(self.encoder(left) - self.encoder(right)).abs(), x.tanh() / (x * x + 1) - x], 1))


CASES = {
    "CenterNet": (CenterNet, ["image"], ["heatmap", "size", "offset"]),
    "FPN": (Pyramid, ["x"], ["output0", "output1", "output2", "output3"]),
    "siamese": (Siamese, ["left", "right", "x"], ["output"]),
}


def case(name):
    torch.manual_seed(0)
    kind, inputs, outputs = CASES[name]
    module, x = (
        kind().eval(),
        {each: torch.randn(2, 2) if (name, each) == ("siamese", "x") else torch.randn(2, 3, 20, 16) for each in inputs},
    )
    y = module(**x)
    y = y.values() if isinstance(y, dict) else y if isinstance(y, tuple) else [y]
    return module, x, {name: each.detach().numpy() for name, each in zip(outputs, y, strict=True)}


def assert_gives(definition, tensors, x, expected):
    x = {name: torch.as_tensor(each) for name, each in x.items()}
    with torch.no_grad():
        found = Twin(definition, tensors).eval()(x if len(x) > 1 else next(iter(x.values())))
    found = found if len(expected) > 1 else dict.fromkeys(expected, found)
    assert list(found) == list(expected)
    for name, each in expected.items():
        assert error_of(found[name].numpy().squeeze(), each.squeeze()) < 1e-4, name


@pytest.mark.parametrize("how", ["torchscript", "dynamo", "from_torch"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(every=3)
def test_pytorch_modules_import_and_match(name, how):
    module, x, y = case(name)
    if how == "from_torch":
        model = convgen.from_torch(module, tuple(x.values()))
        definition, tensors = model.definition, model.tensors()
    else:
        options, file = {"input_names": [*x], "output_names": [*y], "dynamo": how == "dynamo"}, io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module, tuple(x.values()), None if how == "dynamo" else file, verbose=False, **options
            )
        result = from_onnx(program.model_proto if program else onnx.load_from_string(file.getvalue()))
        definition, tensors = result.definition, result.tensors
    print(definition.text)
    assert_gives(definition, tensors, x, y)
    assert ("shared block" in definition.text) == (name == "siamese")


@pytest.mark.parametrize("seed", ["tta", *range(8)])
def test_an_export_runs_and_imports_again(seed):
    text = PETS.replace("batch 8", "tta flip") if seed == "tta" else random_branched_model(seed)[0]
    definition, random = parse_model(text, "m.net"), np.random.default_rng(0)
    tensors = {name: each.astype(np.float32) for name, each in random_weights(definition, random).items()}
    model = onnx_model(definition, tensors, Schema())
    onnx.checker.check_model(model)
    x = {each.name: random.normal(size=(2, *each.shape)).astype(np.float32) for each in definition.inputs.values()}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    y = dict(zip([name or "output" for name in definition.outputs], session.run(None, x), strict=True))
    if seed == "tta":
        mirrored = dict(zip(y, session.run(None, x | {"photo": x["photo"][..., ::-1].copy()}), strict=True))
        assert all(error_of(mirrored[name], y[name]) < 1e-6 for name in y)
        return
    assert_gives(definition, tensors, x, y)
    again = from_onnx(model, channels_last=False)
    assert_gives(again.definition, again.tensors, x, y)


def test_tensorflow_lite_with_two_inputs_and_outputs(tmp_path):
    file, random = Tflite(), np.random.default_rng(0)
    a, b, total, product = (file.tensor([1, 4, 5, 3]) for _ in range(4))
    file.add("ADD", [a, b], total, byte(1))
    file.add("MUL", [total, b], product, byte(0))
    result = from_onnx(read_tflite(file.save(tmp_path / "m.tflite", [a, b], [product, total])), channels_last=True)
    x = dict(zip(["t0", "t1"], random.normal(size=(2, 1, 3, 4, 5)).astype(np.float32), strict=True))
    y = {"t3": (x["t0"] + x["t1"]).clip(0) * x["t1"], "t2": (x["t0"] + x["t1"]).clip(0)}
    assert_gives(result.definition, result.tensors, x, y)

"""An imported model with other classes, another input size, or grey inputs."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from convgen import Error
from convgen.language import parse_model
from convgen.training.transfer import transfer
from tests.agreement import random_weights
from tests.onnx_tools import error_of, from_onnx, graph, in_twin


class Network(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.stem, self.down, self.mix = nn.Conv2d(3, 4, 3, 1, 1), nn.Conv2d(4, 4, 3, 2, 1), nn.Conv2d(8, 4, 1)
        self.head, self.side, self.up = nn.Conv2d(4, 5, 1), nn.Conv2d(4, 5, 1), nn.ConvTranspose2d(4, 5, 2, 2)
        self.valid, self.dense = nn.Conv2d(4, 4, 3), nn.Linear(4, 5)
        self.function = forward

    def forward(self, x):
        return self.function(self, x, self.stem(x).relu())


def like(x, other):
    return F.interpolate(x, other.shape[2:], mode="bilinear")


SEGMENTERS = {
    "fcn": lambda n, x, s: like(n.head(n.down(s)), x),
    "unet": lambda n, x, s: n.head(n.mix(torch.cat([s, like(n.down(s), s)], 1))),
    "aspp": lambda n, x, s: n.head(n.mix(torch.cat([like(F.adaptive_avg_pool2d(s, 1), s), s], 1))).softmax(1),
    "two heads": lambda n, x, s: n.side(s) + like(n.head(n.down(s)), s),
    "deconv": lambda n, x, s: n.up(n.down(s)),
    "factor": lambda n, x, s: F.interpolate(n.head(n.down(s)), scale_factor=2),
    "cropped skip": lambda n, x, s: n.head(n.mix(torch.cat([n.valid(s), s[:, :, 1:-1, 1:-1]], 1))),
}
CLASSIFIERS = {
    "pool": lambda n, x, s: n.dense(s.mean((2, 3))),
    "pool of one pixel": lambda n, x, s: n.dense(F.adaptive_avg_pool2d(n.down(n.down(n.down(s))), 1).flatten(1)),
    "mean of one pixel": lambda n, x, s: n.dense(n.down(n.down(n.down(s))).mean((2, 3))),
    "ceil": lambda n, x, s: n.dense(F.max_pool2d(s, 2, ceil_mode=True).amax((2, 3))),
    "gate": lambda n, x, s: n.dense((s * s.mean((2, 3), keepdim=True).sigmoid()).mean((2, 3))),
}


def exported(forward):
    torch.manual_seed(0)
    module = Network(forward).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(1, 3, 8, 8),), file := io.BytesIO(), dynamo=False)
    return module, onnx.load_from_string(file.getvalue())


def changed(result, **lets):
    definition = parse_model(result.definition.text, "model.net", lets=lets)
    return definition, transfer(definition, result.tensors, "the weights")


def outputs(definition, taken, x):
    return in_twin(definition, {variable.name: values for variable, values in taken.values.items()}, x)


@pytest.mark.parametrize("name", SEGMENTERS | CLASSIFIERS)
def test_another_shape_and_other_classes(name):
    module, model = exported((SEGMENTERS | CLASSIFIERS)[name])
    result, x = from_onnx(model), torch.randn(2, 3, 21, 14)
    assert error_of(outputs(*changed(result, shape="3x21x14"), x.numpy()), module(x).detach().numpy()) < 1e-5
    definition, taken = changed(result, classes=2)
    assert definition.output_shape == (2, *result.definition.output_shape[1:])
    fresh = {each.name for each in definition.variables} - {each.name for each in taken.values}
    assert fresh == {each.name for each in definition.variables if each.shape != result.tensors[each.name].shape}
    assert not taken.keeps_outputs


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("f=Flatten(c); d=Gemm(f,w72x4); r=Relu(d); y=Gemm(r,w4x2)", "takes 72 flattened values there, but gets 392"),
        ("y=Slice(c,[1,1],[-1,-1],[2,3])", "no `let shape`"),
        ("y=Resize(c,[]f,[1,1,0.5,0.5]f)", "no `let shape`"),
        ("y=ReduceSum(c,[2,3])", "no `let shape`"),
        ("y=ReduceMean<axes=[2]>(c)", "no `let shape`"),
        ("y=Reshape(c,[0,2,-1])", "cannot reshape"),
    ],
)
def test_a_network_with_a_fixed_size_refuses_another(nodes, message):
    result = from_onnx(graph("N,3,8,8", f"c=Conv(x,w2x3x3x3); {nodes}"))
    with pytest.raises(Error, match=message):
        changed(result, shape="3x16x16")


@pytest.mark.parametrize(
    "layers",
    [
        "conv 4 3; relu; conv 2 1",
        "conv 4 3 stride=2 bias=false; batchnorm; relu; global_avgpool; dense 3",
        "maxpool 2; flatten; dense 4; relu; dense 2",
        "start: identity; main: conv 4 3; from start; conv 4 3 bias=false; batchnorm; add main",
    ],
)
@pytest.mark.parametrize("has_scaling", [True, False])
def test_rgb_weights_compute_the_same_on_grey_inputs(layers, has_scaling):
    rgb, grey = (parse_model(f"input {channels}x8x8; {layers}", "model.net") for channels in (3, 1))
    generator = np.random.default_rng(0)
    mean, std = ([124.0, 116, 104], [58.0, 40, 70]) if has_scaling else ([0.0] * 3, [1.0] * 3)
    tensors = random_weights(rgb, generator) | {"input.mean": np.array(mean), "input.std": np.array(std)}
    given = {name: values for name, values in tensors.items() if has_scaling or not name.startswith("input.")}
    taken, x = transfer(grey, given, "the weights"), generator.uniform(0, 255, (2, 1, 8, 8))
    weights = {"input.mean": np.zeros(1), "input.std": np.ones(1)} | {each.name: v for each, v in taken.values.items()}
    assert error_of(in_twin(grey, weights, x), in_twin(rgb, tensors, x.repeat(3, 1))) < 1e-9
    assert taken.keeps_outputs


def test_an_import_takes_grey_inputs_exactly_away_from_the_padding():
    result = from_onnx(exported(SEGMENTERS["deconv"])[1], normalize="imagenet")
    x = np.random.default_rng(0).uniform(0, 255, (2, 1, 16, 16))
    actual = outputs(*changed(result, shape="1x16x16"), x)
    expected = outputs(*changed(result, shape="3x16x16"), x.repeat(3, 1))
    assert error_of(actual[..., 4:-4, 4:-4], expected[..., 4:-4, 4:-4]) < 1e-9

"""`convgen.from_torch`."""

import numpy as np
import pytest
import torch
from torch import nn

import convgen
from tests.onnx_tools import error_of, in_twin
from tests.torch_modules import WHOLLY_SUPPORTED, Net, conv, residual

X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("make", WHOLLY_SUPPORTED)
@pytest.mark.sweep(every=3)
def test_the_model_predicts_what_the_module_does(make):
    torch.manual_seed(0)
    module = make()
    module(X)  # moves the running statistics
    before = {name: each.clone() for name, each in module.state_dict().items()}
    model = convgen.from_torch(module, X[:2], target="cpu", threads=1, batch=4)
    assert all(each.training for each in module.modules())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    np.testing.assert_allclose(model.predict(X.numpy()), module.eval()(X).detach(), rtol=1e-4, atol=1e-5)


def test_the_model_is_saved_exported_and_trained_like_any_other(tmp_path):
    model = convgen.from_torch(residual(), X[:1].numpy(), target="cpu", threads=1, batch=4)
    assert "dropout 0.3" in model.definition.text
    model.save(tmp_path / "model.safetensors")
    again = convgen.load(tmp_path / "model.safetensors", target="cpu", threads=1)
    np.testing.assert_array_equal(again.predict(X.numpy()), model.predict(X.numpy()))
    model.export(tmp_path / "c")
    assert (tmp_path / "c" / "Makefile").exists()
    before = model.tensors()
    model.step(X.numpy(), np.arange(4))
    changed = {name for name, values in model.tensors().items() if not np.array_equal(values, before[name])}
    assert changed == set(before) - {"input.mean", "input.std"}


def test_constants_on_either_side_of_arithmetic():
    def forward(m, x):
        return (m.anchors - (x + 1).clamp(-1, 0)) * (
            m.p / x.clamp(min=0.1).pow(m.p).mean((2, 3), keepdim=True).pow(1 / m.p)
        )

    module = Net(forward, p=nn.Parameter(torch.full((1,), 2.7)), anchors=X[0])
    model = convgen.from_torch(module, X)
    assert error_of(in_twin(model.definition, model.tensors(), X.numpy()), module(X).detach().numpy()) < 1e-5


def test_a_spatial_gate_takes_the_values_of_max_and_not_its_indices():
    def forward(m, x):
        largest, _ = torch.max(x, dim=1, keepdim=True)
        return x * m.gate(torch.cat([x.mean(1, keepdim=True), largest], 1)).sigmoid() + x.max(3, True).values

    module = Net(forward, gate=conv(2, 1))
    model = convgen.from_torch(module, X)
    assert error_of(in_twin(model.definition, model.tensors(), X.numpy()), module(X).detach().numpy()) < 1e-5
    with pytest.raises(convgen.Error, match="int64"):
        convgen.from_torch(Net(lambda m, x: x * x.max(1, keepdim=True).indices), X)


def test_a_scaling_inside_the_module_becomes_the_inputs():
    parts = {"mean": torch.full((3, 1, 1), 120.0), "std": torch.full((3, 1, 1), 60.0), "conv": conv(3, 4)}
    model = convgen.from_torch(Net(lambda m, x: m.conv((x - m.mean) / m.std), **parts), X)
    assert [layer.kind for layer in model.definition.layers] == ["input", "conv"]
    np.testing.assert_allclose([model.tensors()[f"input.{name}"][0] for name in ("mean", "std")], [120, 60])


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (torch.relu, X, "takes a torch.nn.Module"),
        (conv(3), [1, 2], "the example must be one tensor"),
        (conv(5), X, "cannot convert Conv2d: PyTorch cannot trace it"),
        (conv(3).to("meta"), X, "has tensors on meta"),
        (nn.Sequential(conv(3), nn.Softshrink()), X, "`softshrink` in 1: convgen has no layer for it"),
        (Net(lambda m, x: x - x.mean(0, keepdim=True)), X[:1], "`mean`: it works across the batch"),
        (Net(lambda m, x: x.relu() if x.sum() > 0 else x), X, "cannot trace it as one graph"),
        (Net(lambda m, x: (x.relu(), 3)), X, "it gives a value of type int"),
    ],
)
def test_errors_name_their_cause(module, example, message):
    with pytest.raises(convgen.Error, match=message):
        convgen.from_torch(module, example)

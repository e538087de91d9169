"""A converted or imported model trains the weights that PyTorch would, and keeps tied ones together."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import convgen
from tests.importers.test_onnx_architectures import exported
from tests.onnx_tools import from_onnx
from tests.oracle import Twin
from tests.torch_modules import Net, conv

X = torch.randn(4, 4, 6, 6, generator=torch.Generator().manual_seed(0))


def norm(**options):
    module = nn.BatchNorm2d(4, **options)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return module


def twice():
    def tower(m, x):
        return (m.b(m.norm(m.a(x)).relu()) + x).tanh()

    return Net(lambda m, x: tower(m, tower(m, m.stem(x))), stem=conv(), a=conv(), b=conv(), norm=norm())


def dilations():
    return Net(lambda m, x: m.a(x) * F.conv2d(x, m.a.weight, m.a.bias, padding=2, dilation=2), a=conv())


def own_biases():
    layers = [conv(), conv(), nn.Conv2d(4, 4, 3, padding=1, bias=False)]
    layers[1].weight = layers[2].weight = layers[0].weight
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def dense():
    return Net(lambda m, x: m.a(m.a(x.mean((2, 3))).tanh()), a=nn.Linear(4, 4))


def copies():
    first = conv()
    return nn.Sequential(first, nn.Tanh(), copy.deepcopy(first), nn.BatchNorm2d(4), conv(), nn.BatchNorm2d(4))


def frozen():
    module = nn.Sequential(conv(), norm(), conv(), norm(), conv(), norm(), conv(), norm(affine=False), conv())
    for each in (module[0], module[1], module[2].weight, module[3].eval(), module[4].bias):
        each.requires_grad_(False)
    module[5].eval()
    return module


def arithmetic():
    parts = {name: nn.Parameter(torch.rand(4, 1, 1)) for name in ("gain", "offset")}
    return Net(
        lambda m, x: m.a(m.a(x * m.gain) * m.fixed + 2) * m.gain + m.offset, a=conv(), fixed=X[0, :, :1, :1], **parts
    )


def trained(module, x):
    """The outputs in training mode after two steps, which move any batch norm's statistics too."""
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()
    return module(x).detach(), module.eval()(x).detach()


def assert_trains_alike(definition, tensors, module):
    torch.testing.assert_close(trained(Twin(definition, tensors), X), trained(module, X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [twice, dilations, own_biases, dense, copies, frozen, arithmetic])
def test_a_converted_module_trains_as_in_pytorch(make):
    torch.manual_seed(0)
    model = convgen.from_torch(module := make(), X)
    print(model.definition.text)
    count = sum(each.numel() for each in module.parameters() if each.requires_grad)
    assert sum(each.size for each in model.parameters().values()) == count
    assert_trains_alike(model.definition, model.tensors(), module)


def test_generated_code_freezes_only_the_named_parts(target):
    torch.manual_seed(0)
    model = convgen.from_torch(module := frozen(), X, target=target, threads=1, batch=4, loss="mse", optimizer="sgd")
    for _ in range(2):
        model.step(X.numpy(), np.zeros_like(X.numpy()), lr=0.1)
    outputs = model.vjp(X.numpy())[0], model.predict(X.numpy())
    np.testing.assert_allclose(outputs, trained(module, X), rtol=1e-3, atol=1e-4)


def test_a_wholly_frozen_module_predicts():
    module = twice().eval().requires_grad_(False)
    model = convgen.from_torch(module, X, target="cpu", threads=1)
    assert not model.parameters()
    np.testing.assert_allclose(model.predict(X.numpy()), module(X), rtol=1e-4, atol=1e-5)


def test_a_tie_that_no_block_can_keep_is_refused_unless_frozen():
    module = Net(lambda m, x: F.conv_transpose2d(m.a(x), m.a.weight), a=conv())
    with pytest.raises(convgen.Error, match=r"use the parameter a\.weight in different ways"):
        convgen.from_torch(module, X)
    module.a.weight.requires_grad_(False)
    assert list(convgen.from_torch(module, X).parameters()) == ["conv1.bias"]


@pytest.mark.parametrize("make", [twice, dilations, own_biases, dense, copies])
def test_an_imported_graph_trains_as_in_pytorch(make):
    torch.manual_seed(0)
    module = make()
    result = from_onnx(exported(module.eval(), X, dynamo=False, do_constant_folding=False))
    print(result.definition.text)
    assert not result.remark
    assert_trains_alike(result.definition, result.tensors, module.train())


def test_the_import_names_a_tie_that_no_block_can_keep():
    module = Net(lambda m, x: F.conv_transpose2d(m.a(x), m.a.weight), a=conv())
    result = from_onnx(exported(module, X, dynamo=False))
    assert 'Layers read "a.weight" in different ways' in result.remark and result.remark in result.definition.text


def test_ties_survive_export_and_import(tmp_path):
    model = convgen.from_torch(twice(), X)
    model.export(tmp_path / "model.onnx")
    assert "repeat 2 { tied }" in model.definition.text
    assert "repeat 2 { tied }" in from_onnx(onnx.load(tmp_path / "model.onnx")).definition.text

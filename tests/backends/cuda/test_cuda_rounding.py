"""Tensor cores against the float64 oracle, within bounds that follow from their formats."""

import numpy as np
import pytest
import torch

from convgen.backends.cuda.schedule import programs as schedule
from tests.agreement import Pair, compiled
from tests.backends.cuda.test_cuda_conformance import ROUNDOFF, _tensor_cores, needs_tensor_cores  # noqa: F401

pytestmark = [needs_tensor_cores, pytest.mark.usefixtures("replanned")]
PRODUCTS = pytest.mark.parametrize("products", ROUNDOFF)
SUM_ROUNDOFF = 2**-23  # tensor cores cut their float32 sums, and do not round them

# Smooth, since at a kink the least error could change a gradient by any amount. Each has this many products in a row.
NETWORKS = {
    "residual": (
        """block basic { conv channels 3 pad=1; batchnorm; tanh; conv channels 3 pad=1; add in }
        input 3x8x8; conv 32 3 pad=1; tanh; basic; conv 24 3 stride=2 pad=1 groups=2; tanh; flatten; dense 6""",
        5,
    ),
    "signal": ("input 6x40; conv 18 5 dilation=2; tanh; conv 7 3 stride=3; tanh; flatten; dense 4", 3),
}


def rounding_pair(folder, text, products, batch, monkeypatch):
    """Every product goes to the tensor cores, though these are too small to gain by it."""

    def choose(candidates):
        return min(candidates, key=lambda plan: (products not in plan.name, "tile" not in plan.name, plan.cost))

    pair = Pair(folder, text, "cpu", batch)  # for its weights and its twin
    weights = {name: tensor.astype(np.float32) for name, tensor in pair.model.tensors().items()}
    monkeypatch.setattr(schedule, "choose", choose)
    pair.model = compiled(folder, text, "cuda", batch=batch, precision={"tf32": "auto"}.get(products, products))
    pair.model.load(weights)
    return pair


@PRODUCTS
def test_a_convolution_is_within_the_worst_case(products, tmp_path, monkeypatch):
    """Each term is off by at most two roundings, and by one more of the sum for each term."""
    pair = rounding_pair(tmp_path, "input 32x6x7; conv 16 3 pad=1 bias=false", products, 3, monkeypatch)
    x, _ = pair.samples(3)
    actual, expected = map(np.asarray, pair.predictions(x))
    tensors = {name.rpartition(".")[2]: tensor.detach() for name, tensor in pair.twin.tensors().items()}
    image = (torch.from_numpy(x) - tensors["mean"].reshape(-1, 1, 1)) / tensors["std"].reshape(-1, 1, 1)
    magnitudes = torch.nn.functional.conv2d(image.abs(), tensors["weight"].abs(), padding=1).numpy()
    share = (1 + ROUNDOFF[products]) ** 2 - 1 + (32 * 9 + 2) * SUM_ROUNDOFF
    assert (np.abs(actual - expected) <= share * magnitudes).all()
    assert abs(np.vdot(actual, expected) / np.vdot(expected, expected) - 1) < ROUNDOFF[products] / 10  # no bias


@PRODUCTS
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.sweep(every=6)
def test_networks_agree_with_the_oracle(name, products, tmp_path, monkeypatch):
    """Where terms have random signs, each of a product's two roundings adds at most ROUNDOFF of the result's norm.

    They add as squares, and a gradient lies behind each layer's product twice. The floor shows that they did round.
    """
    text, layers = NETWORKS[name]
    pair = rounding_pair(tmp_path, text, products, 5, monkeypatch)
    x, y = pair.samples(4)  # a short batch

    def assert_within(actual, expected, products_before, what):
        error = np.linalg.norm(actual - expected.numpy()) / np.linalg.norm(expected.numpy())
        assert 1 / 100 < error / ROUNDOFF[products] < np.sqrt(2 * products_before), what

    assert_within(*pair.predictions(x), layers, "the prediction")
    _, gradients = pair.model.gradients(x, y)
    pair.twin_loss(x, y)
    weights = {name: tensor for name, tensor in pair.twin.tensors().items() if tensor.requires_grad and tensor.ndim > 1}
    assert len(weights) == layers
    for name, tensor in weights.items():
        assert_within(gradients[name], tensor.grad, 2 * layers, name)


@pytest.mark.usefixtures("no_megakernels")
def test_bfloat16_feature_maps_cost_no_more_accuracy_than_autocast(tmp_path, monkeypatch):
    text = """block unit { depthwise 3 pad=1; batchnorm; tanh; conv 16 1; batchnorm; tanh }
        input 4x8x8; first: conv 8 3 pad=1; avgpool 2; unit; upsample 2; concat first; unit; flatten; dense 6"""
    pair = rounding_pair(tmp_path, text, "bfloat16", 5, monkeypatch)
    x, y = pair.samples(4)
    _, ours = pair.model.gradients(x, y)

    def twin_gradients():
        return {name: each.grad.clone().numpy() for name, each in pair.twin.tensors().items() if each.ndim > 1}

    pair.twin_loss(x, y)
    exact = twin_gradients()
    pair.twin.float().zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        pair.twin_loss(x.astype(np.float32), y.astype(np.float32))
    assert len(exact) == 6
    for name, theirs in twin_gradients().items():
        assert np.linalg.norm(ours[name] - exact[name]) < 2 * np.linalg.norm(theirs - exact[name]), name

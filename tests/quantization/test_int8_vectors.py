"""The vector kernels give the bits of the plain ones: by Winograd's algorithm, behind a pool, and shared by threads."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from convgen.backends.int8 import host_source, instructions
from convgen.backends.int8.direct import DirectPlan
from convgen.backends.int8.host import Host
from convgen.backends.int8.library import Library
from convgen.backends.int8.selection import planned
from tests.int8_models import float_model, pixels

# Ragged patches, dilation, a 3x5 kernel, tails of vectors, pools in both algorithms, and gains of both signs.
IMAGES = """\
input 5x13x18
conv 35 3 pad=1; batchnorm; maxpool 2
a: conv 19 3 pad=same dilation=2; relu
conv 19 3x5 pad=same; add a
depthwise 3 pad=1; batchnorm; maxpool 1x2
conv 70 2 stride=2 pad=1; tanh; flatten; dense 9
"""
VOLUMES = "input 2x5x6x7; conv 6 3 pad=1 groups=2; depthwise 3 pad=1; maxpool 1x2x2; deconv 3 2 stride=2; avgpool 2"


@pytest.fixture
def winograd_and_threads_are_free(monkeypatch):
    cycles = DirectPlan.cycles.func
    monkeypatch.setattr(DirectPlan, "cycles", property(lambda plan: 100 * cycles(plan)))
    monkeypatch.setattr(host_source, "fastest", lambda counts, _: max(counts))


@cache
def case(text):
    """A graph, samples with the largest values among them, and what plain C gives."""
    model = float_model(text)
    graph, x = model.quantize(pixels(model, 8)).state.graph(), pixels(model, 11, seed=2)
    x[1], x[2] = 255, 255 * (x[2] > 127)
    return graph, x, Library(graph, 1, instructions.PLAIN).run(x)["output"]


def templates(graph, chosen):
    return [call.template for calls in planned(graph, chosen, Host()) for call in calls]


@pytest.mark.usefixtures("winograd_and_threads_are_free")
@pytest.mark.parametrize(
    "text, chosen", [(IMAGES, instructions.VNNI), (VOLUMES, instructions.AVX2)], ids=["2-D", "3-D"]
)
def test_threads_share_one_sample(text, chosen):
    graph, x, expected = case(text)
    library = Library(graph, 6, chosen)
    for n in range(3):
        assert (library.run(x[n : n + 1])["output"] == expected[n]).all()


@pytest.mark.usefixtures("winograd_and_threads_are_free")
def test_threads_share_the_kernels_that_have_no_vectors():
    text = "input 5x7x6; a: conv 5 1; conv 5 1; add a; prelu per_channel=true; b: upsample 2; concat b; softmax"
    model = float_model(text)
    graph, x = replace(model.quantize(pixels(model, 8)).state.graph(), like_litert=True), pixels(model, 1, seed=2)
    assert {"add", "lookup", "select", "copy", "softmax"} <= set(templates(graph, instructions.AVX2))
    expected = Library(graph, 1, instructions.PLAIN).run(x)["output"]
    assert (Library(graph, 3, instructions.AVX2).run(x)["output"] == expected).all()


@pytest.mark.usefixtures("winograd_and_threads_are_free")
def test_patches_of_several_samples_make_one_block():
    graph, x, expected = case(IMAGES)
    kernels = templates(graph, instructions.AVX2)
    assert kernels.count("winograd") == 3 and "maxpool" not in kernels
    assert (Library(graph, 2, instructions.AVX2).run(np.float32(x))["output"] == expected).all()


@pytest.mark.usefixtures("winograd_and_threads_are_free")
@pytest.mark.parametrize("channels, outputs", [(229, 16), (230, 8)])
def test_winograd_is_exact_up_to_its_largest_sums(channels, outputs):
    """With 4x4 results to a patch, 26 bits are left for a sum. 229 x 9 products of 127 and -128 just fit."""
    model = float_model(f"input {channels}x16x16; conv 32 3 pad=1 bias=false")
    weights = np.ones((32, channels, 3, 3)) * np.reshape([1, -1] * 16, (32, 1, 1, 1))
    model.load({"conv1.weight": weights, "input.mean": np.zeros(channels), "input.std": np.ones(channels)})
    x = pixels(model, 3)
    x[0], x[1] = 0, 255
    graph = model.quantize(x).state.graph()
    ((call,),) = planned(graph, instructions.VNNI, Host())
    assert call.constants["OUTPUTS_Y"] * call.constants["OUTPUTS_X"] == outputs
    found = Library(graph, 1, instructions.VNNI).run(x)["output"]
    exact = model.predict(x).reshape(3, -1)
    assert np.abs(found - exact).max() <= graph.outputs["output"].quantization.scale

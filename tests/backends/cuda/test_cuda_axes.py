"""Convolutions, pools and resampling with one, three and four spatial axes, exactly, at the level of the graph."""

from uuid import uuid4

import numpy as np
import pytest
import torch
from torch.nn import functional

from convgen import pipeline
from convgen.backends.common.build_request import BuildRequest
from convgen.graph.builder import Builder, gradient
from convgen.graph.geometry import Axis, BandMatrix, Window, output_size
from convgen.graph.module import Graph, Module
from convgen.graph.primitives import GridSample, Input, Stored
from convgen.graph.tensor import Origin, Shape
from convgen.runtime.engine import BuildOptions
from tests.backends.cuda.test_cuda_plans import force

pytestmark = pytest.mark.usefixtures("gpu")
BUILD = Builder(Origin("test"))
COUNT = 3


def integers(*shape):
    return torch.tensor(np.random.default_rng(shape).integers(-2, 3, shape), dtype=torch.float64, requires_grad=True)


def window_of(sizes, kernel, stride, pad, dilation):
    axes = zip(sizes, kernel, stride, dilation, pad, strict=True)
    return Window(tuple(Axis(n, output_size(n, k, s, d, 2 * p), k, s, d, p) for n, k, s, d, p in axes))


def run(outputs, inputs, stored=(), **options):
    """One batch, with room for another sample. It is built afresh, so that forced plans take effect."""
    request = BuildRequest(Module("test", {"run": Graph(outputs, training=True)}), BuildOptions(COUNT + 1, **options))
    request.key = uuid4().hex
    engine = pipeline.load(request, "cuda")
    for tensor, values in stored:
        engine.write(tensor, np.ravel(values))
    return engine.run(("run",), engine.hold(inputs))


class Layers:
    """Gathers layers with their PyTorch twins, so that one build checks both passes of them all."""

    def __init__(self):
        self.outputs, self.inputs, self.stored, self.expected = {}, {}, [], {}

    def input(self, values):
        name = f"input{len(self.inputs)}"
        self.inputs[name] = values.detach().numpy()
        return BUILD.tensor(Shape(tuple(values.shape[2:]), values.shape[1]), Input(name), name)

    def expect(self, tensor, values):
        name = f"output{len(self.outputs)}"
        self.outputs[name], self.expected[name] = tensor, values.detach().numpy()

    def both_passes(self, source, x, output, y):
        """Gives the tensor with the output's gradient."""
        seed_values = integers(*y.shape)
        y.backward(seed_values)
        seed = self.input(seed_values)
        self.expect(output, y)
        self.expect(gradient(output, source, seed), x.grad)
        return seed

    def conv(self, channels, filters, sizes, kernel, stride, pad, dilation, groups=1):
        x, w = integers(COUNT, channels, *sizes), integers(filters, channels // groups, *kernel)
        window, source = window_of(sizes, kernel, stride, pad, dilation), self.input(x)
        weight = BUILD.tensor(Shape((window.taps, channels // groups), filters, batched=False), Stored(), "weight")
        output = BUILD.conv(source, weight, window, groups)
        seed = self.both_passes(source, x, output, functional.conv3d(x, w, None, stride, pad, dilation, groups))
        self.stored.append((weight, w.detach().permute(2, 3, 4, 1, 0).numpy()))
        self.expect(gradient(output, weight, seed), w.grad.permute(2, 3, 4, 1, 0))

    def check(self, **options):
        found = run(self.outputs, self.inputs, self.stored, **options)
        for name, values in self.expected.items():
            np.testing.assert_array_equal(found[name].ravel(), values.ravel(), name)


@pytest.mark.parametrize(
    "plan, products, passes",
    [
        ("direct", "exact", 3),
        ("megakernel", "exact", 2),
        ("tile float32 128x16x16", "exact", 3),
        ("tile tf32 128x16x16", "tf32", 3),
    ],
)
@pytest.mark.sweep(every=3)
def test_convolutions_with_three_axes(plan, products, passes, monkeypatch):
    offered, layers = force(monkeypatch, plan), Layers()
    layers.conv(32, 16, (5, 4, 5), (3, 3, 3), (2, 2, 1), (1, 1, 1), (1, 1, 1))  # whole slices of channels
    layers.conv(6, 4, (7, 6, 5), (3, 2, 2), (1, 3, 2), (3, 0, 1), (2, 1, 1), groups=2)
    layers.conv(4, 4, (13, 1, 3), (2, 1, 2), (3, 1, 1), (2, 0, 0), (11, 1, 1), groups=4)  # too far for a bit mask
    layers.check(products=products)
    assert sum(offered) == 3 * passes


def test_max_pools_with_three_axes():
    layers = Layers()
    for sizes, kernel, stride, pad in [
        ((5, 6, 7), (3, 2, 3), (2, 2, 2), (1, 0, 1)),
        ((7, 7, 8), (7, 7, 7), (7, 7, 7), (0, 0, 0)),  # its indices need 16 bits
    ]:
        shape = COUNT, 4, *sizes
        x = torch.tensor(np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape) * 1.0, requires_grad=True)
        source = layers.input(x)
        output = BUILD.max_pool(source, window_of(sizes, kernel, stride, pad, (1, 1, 1)))
        layers.both_passes(source, x, output, functional.max_pool3d(x, kernel, stride, pad))
    layers.check()


def test_resampling_along_any_number_of_axes():
    layers, random = Layers(), np.random.default_rng(0)
    for sizes, results in [((7,), (3,)), ((3, 4, 5), (6, 2, 5)), ((2, 3, 2, 3), (3, 1, 4, 2))]:
        y = x = integers(COUNT, 2, *sizes)
        matrices = []
        for size, result in zip(sizes, results, strict=True):
            dense = random.integers(-1, 3, (result, size)) * 1.0
            matrices.append(BandMatrix.of(size, [{i: w for i, w in enumerate(row.tolist()) if w} for row in dense]))
            y = torch.tensordot(y, torch.tensor(dense), ([2], [1]))
        source = layers.input(x)
        layers.both_passes(source, x, BUILD.resample(source, matrices), y)
    layers.check()


def test_grid_sampling_with_three_axes():
    """Coordinates are odd quarters, so nothing is rounded and no two cells are equally near."""
    layers, x = Layers(), integers(COUNT, 4, 3, 5, 9)
    places = [
        torch.tensor(np.random.default_rng(n).integers(-2, 2 * n, (COUNT, 1, 2, 3, 4)) / 2 + 0.25) for n in (3, 5, 9)
    ]
    grid = torch.stack([2 * place[:, 0] / (n - 1) - 1 for place, n in zip(places[::-1], (9, 5, 3), strict=True)], -1)
    source, coordinates = layers.input(x), tuple(map(layers.input, places))
    for mode in ("bilinear", "nearest"):
        output = BUILD.tensor(Shape((2, 3, 4), 4), GridSample(source, coordinates, mode == "bilinear"))
        layers.expect(output, functional.grid_sample(x, grid, mode, "border", align_corners=True))
    layers.check()

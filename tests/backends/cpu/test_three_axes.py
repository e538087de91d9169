"""The CPU's general kernels on volumes, forward and backward, against PyTorch on small integers."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from convgen.backends.cpu.kernels.winograd import WinogradPlan
from convgen.graph.geometry import Axis, BandMatrix, Window, output_size
from convgen.graph.passes.autodiff import differentiate
from convgen.graph.primitives import GridSample
from convgen.graph.tensor import Shape
from convgen.runtime.engine import BuildOptions
from tests.backends.cpu.graphs import BUILD, Bench
from tests.backends.cpu.test_cpu_plans import force_plans

OPTIONS = [BuildOptions(batch=4, threads=2), BuildOptions(batch=1, threads=3, precision="float64")]
MANY_THREADS = BuildOptions(batch=3, threads=6)
# Channels, filters and groups, and then for each axis its size, kernel, stride, dilation and padding.
CONVOLUTIONS = [
    (3, 20, 1, [(4, 3, 1, 1, 1), (5, 3, 1, 1, 1), (6, 3, 1, 1, 1)]),
    (2, 3, 1, [(7, 3, 2, 1, 2), (4, 2, 1, 2, 0), (8, 3, 1, 1, 1)]),
    (6, 4, 2, [(8, 2, 3, 2, 1), (5, 3, 2, 1, 1), (5, 2, 2, 1, 0)]),
    (5, 7, 1, [(2, 1, 1, 1, 0), (3, 1, 1, 1, 0), (4, 1, 1, 1, 0)]),
    (4, 5, 1, [(5, 3, 1, 1, 1), (1, 1, 1, 1, 0), (3, 1, 1, 1, 0)]),
    (19, 19, 19, [(5, 3, 2, 1, 1), (4, 3, 1, 1, 1), (6, 2, 2, 2, 1)]),
]
# Several blocks, panels and parts; several spans, the last one short; one depth tap; and slices that see only padding.
WINOGRAD_CONVOLUTIONS = [
    (35, 70, 1, [(5, 3, 1, 1, 1), (9, 3, 1, 1, 1), (18, 3, 1, 1, 1)]),
    (3, 5, 1, [(71, 3, 1, 2, 1), (4, 3, 1, 1, 1), (7, 3, 1, 2, 2)]),
    (2, 3, 1, [(69, 3, 1, 1, 0), (4, 3, 1, 1, 1), (3, 3, 1, 1, 1)]),
    (17, 4, 1, [(3, 1, 1, 1, 0), (5, 3, 1, 1, 1), (6, 3, 1, 1, 1)]),
    (4, 17, 1, [(1, 2, 1, 1, 3), (3, 1, 1, 1, 0), (9, 5, 1, 1, 2)]),
]
POOLS = [
    [(4, 2, 2, 1, 0), (6, 2, 2, 1, 0), (4, 2, 2, 1, 0)],
    [(5, 3, 2, 1, 1), (4, 2, 1, 2, 0), (7, 3, 3, 1, 1)],
    [(7, 7, 7, 1, 0), (8, 7, 7, 1, 0), (7, 7, 7, 1, 0)],  # 343 cells need 16-bit indices
]


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O1")


def integers(*shape):
    values = np.random.default_rng(shape).integers(-3, 4, shape)
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def window(axes):
    return Window(tuple(Axis(n, output_size(n, k, s, d, 2 * p), k, s, d, p) for n, k, s, d, p in axes))


def expect_both_passes(bench, result, wanted, operands):
    """`operands` gives, for each tensor of the graph, PyTorch's and a function that lays its gradient out."""
    upstream = integers(*wanted.shape).detach()
    wanted.backward(upstream)
    gradients = differentiate(BUILD.total(result * bench.stored(upstream)), operands)
    bench.expect(result, wanted.detach())
    for tensor, (twin, laid_out) in operands.items():
        bench.expect(gradients[tensor], laid_out(twin.grad))


def add_convolution(bench, batch, channels, filters, groups, axes):
    sizes, kernel, stride, dilation, padding = zip(*axes, strict=True)
    x, w = integers(batch, channels, *sizes), integers(filters, channels // groups, *kernel)
    shape = Shape((window(axes).taps, channels // groups), filters, batched=False)
    source, weights = bench.stored(x.detach()), bench.stored(w.detach().permute(2, 3, 4, 1, 0), shape)
    wanted = functional.conv3d(x, w, None, stride, padding, dilation, groups)
    operands = {source: (x, torch.clone), weights: (w, lambda gradient: gradient.permute(2, 3, 4, 1, 0))}
    expect_both_passes(bench, BUILD.conv(source, weights, window(axes), groups), wanted, operands)


@pytest.mark.parametrize(("options", "rank"), [(OPTIONS[0], 0), (OPTIONS[0], -1), (OPTIONS[1], 1)])
def test_convolutions(options, rank, monkeypatch):
    force_plans(monkeypatch, lambda plans: plans[rank % len(plans)])
    bench = Bench()
    for case in CONVOLUTIONS:
        add_convolution(bench, options.batch, *case)
    bench.check(options)


@pytest.mark.parametrize(
    ("slices", "options"), [(1, OPTIONS[0]), (1, MANY_THREADS), (2, OPTIONS[1]), (4, OPTIONS[0]), (4, MANY_THREADS)]
)
@pytest.mark.sweep(every=3)
def test_winograd(slices, options, monkeypatch):
    """With so many results along the depth, where a plan has them."""
    offered = force_plans(monkeypatch, partial(max, key=lambda plan: plan.depth.outputs == slices), WinogradPlan)
    bench = Bench()
    for case in WINOGRAD_CONVOLUTIONS:
        add_convolution(bench, options.batch, *case)
    bench.check(options, rounded=True)
    assert all(isinstance(plans[0], WinogradPlan) for plans in offered)


@pytest.mark.parametrize("options", OPTIONS)
def test_pools_and_resampling(options):
    bench = Bench()
    for axes in POOLS:
        sizes, kernel, stride, dilation, padding = zip(*axes, strict=True)
        x = integers(options.batch, 18, *sizes)
        source, wanted = bench.stored(x.detach()), functional.max_pool3d(x, kernel, stride, padding, dilation)
        expect_both_passes(bench, BUILD.max_pool(source, window(axes)), wanted, {source: (x, torch.clone)})

    sizes = (3, 4, 5)
    blends = [np.triu(np.tril(integers(size + 2, size).detach().numpy(), 1), -2) for size in sizes]
    crops_and_pads = [np.eye(2, 3, 1), np.eye(6, 4, -1), np.eye(5, 5, -2)]
    for matrices in (blends, crops_and_pads):
        x = integers(options.batch, 18, *sizes)
        bands = [BandMatrix.of(len(m[0]), [{i: w for i, w in enumerate(row) if w} for row in m]) for m in matrices]
        source, wanted = (
            bench.stored(x.detach()),
            torch.einsum("nczyx,az,by,dx->ncabd", x, *map(torch.tensor, matrices)),
        )
        expect_both_passes(bench, BUILD.resample(source, bands), wanted, {source: (x, torch.clone)})
    bench.check(options)


def test_grid_sample():
    bench, sizes, x = Bench(), (3, 5, 9), integers(4, 2, 3, 5, 9).detach()
    random, source = np.random.default_rng(0), bench.stored(x)
    places = [random.integers(-2, 2 * size + 2, (4, 1, *sizes)) / 2 + 0.125 for size in sizes]
    grid = torch.tensor(np.stack([2 * p[:, 0] / (n - 1) - 1 for p, n in zip(places, sizes, strict=True)][::-1], -1))
    coordinates = tuple(map(bench.stored, places))
    for mode in ("bilinear", "nearest"):
        result = BUILD.tensor(source.shape, GridSample(source, coordinates, mode == "bilinear"))
        bench.expect(result, functional.grid_sample(x, grid, mode, "border", align_corners=True))
    bench.check(OPTIONS[0])

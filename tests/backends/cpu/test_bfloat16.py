"""`precision bfloat16` on the CPU: each plan with 16-bit factors, and whole networks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import convgen
from convgen.backends.cpu import machine, toolchain
from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.paired import PairedPlan
from convgen.backends.cpu.kernels.polyphase import PolyphasePlan
from convgen.backends.cpu.kernels.winograd import WinogradPlan
from convgen.backends.cpu.library import memory_sizes, plan_library
from convgen.check.comparisons import check
from convgen.graph.primitives import WeightGradient
from convgen.graph.tensor import DType, Shape
from convgen.runtime.cpu_engine import Library
from convgen.runtime.engine import BuildOptions
from tests.backends.cpu.graphs import BUILD, Bench
from tests.backends.cpu.test_cpu_plans import GEOMETRIES, SHAPES, WINOGRAD_SHAPES
from tests.contractions import Case, check_contractions
from tests.oracle import Twin, torch_loss
from tests.toys import compiled

OPTIONS = BuildOptions(batch=4, threads=2, products="bfloat16")
LAYER = Case(48, 40, (9, 10), (3, 3), pad=(1, 1, 1, 1))


def with_dots(monkeypatch, chosen=machine.AVX512):
    """Where this processor lacks an instruction, plain C stands in."""
    monkeypatch.setattr(toolchain.Toolchain, "machine", replace(chosen, bfloat16_dots=2, int16_dots=2))
    monkeypatch.setenv("CFLAGS", "-O1")


def force_pairs(monkeypatch):
    taken = []

    def choose(plans):
        pairs = [plan for plan in plans if isinstance(plan, PairedPlan)]
        taken.append(
            pairs[len(taken) % len(pairs)]
            if pairs
            else next(p for p in plans if not isinstance(p, WinogradPlan | PolyphasePlan))
        )
        return taken[-1]

    monkeypatch.setattr(tiles, "choose", choose)
    return taken


def force_int16(monkeypatch):
    """With the most points, which round worst."""

    def choose(plans):
        return max((p for p in plans if isinstance(p, WinogradPlan) and p.in_int16), key=lambda plan: plan.points)

    monkeypatch.setattr(tiles, "choose", choose)


def operands(case, batch=OPTIONS.batch):
    """The image, the weights and the output's gradient."""
    torch.manual_seed(0)
    shapes = (batch, case.channels, *case.size), (case.filters, case.channels, *case.kernel)
    x, w, dy = (
        torch.randn(shape) for shape in (*shapes, (batch, case.filters, *(a.windows for a in case.window.axes_in(2))))
    )
    return x.relu(), w, dy


def torch_passes(case, x, w, dy, rounded):
    """Autocast rounds each pass's operands and result."""

    def narrow(tensor):
        return (tensor.bfloat16() if rounded else tensor).double()

    x, w = narrow(x).requires_grad_(), narrow(w).requires_grad_()
    y = functional.conv2d(functional.pad(x, (*case.pad[2:], *case.pad[:2])), w, None, case.stride, 0, case.dilation)
    y.backward(narrow(dy))
    results = y.permute(0, 2, 3, 1), x.grad.permute(0, 2, 3, 1), w.grad.permute(2, 3, 1, 0)
    return [narrow(each.detach()).numpy().ravel() for each in results]


def own_passes(layers, options=OPTIONS):
    """The three results of each layer, with activations and gradients in bfloat16."""
    bench, results = Bench(), []
    for case, x, w, dy in layers:
        image, gradient = (BUILD.cast(bench.stored(each), DType.BFLOAT16) for each in (x, dy))
        shape = Shape((case.window.taps, case.channels), case.filters, batched=False)
        weights = bench.stored(w.permute(2, 3, 1, 0), shape)
        maps = BUILD.conv(image, weights, case.window), BUILD.conv(gradient, weights, case.window, transposed=True)
        results += [BUILD.map(BUILD.cast(each, DType.BFLOAT16) * 2 / 2) for each in maps]
        results.append(BUILD.tensor(shape, WeightGradient(image, gradient, case.window), "weight_grad"))
    values = bench.run(results, options)
    return [values[at : at + 3] for at in range(0, len(values), 3)]


def assert_near_autocast(layers, options=OPTIONS):
    for number, (layer, found) in enumerate(zip(layers, own_passes(layers, options), strict=True)):
        passes = zip(
            ("forward", "data", "weights"), found, *(torch_passes(*layer, r) for r in (False, True)), strict=True
        )
        for name, own, exact, autocast in passes:
            ratio = np.linalg.norm(own - exact) / np.linalg.norm(autocast - exact)
            assert ratio <= 2, f"{name} of layer {number}, {layer[0]}"


@pytest.mark.parametrize(("chosen", "threads"), [(machine.AVX512, 2), (machine.NEON, 5)], ids=["AVX-512", "NEON"])
@pytest.mark.sweep(every=3)
def test_pairs_of_bfloat16_are_exact_on_small_integers(chosen, threads, monkeypatch):
    with_dots(monkeypatch, chosen)
    taken = force_pairs(monkeypatch)
    check_contractions(SHAPES + GEOMETRIES, "cpu", replace(OPTIONS, threads=threads))
    assert sum(isinstance(plan, PairedPlan) for plan in taken) > 0.8 * len(taken)


@pytest.mark.parametrize(
    ("chosen", "threads"), [(machine.AVX512, 1), (machine.AVX2, 2), (machine.NEON, 5)], ids=["AVX-512", "AVX2", "NEON"]
)
@pytest.mark.sweep(every=3)
def test_winograd_on_int16_is_about_as_exact_as_autocast(chosen, threads, monkeypatch):
    with_dots(monkeypatch, chosen)
    force_int16(monkeypatch)
    cases = [
        *WINOGRAD_SHAPES,
        Case(67, 41, (7, 9)),
        *[Case(780, 1100, (4, 4), (3, 3), pad=(1, 1, 1, 1))] * (threads == 1),
    ]
    assert_near_autocast([(case, *operands(case)) for case in cases], replace(OPTIONS, threads=threads))


@pytest.mark.parametrize("force", [force_pairs, force_int16])
def test_operands_that_span_many_orders_of_magnitude(force, monkeypatch):
    with_dots(monkeypatch)
    force(monkeypatch)
    x, w, dy = operands(LAYER)

    def spread(*shape):
        return 10 ** (12 * torch.rand(shape) - 6)

    channels, filters = spread(LAYER.channels, 1, 1), spread(LAYER.filters, 1, 1)
    layers = [
        *((x, w, dy * spread(*shape)) for shape in [(4, 1, 1, 1), (4, 1, 9, 10), (40, 1, 1), dy.shape]),
        (x * channels, w / channels / filters[:, None], dy * filters),  # as batch norm makes them
        (x, w, dy * 1e-28),
        (x * 1e25, w * 1e-22, dy * 1e-3),
        (torch.ones_like(x), torch.full_like(w, 0.3), torch.full_like(dy, 0.7)),  # the largest sums that norms allow
    ]
    assert_near_autocast([(LAYER, *each) for each in layers])


@pytest.mark.parametrize("force", [force_pairs, force_int16])
def test_what_is_not_finite_stays_so_and_within_its_sample(force, monkeypatch):
    with_dots(monkeypatch)
    force(monkeypatch)
    layers = []
    for spoilt, value in [(0, np.nan), (0, np.inf), (1, np.nan), (2, np.nan), (2, -np.inf)]:
        tensors = operands(LAYER)
        tensors[spoilt][1, 2, 1, 1] = value
        layers.append((LAYER, *tensors))
    for layer, found in zip(layers, own_passes(layers), strict=True):
        for own, exact in zip(found, torch_passes(*layer, rounded=False), strict=True):
            assert not np.isfinite(own[~np.isfinite(exact)]).any()
            assert np.isnan(own[np.isnan(exact)]).all()
        if layer[2].isfinite().all():
            assert all(np.isfinite(own.reshape(OPTIONS.batch, -1)[[0, 2, 3]]).all() for own in found[:2])


NETWORK = """\
input 3x18x20
trunk: conv 32 5 pad=same bias=false; batchnorm; gelu
conv 32 3 pad=1 bias=false; batchnorm; add trunk; tanh
depthwise 3 stride=2 pad=1 bias=false; batchnorm; silu
conv 35 1; groupnorm 5; upsample like=trunk; concat trunk; avgpool 2
conv 24 3 stride=2; tanh; flatten; dense 10; softmax
train { batch 6 }
"""


@pytest.mark.parametrize("chosen", [None, replace(machine.AVX2, l2_bytes=4096)], ids=["native", "only storage"])
def test_a_network_is_about_as_exact_as_under_autocast(chosen, tmp_path, monkeypatch):
    if chosen:
        monkeypatch.setattr(toolchain.Toolchain, "machine", chosen)
    model, random = compiled(tmp_path, NETWORK, threads=2, precision="bfloat16"), np.random.default_rng(0)
    x, y = random.standard_normal((6, 3, 18, 20), np.float32), random.integers(10, size=6)

    def gradients(autocast):
        twin = Twin(model.definition, model.tensors())
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            torch_loss(model.definition.loss_for(True))(twin, torch.from_numpy(x), torch.from_numpy(y)).backward()
        return {name: tensor.grad.numpy() for name, tensor in twin.tensors().items() if tensor.grad is not None}

    exact, autocast, (_, found) = gradients(False), gradients(True), model.gradients(x, y)
    errors = [sum(np.sum((each[name] - exact[name]) ** 2) for name in exact) ** 0.5 for each in (found, autocast)]
    assert errors[0] <= 2 * errors[1]
    assert errors[0] > 0.01 * errors[1] or not chosen, "nothing was rounded"
    assert "bfloat16" in model.state.engine().description


def test_check_compares_the_16_bit_build(tmp_path, monkeypatch):
    with_dots(monkeypatch)
    model = compiled(tmp_path, "input 32x6x6; conv 32 1; relu; conv 32 1; maxpool 2", precision="bfloat16", loss="mse")
    report = check(model.definition, target="cpu")
    assert report.passed
    assert report.fast["bfloat16"]["conv1.weight"].error > 100 * report.fast["float32"]["conv1.weight"].error


@pytest.mark.parametrize("chosen", [machine.NEON, replace(machine.AVX512, bfloat16_dots=2, int16_dots=2)])
def test_activations_take_about_half_the_memory(chosen):
    def workspace(precision):
        request = convgen.compile(
            Path(__file__).parents[3] / "models/mobilenet.net", target="cpu", threads=2, precision=precision
        ).state.build_request()
        plans = plan_library(request, Library(("gradients",)), machine.Setup(chosen, request.options))
        return memory_sizes(request, plans)["WORKSPACE_SIZE"]

    assert workspace("bfloat16") <= 0.6 * workspace("auto")

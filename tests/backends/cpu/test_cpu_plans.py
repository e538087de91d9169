"""Every candidate plan of the CPU target, exactly, on every vector width."""

from dataclasses import replace

import numpy as np
import pytest

from convgen.backends.cpu import machine, toolchain
from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.polyphase import PolyphasePlan
from convgen.backends.cpu.kernels.sparse import SparsePlan
from convgen.backends.cpu.kernels.tiles import Tile
from convgen.backends.cpu.kernels.winograd import WinogradPlan
from convgen.runtime.engine import BuildOptions
from tests.agreement import compiled
from tests.contractions import Case, check_contractions

MACHINES = [machine.AVX512, machine.AVX2, machine.NEON]

SHAPES = [
    Case(7, 37),
    Case(35, 18, (3, 7)),
    Case(5, 70, (3, 5)),
    Case(3, 6, (7, 8), (3, 2), pad=(1, 1, 0, 1)),
    Case(2, 3, (6, 12), (2, 3), stride=(1, 2), pad=(0, 2, 1, 1)),
    Case(19, 18, (7, 9), (3, 3), stride=(2, 3), dilation=(2, 2), pad=(2, 1, 3, 0)),
    Case(6, 10, (5, 4), (2, 2), groups=2, pad=(1, 0, 0, 0)),
]

# Sizes below, at and above whole patches, blocks of patches and vectors.
WINOGRAD_SHAPES = [
    Case(35, 18, (9, 14), (3, 3), dilation=(1, 2), pad=(1, 1, 3, 0)),
    Case(16, 16, (8, 8), (3, 3), pad=(1, 1, 1, 1)),
    Case(15, 67, (3, 7), (3, 3), pad=(1, 1, 2, 2)),
    Case(3, 5, (1, 150), (1, 5), pad=(0, 0, 2, 2)),
    Case(17, 2, (37, 33), (5, 2)),
]

POLYPHASE_SHAPES = [
    Case(3, 20, (21, 18), (7, 7), stride=(2, 2), pad=(3, 3, 3, 3)),
    Case(17, 5, (12, 16), (4, 4), stride=(2, 2), pad=(1, 1, 1, 1)),
    Case(2, 18, (11, 23), (3, 8), stride=(1, 3), dilation=(2, 1), pad=(1, 0, 2, 0)),
    Case(5, 7, (1, 90), (1, 11), stride=(1, 2), pad=(0, 0, 5, 5)),
    Case(9, 3, (14, 5), (5, 1), stride=(3, 1), pad=(1, 0, 0, 0)),
]

SPARSE_SHAPES = [
    Case(1, 6, (9, 10), (4, 5), pool=(2, 2, 0)),
    Case(6, 16, (8, 9), (3, 3), pad=(1, 0, 2, 1), pool=(3, 2, 1)),
    Case(16, 3, (13, 9), (2, 3), stride=(2, 1), dilation=(2, 1), pool=(2, 1, 0)),
    Case(37, 17, (70, 12), (7, 7), pad=(3, 3, 3, 3), pool=(3, 3, 0)),
]

GEOMETRIES = [
    Case(1, 1),
    Case(1, 1, (1, 9), (1, 9)),
    Case(4, 5, (7, 6), stride=(2, 2)),
    Case(4, 5, (3, 3), pad=(1, 1, 2, 0)),
    Case(3, 4, (2, 2), (2, 2), stride=(5, 3), pad=(4, 4, 3, 3)),
    Case(2, 3, (1, 1), (3, 3), pad=(2, 2, 2, 2)),
    Case(2, 17, (9, 10), (3, 3), stride=(2, 2), dilation=(3, 2), pad=(3, 3, 2, 2)),
    Case(6, 6, (2, 3), groups=3),
    Case(3, 6, (5, 6), (3, 3), groups=3),
    Case(19, 19, (6, 7), (3, 3), pad=(1, 1, 1, 1), groups=19),
    Case(5, 5, (9, 8), (3, 2), stride=(2, 3), dilation=(1, 2), pad=(0, 2, 1, 1), groups=5),
    Case(2, 2, (8, 9), (7, 7), pad=(3, 3, 3, 3), groups=2),
    Case(3, 20, (23, 21), (3, 3)),
    # Rows of several segments.
    Case(130, 130, (2, 141), (2, 3), stride=(1, 2), pad=(0, 1, 1, 2), groups=130),
    Case(132, 140, (1, 275), (1, 3), stride=(1, 2), pad=(0, 0, 2, 1), groups=4),
]

# Every window sees only padding, so the data gradient has no taps.
BLIND_SHAPES = [
    Case(10, 8, (3, 2), (3, 1), stride=(1, 3), pad=(1, 1, 1, 1), groups=2),
    Case(3, 20, (1, 9), (1, 3), stride=(2, 1), pad=(1, 1, 1, 1)),
    Case(5, 5, (4, 2), (3, 1), stride=(1, 3), pad=(1, 1, 1, 1), groups=5),
]


@pytest.fixture(params=MACHINES, ids=lambda chosen: chosen.name)
def any_machine(request, monkeypatch):
    """Vector extensions run at any width on any processor."""
    monkeypatch.setattr(toolchain.Toolchain, "machine", request.param)
    monkeypatch.setenv("CFLAGS", "-O1")
    return request.param


def force_plans(monkeypatch, pick=lambda candidates: candidates[0], family=None):
    """`pick` chooses among the plans of one class, or else among all the exact ones. Gives a list of the offers."""
    offered = []

    def choose(candidates):
        exact = [plan for plan in candidates if not isinstance(plan, WinogradPlan | PolyphasePlan)]
        offered.append([plan for plan in candidates if family and isinstance(plan, family)] or exact)
        return pick(offered[-1])

    monkeypatch.setattr(tiles, "choose", choose)
    return offered


@pytest.mark.parametrize(
    ("case", "family"),
    [(case, None) for case in SHAPES] + [(case, WinogradPlan) for case in WINOGRAD_SHAPES],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.sweep(every=4)
def test_every_candidate(case, family, monkeypatch):
    options, rounded = BuildOptions(batch=4, threads=2), family is WinogradPlan
    offered = force_plans(monkeypatch, family=family)
    check_contractions([case], "cpu", options, rounded=rounded)
    assert all(isinstance(plans[0], WinogradPlan) == rounded for plans in offered)
    rounds = max(map(len, offered))
    # Each copy of the case makes three choices: forward, data gradient and weight gradient.
    turns = (rank for rank in range(1, rounds) for _ in range(3))
    force_plans(monkeypatch, lambda candidates: candidates[next(turns) % len(candidates)], family)
    check_contractions([case] * (rounds - 1), "cpu", options, rounded=rounded)


@pytest.mark.parametrize("tile", [Tile(1, 4, 1), Tile(2, 3, 2)], ids=str)
def test_sizes_below_at_and_above_a_tile(tile, any_machine, monkeypatch):
    force_plans(monkeypatch, lambda plans: replace(next(plan for plan in plans if plan.fold == 1), tile=tile))
    width = tile.vectors * any_machine.vector_bytes // 4
    cases = [
        Case(width + step, width + step, (2 * tile.rows + 2 + step, tile.columns + 1 + step), (3, 2))
        for step in (-1, 0, 1)
    ]
    if tile.rows == 1:
        cases += [Case(width + step, width + step, (1, tile.columns + step)) for step in (-1, 0, 1)]
    check_contractions(cases, "cpu", BuildOptions(batch=2))


@pytest.mark.sweep(every=3)
def test_geometries_on_each_machine(any_machine, monkeypatch):
    force_plans(monkeypatch)
    check_contractions(GEOMETRIES + SHAPES, "cpu")


def test_windows_that_all_miss_the_input():
    check_contractions(BLIND_SHAPES, "cpu")


def test_winograd_on_each_machine(any_machine, monkeypatch):
    force_plans(monkeypatch, family=WinogradPlan)
    check_contractions(WINOGRAD_SHAPES, "cpu", BuildOptions(batch=2, threads=3), rounded=True)


@pytest.mark.parametrize("options", [BuildOptions(batch=3, threads=2), BuildOptions(batch=2, threads=3)], ids=str)
def test_winograd_over_stride_phases(options, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O1")
    offered = force_plans(monkeypatch, family=PolyphasePlan)
    check_contractions(POLYPHASE_SHAPES, "cpu", options, rounded=True)
    assert [isinstance(plans[0], PolyphasePlan) for plans in offered] == [True] * 3 * len(POLYPHASE_SHAPES)


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.sweep(every=4)
def test_sparse_gradients_on_each_machine(rank, any_machine, monkeypatch):
    offered = force_plans(monkeypatch, lambda plans: plans[rank % len(plans)], SparsePlan)
    check_contractions(SPARSE_SHAPES, "cpu", BuildOptions(batch=4, threads=2))
    assert sum(isinstance(plans[0], SparsePlan) for plans in offered) == 2 * len(SPARSE_SHAPES)


@pytest.mark.parametrize(
    "options",
    [BuildOptions(batch=2, threads=5), BuildOptions(batch=6, threads=3, precision="float64")],
    ids=["threads split kernels", "threads split samples"],
)
def test_geometries_on_threads(options, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O1")
    force_plans(monkeypatch)
    check_contractions(GEOMETRIES + SHAPES + SPARSE_SHAPES, "cpu", options)


@pytest.mark.parametrize(
    ("shape", "kernel"), [("256x9x10", 3), ("48x20x21", 5), ("64x300", 3), ("64x300", 7), ("96x5x6x7", 3)]
)
@pytest.mark.sweep(every=3)
def test_winograd_stays_close_to_float64(shape, kernel, tmp_path, monkeypatch):
    """With the most points, which round worst. The first layer's gradient is the second's data gradient."""
    text = f"input {shape}; scale 1 learn=true; conv channels {kernel} pad=same bias=false; train {{ loss mse }}"
    monkeypatch.setenv("CONVGEN_CACHE", str(tmp_path / "cache"))  # the cache cannot know of forced plans
    force_plans(monkeypatch)
    exact = compiled(tmp_path, text, "cpu", batch=6)
    random = np.random.default_rng(0)
    x = np.maximum(0, random.standard_normal((6, *exact.definition.input_shape), np.float32))
    y = random.standard_normal(x.shape, np.float32)
    expected = {"output": exact.predict(x), **exact.gradients(x, y)[1]}

    offered = force_plans(
        monkeypatch, lambda plans: max(plans, key=lambda plan: plan.points * plan.depth.points), WinogradPlan
    )
    fast = compiled(tmp_path, text, "cpu", batch=6, precision="float32")
    for name, values in {"output": fast.predict(x), **fast.gradients(x, y)[1]}.items():
        assert np.linalg.norm(values - expected[name]) <= 2e-5 * np.linalg.norm(expected[name]), name
    assert offered

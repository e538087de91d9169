"""Every candidate plan of the CPU target, exactly, on every vector width."""

from dataclasses import replace
from functools import partial

import pytest

from convgen.cpu import machine, tiles, toolchain
from convgen.cpu.tiles import Tile
from convgen.runtime.engine import BuildOptions
from tests.contractions import Case, check_contractions

check = partial(check_contractions, target="cpu", rounded=True)

MACHINES = [machine.AVX512, machine.AVX2, machine.NEON]

SHAPES = [
    Case(7, 37),
    Case(5, 70, (3, 5)),
    Case(3, 6, (7, 8), (3, 2), pad=(1, 1, 0, 1)),
    Case(2, 3, (6, 12), (2, 3), stride=(1, 2), pad=(0, 2, 1, 1)),
    Case(19, 18, (7, 9), (3, 3), stride=(2, 3), dilation=(2, 2), pad=(2, 1, 3, 0)),
    Case(35, 18, (9, 14), (3, 3), dilation=(1, 2), pad=(1, 1, 3, 0)),
    Case(3, 5, (1, 150), (1, 5), pad=(0, 0, 2, 2)),
    Case(6, 10, (5, 4), (2, 2), groups=2, pad=(1, 0, 0, 0)),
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
]


@pytest.fixture(params=MACHINES, ids=lambda chosen: chosen.name)
def any_machine(request, monkeypatch):
    """Vector extensions run at any width on any processor."""
    monkeypatch.setattr(toolchain.Toolchain, "machine", request.param)
    monkeypatch.setenv("CFLAGS", "-O1")
    return request.param


def force_plans(monkeypatch, pick):
    """`pick(candidates)` chooses. Gives the list to which each set of candidates is added."""
    offered = []
    monkeypatch.setattr(tiles, "choose", lambda candidates: offered.append(candidates) or pick(candidates))
    return offered


@pytest.mark.parametrize("case", SHAPES, ids=str)
def test_every_candidate(case, monkeypatch):
    options = BuildOptions(batch=4, threads=2)
    offered = force_plans(monkeypatch, lambda candidates: candidates[0])
    check([case], options=options)
    rounds = max(map(len, offered))
    # Each copy of the case makes three choices: forward, data gradient and weight gradient.
    turns = (rank for rank in range(rounds) for _ in range(3))
    force_plans(monkeypatch, lambda candidates: candidates[next(turns) % len(candidates)])
    check([case] * rounds, options=options)


@pytest.mark.parametrize("tile", [Tile(1, 4, 1), Tile(2, 3, 2)], ids=str)
def test_sizes_below_at_and_above_a_tile(tile, any_machine, monkeypatch):
    def pick(candidates):
        plain = next(plan for plan in candidates if getattr(plan, "fold", None) == 1)
        return replace(plain, tile=tile)

    force_plans(monkeypatch, pick)
    width = tile.vectors * any_machine.vector_bytes // 4
    cases = [
        Case(width + step, width + step, (2 * tile.rows + 2 + step, tile.columns + 1 + step), (3, 2))
        for step in (-1, 0, 1)
    ]
    if tile.rows == 1:
        cases += [Case(width + step, width + step, (1, tile.columns + step)) for step in (-1, 0, 1)]
    check(cases, options=BuildOptions(batch=2))


def test_geometries_on_each_machine(any_machine):
    check(GEOMETRIES + SHAPES, options=BuildOptions(batch=3))


@pytest.mark.parametrize(
    "options",
    [BuildOptions(batch=2, threads=5), BuildOptions(batch=6, threads=3, precision="float64")],
    ids=["threads split kernels", "threads split samples"],
)
def test_geometries_on_threads(options):
    check(GEOMETRIES + SHAPES, options=options)

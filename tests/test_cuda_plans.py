"""Every candidate plan of the CUDA target, exactly."""

import pytest

from convgen.cuda import render, schedule
from convgen.cuda.tiles import tiles
from convgen.runtime.engine import BuildOptions
from tests.contractions import Case, check_contractions

pytestmark = pytest.mark.usefixtures("gpu")

GEOMETRIES = [
    Case(1, 1),
    Case(4, 5, (7, 6), stride=(2, 2)),  # phases without taps
    Case(3, 4, (2, 2), (2, 2), stride=(5, 3), pad=(4, 4, 3, 3)),  # windows that see only padding
    Case(19, 18, (7, 9), (3, 3), stride=(2, 3), dilation=(2, 2), pad=(2, 1, 3, 0)),
    Case(6, 10, (5, 4), (2, 3), groups=2, pad=(1, 0, 0, 2)),
    Case(5, 10, (9, 8), (5, 2), stride=(2, 3), dilation=(1, 2), pad=(0, 2, 1, 1), groups=5),
    Case(3, 20, (23, 21), (3, 3)),  # the weight gradient's sum is split
]


def force(monkeypatch, name):
    def choose(candidates):
        return candidates[0] if len(candidates) == 1 else next(plan for plan in candidates if plan.name == name)

    monkeypatch.setattr(schedule, "choose", choose)


def around(tile):
    """With one sample, each pass of these meets each side of the tile from below, exactly and from above."""
    cases = []
    for step in (-1, 0, 1):
        rows, columns, depth = tile.rows + step, tile.columns + step, tile.depth + step
        cases += [Case(columns, columns, (1, rows)), Case(rows, depth, (1, depth)), Case(depth, depth)]
    return cases


@pytest.mark.parametrize("tile", tiles("float32"), ids=str)
def test_each_tile(tile, monkeypatch):
    force(monkeypatch, f"tile {tile}")
    check_contractions(around(tile) + GEOMETRIES, "cuda")


@pytest.mark.parametrize("tile", tiles("float64"), ids=str)
def test_each_tile_in_float64(tile, monkeypatch):
    force(monkeypatch, f"tile {tile}")
    case = Case(tile.columns + 1, tile.columns + 1, (9, 8), (2, 3), stride=(1, 2), pad=(1, 0, 0, 1))
    check_contractions([case], "cuda", BuildOptions(batch=4, precision="float64"))


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_direct_loops(precision, monkeypatch):
    force(monkeypatch, "direct")
    depthwise = [Case(c, c, (6, 7), (3, 3), pad=(1, 1, 1, 1), groups=c) for c in (31, 32, 33)]
    check_contractions(GEOMETRIES + depthwise, "cuda", BuildOptions(batch=3, precision=precision))


@pytest.mark.parametrize("name", ["direct", "tile 32x16"])
def test_64_bit_offsets(name, monkeypatch):
    force(monkeypatch, name)
    monkeypatch.setattr(render, "_MOST_NARROW_ELEMENTS", 0)
    check_contractions(GEOMETRIES[3:], "cuda")

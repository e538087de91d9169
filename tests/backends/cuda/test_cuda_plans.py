"""Every tiled plan of the CUDA target, exactly: small integers lose nothing in tf32 or bfloat16.

Each tile gets a few shapes. With CONVGEN_FULL_SWEEP=1 it gets them all. Those that the card lacks are skipped.
"""

import os
from contextlib import contextmanager
from dataclasses import replace

import pytest

from convgen.backends.cuda.emit import source as render
from convgen.backends.cuda.kernels.plan import CudaOptions
from convgen.backends.cuda.kernels.tiles import Side, min_blocks, padded_halo_tiles, tiles
from convgen.backends.cuda.module import FIRST_WITH_TF32
from convgen.backends.cuda.schedule import programs as schedule
from convgen.runtime.cuda import device as cuda_device
from convgen.runtime.engine import BuildOptions
from tests.conftest import GPU
from tests.contractions import Case, check_contractions
from tests.emulator.build import scheduler

pytestmark = pytest.mark.usefixtures("gpu")
FULL_SWEEP = bool(os.environ.get("CONVGEN_FULL_SWEEP"))
NO_ROOM = "this GPU has too little shared memory"


def kind(tile):
    return tile.multiplier.name.removesuffix(" wgmma")


MULTIPLIERS = {
    "float32": {},
    "float64": {"precision": "float64"},
    "tf32": {"products": "tf32"},
    "bfloat16": {"products": "bfloat16"},
}
TILES = [
    tile for multiplier, how in MULTIPLIERS.items() for tile in tiles(CudaOptions(1, **how)) if kind(tile) == multiplier
]
GEOMETRIES = [
    Case(1, 1),
    Case(4, 5, (7, 6), stride=(2, 2)),  # phases without taps
    Case(3, 4, (2, 2), (2, 2), stride=(5, 3), pad=(4, 4, 3, 3)),  # windows that see only padding
    Case(19, 18, (7, 9), (3, 3), stride=(2, 3), dilation=(2, 2), pad=(2, 1, 3, 0)),
    Case(6, 10, (5, 4), (2, 3), groups=2, pad=(1, 0, 0, 2)),
    Case(5, 10, (9, 8), (5, 2), stride=(2, 3), dilation=(1, 2), pad=(0, 2, 1, 1), groups=5),
    Case(3, 20, (23, 21), (3, 3)),  # a first layer
    Case(2, 7, (1, 70), (1, 33), stride=(1, 4), pad=(0, 0, 16, 16)),
]


def force(monkeypatch, name):
    """Gives a list that gathers, for each kernel with a choice, whether it had this plan."""
    offered = []

    def choose(candidates):
        named = [plan for plan in candidates if plan.name == name]
        if any(plan.name == "direct" or plan.name.startswith("tile") for plan in candidates):
            offered.append(bool(named))
        return (named or candidates)[0]

    monkeypatch.setattr(schedule, "choose", choose)
    return offered


def grain(tile):
    """The tile takes any multiple of this many channels."""
    return next(run for run in (1, 2, 4, 8) if min_blocks(tile, Side(run)))


def widened(case, factor):
    return replace(case, channels=case.channels * factor, filters=case.filters * factor)


def around(tile):
    """With one sample, each pass of these meets each side of the tile from below, exactly and from above."""
    cases = []
    for step in (-1, 0, 1):
        rows, columns, depth = (side + step * grain(tile) for side in (tile.rows, tile.columns, tile.depth))
        cases += [Case(columns, columns, (1, tile.rows + step)), Case(rows, depth, (1, tile.depth + step))]
    return cases


def sliced(tile):
    """Whole slices of channels in both directions, phases of unequal taps, and more iterations than stages."""
    channels = 2 * tile.depth
    return Case(channels, channels, (7, 8), (3, 3), stride=(2, 2), pad=(1, 1, 1, 1))


@contextmanager
def bank_conflicts():
    """Gives a function that counts those of the pipelines since its last call. Only the emulator sees any."""
    if GPU != "cuda-emulated":
        yield int
        return
    scheduler().watch_banks(True)
    try:
        yield lambda: scheduler().watch_banks(True)
    finally:
        scheduler().watch_banks(False)


def cases_for_the_card(tile, cases, with_halo):
    """The tile must fit in its shared memory with three stages, and a halo tile with all of its own."""
    card = CudaOptions(1, architecture=cuda_device.card().architecture)
    if not tile.multiplier.is_exact and card.architecture < FIRST_WITH_TF32:
        pytest.skip("this GPU has no tf32 or bfloat16")
    if tile.multiplier.is_asynchronous and card.architecture != cuda_device.HOPPER:
        pytest.skip("this GPU has no wgmma")
    if replace(tile, stages=3).footprint > card.shared_bytes:
        pytest.skip(NO_ROOM)
    if not with_halo:
        return cases
    with_halos = ((case, tile.with_halo(case.window, case.channels // case.groups)) for case in cases)
    return [case for case, each in with_halos if each.footprint <= card.shared_bytes] or pytest.skip(NO_ROOM)


def check(tile, cases, monkeypatch, with_halo=False, passes=3):
    """`passes` of each case must have used the tile."""
    cases = cases_for_the_card(tile, cases, with_halo)
    offered = force(monkeypatch, f"tile {tile}{' halo' * with_halo}")
    with bank_conflicts() as conflicts:
        check_contractions(cases, "cuda", BuildOptions(batch=3, **MULTIPLIERS[kind(tile)]))
        assert conflicts() == 0
    plannings = 2 if kind(tile) == "bfloat16" else 1  # before and after the casts
    passes = min(passes, 2) if tile.packs_weights else passes
    assert sum(offered) == plannings * passes * len(cases)


def same_size(tile):
    """One halo tile and three, samples that share a tile, uneven padding, groups, one row, and a very wide kernel."""
    one, three = tile.depth, 3 * tile.depth
    return [
        Case(three, three, (5, 6), (3, 3), pad=(1, 1, 1, 1)),
        Case(one, one, (13, 11), (3, 3), pad=(1, 1, 1, 1)),
        Case(2 * one, 2 * one, (6, 7), (2, 3), dilation=(3, 2), pad=(1, 2, 4, 0), groups=2),
        Case(three, three, (1, 50), (1, 3), pad=(0, 0, 2, 0)),
        Case(one, one, (1, 40), (1, 17), pad=(0, 0, 8, 8)),
    ]


def share(cases, number):
    """The tiles take turns, so that between them they meet every case."""
    return cases if FULL_SWEEP else [cases[number % len(cases)]]


def each(chosen):
    return pytest.mark.parametrize("number, tile", list(enumerate(chosen)), ids=[str(tile) for tile in chosen])


@each([tile for tile in TILES if min_blocks(tile, Side(8))])
@pytest.mark.sweep(every=10)
def test_each_tile(number, tile, monkeypatch):
    cases = [sliced(tile), *around(tile), *(widened(case, grain(tile)) for case in GEOMETRIES)]
    check(tile, share(cases, number), monkeypatch)


@each([tile for tile in TILES if not tile.multiplier.is_exact])
@pytest.mark.sweep(every=10)
def test_each_tile_with_a_halo(number, tile, monkeypatch):
    check(tile, share(same_size(tile), number), monkeypatch, with_halo=True, passes=2)


PADDED_HALOS = [
    Case(16, 16, (5, 6), (3, 3), pad=(1, 1, 1, 1)),
    Case(64, 48, (6, 7), (2, 3), dilation=(3, 2), pad=(1, 2, 4, 0), groups=2),
    Case(32, 72, (19, 21), (3, 3)),  # more iterations than there are stages
    Case(16, 8, (1, 50), (1, 5), pad=(0, 0, 1, 9)),  # windows that see only padding
    Case(48, 40, (3, 4), (2, 1), pad=(3, 0, 2, 1)),
]


@pytest.mark.parametrize("number", range(4))
def test_each_tile_with_a_padded_halo(number, monkeypatch):
    """Its rows depend on the kernel."""
    for case in share(PADDED_HALOS, number):
        tile = padded_halo_tiles(case.window, case.channels // case.groups, CudaOptions(1, products="bfloat16"))[number]
        check(tile, [case], monkeypatch, passes=1)


@pytest.mark.parametrize("multiplier", MULTIPLIERS)
def test_phases_of_whole_slices(multiplier, monkeypatch):
    tile = next(tile for tile in TILES if (tile.multiplier.name, tile.rows, tile.columns) == (multiplier, 128, 32))
    check(tile, [sliced(tile)], monkeypatch)


def test_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(render, "_MOST_NARROW_ELEMENTS", 0)
    tile = next(tile for tile in TILES if str(tile) == "tf32 128x16x16")
    check(tile, GEOMETRIES[3:5], monkeypatch)
    check(tile, same_size(tile)[:1], monkeypatch, with_halo=True, passes=2)

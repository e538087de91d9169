"""Casts on the CPU: how they round, and that every kind of kernel loads and stores narrow tensors."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from convgen.backends.cpu import machine, toolchain
from convgen.graph.builder import argmax_indices
from convgen.graph.geometry import Axis, BandMatrix, Window
from convgen.graph.primitives import Over
from convgen.graph.tensor import DType, Shape, per_channel
from convgen.runtime.engine import BuildOptions
from tests.backends.cpu.graphs import BUILD, Bench

SETUPS = pytest.mark.parametrize(
    ("chosen", "precision"),
    [(machine.AVX512, "float32"), (machine.AVX2, "float32"), (machine.NEON, "float32"), (machine.AVX2, "float64")],
    ids=lambda value: getattr(value, "name", value),
)
LIMITS = {DType.UINT8: (0, 255), DType.UINT16: (0, 65535), DType.INT32: (-(2**31), 2**31 - 1)}


def bfloat16(values):
    return torch.as_tensor(values).to(torch.bfloat16).double()


def through_memory(tensor):
    """A concatenation is a kernel of its own, so its operand is stored and loaded again."""
    return BUILD.concat([tensor, tensor])


@SETUPS
def test_rounding(chosen, precision, monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "machine", chosen)
    ties = [0.5, 1.5, 2.5, -0.5, -1.5, 254.5, 257, 259, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-23, 2**23 + 1]
    bits = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)  # NaNs that a carry would spoil
    special = np.array([*ties, 65535.5, -7e4, 2**30 + 128, -3e9, -3.4e38, -np.inf], np.float32)
    values = np.random.default_rng(0).standard_normal((2, 21, 3), np.float32) * 300
    values[0, :, 0] = np.concatenate([special, bits])
    bench = Bench()
    source = bench.stored(values)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
        expected = {dtype: np.rint(np.nan_to_num(wide).clip(*limits)) for dtype, limits in LIMITS.items()}
        for dtype, wanted in (expected | {DType.BFLOAT16: bfloat16(values), DType.FLOAT64: wide}).items():
            bench.expect(BUILD.map(-BUILD.cast(source, dtype)), -wanted)
            bench.expect(through_memory(BUILD.cast(source, dtype)), np.concatenate([wanted, wanted], 1))
            if dtype in LIMITS:
                bench.expect(BUILD.cast(source, dtype), wanted)
        bench.check(BuildOptions(batch=2, precision=precision))


@SETUPS
def test_kernels_read_and_write_bfloat16(chosen, precision, monkeypatch):
    """Integers above 256 round, and all sums stay exact."""
    monkeypatch.setattr(toolchain.Toolchain, "machine", chosen)
    random, bench = np.random.default_rng(0), Bench()
    x, w, scale = (torch.tensor(random.integers(-40, 41, n), dtype=torch.float64) for n in [(3, 5, 6, 7), (5, 5), 5])
    image, weights = bench.stored(x), bench.stored(w.T, Shape((5,), 5, batched=False))
    pointwise, pool = Window((Axis(6, 6), Axis(7, 7))), Window((Axis(6, 3, 2, 2), Axis(7, 3, 3, 2)))
    narrow = BUILD.cast(BUILD.conv(image, weights, pointwise), DType.BFLOAT16)
    wanted = bfloat16(functional.conv2d(x, w[..., None, None]))
    assert (wanted != functional.conv2d(x, w[..., None, None])).any()

    bench.expect(BUILD.sum(narrow, Over.BATCH), wanted.sum((0, 2, 3)))
    bench.expect(BUILD.max_pool(narrow, pool), functional.max_pool2d(wanted, (2, 3), 2))
    again = BUILD.conv(narrow, BUILD.cast(weights, DType.BFLOAT16), pointwise)
    bench.expect(again, functional.conv2d(wanted, w[..., None, None]))
    sums = [BandMatrix.of(size, [dict.fromkeys(range(size), 1.0)]) for size in (6, 7)]
    bench.expect(BUILD.resample(narrow, sums), wanted.sum((2, 3), keepdim=True))
    factors = BUILD.cast(bench.stored(scale, per_channel(5)), DType.BFLOAT16)
    bench.expect(BUILD.map(narrow * factors), wanted * scale[:, None, None])
    bench.check(BuildOptions(batch=3, threads=2, precision=precision))


def test_pool_indices_have_the_narrowest_type():
    bench = Bench()
    for size, dtype in ((256, DType.UINT8), (257, DType.UINT16), (65537, DType.INT32)):
        x = np.random.default_rng(size).standard_normal((2, 3, size), np.float32)
        x[0, 0, -1] = 9
        indices = argmax_indices(BUILD.max_pool(bench.stored(x), Window((Axis(size, 1, size),))))
        assert indices.dtype is dtype
        bench.expect(indices, x.argmax(2))
    bench.check(BuildOptions(batch=2))

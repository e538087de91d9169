"""The emulator must catch what would go wrong on a GPU, or the tests that pass on it mean little."""

import numpy as np
import pytest

from tests import emulator
from tests.emulator import build
from tests.emulator.stand_in import KernelFault
from tests.test_cuda_conformance import on_device, probe_kernel, probe_source, run_probe, tile_product


@pytest.fixture(autouse=True)
def _emulated(monkeypatch):
    emulator.install(monkeypatch)


def drop_barrier(monkeypatch, number):
    """Takes one `__syncthreads` out of the generated header."""
    build_library = build.build_library

    def faulty(source):
        pieces = source.split("__syncthreads();")
        assert len(pieces) == 5, "each of the header's barriers has its case here"
        return build_library(
            "__syncthreads();".join(pieces[: number + 1]) + "__syncthreads();".join(pieces[number + 1 :])
        )

    monkeypatch.setattr(build, "build_library", faulty)


def two_sums():
    body = """
      const Sum first = merge_threads<1, 128>(Sum{data[n]}), second = merge_threads<1, 128>(Sum{-data[n]});
      if (n == 0) out[0] = first.total, out[1] = second.total;"""
    return run_probe(body, np.arange(128), 2, 128), [8128, -8128]


@pytest.mark.parametrize("number, run", [(0, two_sums), (1, two_sums), (2, tile_product), (3, tile_product)])
def test_each_missing_barrier_is_caught(number, run, monkeypatch):
    np.testing.assert_array_equal(*run())
    drop_barrier(monkeypatch, number)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        np.testing.assert_array_equal(*run())


def test_fresh_memory_is_nan():
    body = "__shared__ real held[32]; out[n] = held[n]; held[n] = 1; out[32 + n] = data[n + 1];"
    assert np.isnan(run_probe(body, [0], 64)).all()
    assert np.isnan(emulator.stand_in.empty((3,), "float64").get()).all()


@pytest.mark.parametrize(
    "body, complaint",
    [
        ("if (n < 40) __syncthreads();", "missed a barrier"),
        ("if (n < 40) out[0] = from_above(1, 1);", "missed a shuffle"),
        ("out[n + 1] = 0;", "wrote outside"),
        ("out[n - 1] = 0;", "wrote outside"),
    ],
)
def test_faults_of_kernels(body, complaint):
    with pytest.raises(KernelFault, match=complaint):
        run_probe(body, [0], 64, threads=64)
    np.testing.assert_array_equal(*two_sums())


def test_faults_of_launches():
    kernel = probe_kernel(probe_source("", 32).replace("const real* data)", "int count)"))
    floats, doubles = on_device(np.zeros(1, np.float32)), on_device(np.zeros(1))
    kernel((1,), (32,), (floats, np.int32(1)))
    for grid, block, arguments, complaint in [
        (1, 32, (floats, 1), "takes int, but got a Python int"),  # CuPy would pass 64 bits
        (1, 32, (doubles, np.int32(1)), "got an array of float64"),
        (1, 32, (np.zeros(1, np.float32), np.int32(1)), "got a Python ndarray"),
        (1, 32, (floats,), "takes 2 arguments"),
        (0, 32, (floats, np.int32(1)), "cannot launch"),
        (1, 64, (floats, np.int32(1)), "cannot launch"),
    ]:
        with pytest.raises(KernelFault, match=complaint):
            kernel((grid,), (block,), arguments)

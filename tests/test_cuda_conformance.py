"""Each device function of the generated header, alone. On a GPU these also hold the emulator to the hardware."""

from importlib import import_module

import numpy as np
import pytest
import torch

from convgen.codegen.templates import render
from convgen.runtime import cuda_device
from convgen.runtime.engine import SAMPLE_TYPES, BuildOptions

pytestmark = pytest.mark.usefixtures("gpu")
PRECISIONS = pytest.mark.parametrize("precision", ["float32", "float64"])


def probe_source(body, threads, precision="float32", data_type="real"):
    """The generated header, and a kernel `probe(out, data)` in which `n` is the thread's number."""
    header = render(
        "cuda/module.cu", name="probe", options=BuildOptions(1, 1, precision), wide=False, functions=[], launches={}
    )
    signature = f"__launch_bounds__({threads}) probe(real* out, const {data_type}* data)"
    return f'{header}\nextern "C" __global__ void {signature} {{\nconst int n = threadIdx.x;\n{body}\n}}\n'


def probe_kernel(source):
    cupy = import_module("cupy")
    machine = f"sm_{cupy.cuda.Device().compute_capability}", cupy.cuda.runtime.runtimeGetVersion()
    return cupy.RawModule(path=str(cuda_device.cubin(source, *machine))).get_function("probe")


def on_device(array):
    copy = import_module("cupy").empty(array.shape, array.dtype)
    copy.set(array)
    return copy


def run_probe(body, data, shape, threads=32, precision="float32", data_type="real"):
    """Runs one block twice, since the emulator then takes its warps in both orders. Both must give the same bits."""
    kernel = probe_kernel(probe_source(body, threads, precision, data_type))
    data = np.ascontiguousarray(data, precision if data_type == "real" else None)
    results = []
    for _ in range(2):
        out = on_device(np.full(shape, np.nan, precision))
        kernel((1,), (threads,), (out, on_device(data)))
        results.append(out.get())
    np.testing.assert_array_equal(*results)
    return results[0]


@PRECISIONS
def test_scalar_functions(precision):
    functions = {
        "exp_of(x)": torch.exp,
        "log_of(x)": torch.log,
        "sqrt_of(x)": torch.sqrt,
        "tanh_of(x)": torch.tanh,
        "erf_of(x)": torch.erf,
        "logistic_of(x)": torch.sigmoid,
        "at_least(x, splat(0))": torch.relu,
        "at_most(x, 6)": lambda x: x.clamp(max=6),
        "choose(x < 1, INFINITY, NAN)": lambda x: torch.where(x < 1, torch.inf, torch.nan),
        "smaller(n, 9)": lambda x: torch.arange(32).clamp(max=9),
        "divide_up(n, 5)": lambda x: (torch.arange(32) / 5).ceil(),
    }
    x = np.array([np.nan, np.inf, -np.inf, 0, 1e-30, -1000, 1000, *np.linspace(-20, 20, 25)], precision)
    body = "const real x = data[n];" + "".join(f"out[{i} * 32 + n] = {call};" for i, call in enumerate(functions))
    results = run_probe(body, x, (len(functions), 32), precision=precision)
    for (call, function), result in zip(functions.items(), results, strict=True):
        wanted = function(torch.tensor(x, dtype=torch.float64)).numpy()
        np.testing.assert_allclose(result, wanted, rtol=4 * np.finfo(precision).eps, err_msg=call)


@PRECISIONS
def test_uniform_draws_what_the_counters_define(precision):
    def scramble(bits):
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        return bits ^ bits >> 16

    key, position, stream, element = counters = np.random.default_rng(0).integers(0, 2**24, (4, 32), np.uint32)
    sample = scramble(scramble(scramble(key + 1) + stream) + position)
    wanted = (scramble(scramble(sample + element) ^ sample) >> 8) / 2**24
    body = "out[n] = uniform(data[n], data[32 + n], data[64 + n], unsigned(data[96 + n]));"
    np.testing.assert_array_equal(run_probe(body, counters, 32, precision=precision), wanted)


@pytest.mark.parametrize("dtype", SAMPLE_TYPES, ids=str)
def test_data_value_reads_each_sample_type(dtype):
    data = (np.arange(32) * 8.25 - (0 if dtype.kind == "u" else 100)).astype(dtype)
    body = f"out[n] = data_value(data, {SAMPLE_TYPES.index(dtype)}, n);"
    np.testing.assert_array_equal(run_probe(body, data, 32, data_type="void"), data)


@pytest.mark.parametrize("stride, dilation, before", [(1, 1, 0), (3, 1, 2), (2, 2, 3), (2, 3, 1)])
def test_axis_finds_cells_and_windows(stride, dilation, before):
    body = f"""
      using Line = Axis<11, 5, 4, {stride}, {dilation}, {before}>;
      for (int tap = 0; tap < 4; tap++) {{
        out[n * 4 + tap] = n < 5 ? Line::cell_of(n, tap) : -1;
        out[128 + n * 4 + tap] = -1;
      }}
      for (int tap = Line::first_tap(n); tap < 4 && n < 11; tap += Line::TAP_STEP)
        out[128 + n * 4 + tap] = Line::window_of(n, tap);"""
    wanted = np.full((2, 32, 4), -1)
    for window, tap in np.ndindex(5, 4):
        if 0 <= (cell := window * stride + tap * dilation - before) < 11:
            wanted[0, window, tap], wanted[1, cell, tap] = cell, window
    np.testing.assert_array_equal(run_probe(body, [0], wanted.shape), wanted)


@PRECISIONS
def test_from_above_stops_at_the_end_of_a_warp(precision):
    n = np.arange(64)
    result = run_probe("out[n] = from_above(data[n], 5);", n / 3, 64, 64, precision)
    np.testing.assert_array_equal(result, (np.where(n % 32 < 27, n + 5, n) / 3).astype(precision))


@pytest.mark.parametrize("step, end", [(1, 1), (1, 8), (1, 32), (1, 256), (4, 256), (32, 256), (64, 256)])
def test_merge_threads(step, end):
    """The mean is thousands of times the spread, and some threads have nothing to add."""
    body = f"""
      Sum sum = Sum::empty(); Peak peak = Peak::empty(); Moments moments = Moments::empty(); Sums<2> pair = {{}};
      for (int turn = 0; turn < 3 && n % 5 != 1; turn++) {{
        const real x = data[n * 3 + turn];
        sum.add(x), peak.add(-x), moments.add(x), pair.each[turn % 2].add(x);
      }}
      out[n] = merge_threads<{step}, {end}>(sum).total;
      out[256 + n] = merge_threads<{step}, {end}>(peak).peak;
      out[512 + n] = merge_threads<{step}, {end}>(pair).each[1].total;
      moments = merge_threads<{step}, {end}>(moments);
      out[768 + n] = moments.mean, out[1024 + n] = moments.variance();"""
    data = 8192.0 + np.random.default_rng(0).integers(-3, 4, (256, 3))
    results = run_probe(body, data, (5, 256), 256).reshape(5, -1, end)[:, :, :step]
    terms = np.ma.masked_where(np.repeat(np.arange(256) % 5 == 1, 3).reshape(256, 3), data)
    terms, axes = terms.reshape(-1, end // step, step, 3), (1, 3)
    exact = terms.sum(axes).filled(0), (-terms).max(axes).filled(-np.inf), terms[..., 1].sum(1).filled(0)
    np.testing.assert_array_equal(results[:3], exact)
    np.testing.assert_allclose(results[3], terms.mean(axes).filled(0), rtol=4e-7)
    np.testing.assert_allclose(results[4], terms.var(axes).filled(0), rtol=2e-3)  # a mean near 8192 is held to 1e-3


def test_a_nan_is_the_peak():
    body = "Peak peak = Peak::empty(); peak.add(data[n]); out[n] = merge_threads<1, 4>(peak).peak;"
    data = np.where(np.arange(32) % 5 == 0, np.nan, np.arange(32))
    np.testing.assert_array_equal(run_probe(body, data, 32)[::4], data.reshape(8, 4).max(1))


def tile_product(ways="IN_DEPTH, ACROSS", precision="float32"):
    """Gives a tile's product of small integers, and the right one."""
    body = f"""
      __shared__ Tile<32, 16, 8, 2, 2> tile;
      tile.multiply<{ways}>(
          27, [=](int i, int k) {{ return data[i * 27 + k]; }},
          [=](int j, int k) {{ return data[(32 + j) * 27 + k]; }});
      for (int at = n; at < 32 * 16; at += 128) out[at] = tile.products[at / 16][at % 16];"""
    data = np.random.default_rng(0).integers(-9, 10, (48, 27))
    return run_probe(body, data, (32, 16), 128, precision), data[:32] @ data[32:].T


@PRECISIONS
@pytest.mark.parametrize("ways", ["IN_DEPTH, ACROSS", "IN_DEPTH, IN_DEPTH", "ACROSS, ACROSS"])
def test_tile_multiplies(ways, precision):
    np.testing.assert_array_equal(*tile_product(ways, precision))

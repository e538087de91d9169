"""Measures this machine's peak FLOP rate and bandwidths."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter

from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.units import Source
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.runtime.cpu_engine import page_aligned_zeros
from convgen.runtime.engine import BuildOptions, Precision

_BEYOND_CACHES = 256 << 20  # bytes, for all threads together
_TRIES = 5


@dataclass(frozen=True)
class Peaks:
    """Per second, on all threads together."""

    flops: float
    bytes_per_second: float  # to and from memory
    cached_bytes_per_second: float  # within each core's L2 cache


def measure(threads: int, precision: Precision = "float32") -> Peaks:
    toolchain = find_toolchain()
    machine = toolchain.machine
    setup = Setup(machine, BuildOptions(1, threads, precision))
    accumulators = machine.registers * 3 // 4
    source = render(
        "backends/cpu/peaks.c.jinja",
        real_bytes=setup.real_bytes,
        vector_bytes=machine.vector_bytes,
        accumulators=accumulators,
    )
    library = ctypes.CDLL(str(toolchain.build(Source(source))))
    library.multiply_adds.restype = library.traffic.restype = ctypes.c_double
    in_cache = setup.l2_reals // 8
    in_memory = max(in_cache, _BEYOND_CACHES // setup.real_bytes // threads // 2 // in_cache * in_cache)
    memories = [page_aligned_zeros(2 * in_memory, precision) for _ in range(threads)]
    for memory in memories:
        memory.fill(0)  # untouched pages would all map to the zero page

    def best_rate(function: Callable[..., float], *sizes: int) -> float:
        def on_one_thread(address: int) -> float:
            return function(ctypes.c_void_p(address), *map(ctypes.c_long, sizes))

        rates = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(_TRIES):
                start = perf_counter()
                work = sum(pool.map(on_one_thread, [memory.ctypes.data for memory in memories]))
                rates.append(work / (perf_counter() - start))
        return max(rates)

    traffic = library.traffic
    return Peaks(
        best_rate(library.multiply_adds, 8_000_000),
        best_rate(traffic, 3, in_memory),
        best_rate(traffic, 6000, in_cache),
    )

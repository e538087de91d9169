"""Builds an int8 graph for this machine, and runs it."""

import ctypes
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from convgen.backends.common.templates import render
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.program import compile_graph
from convgen.graph.quantized import Conv, QuantizedGraph
from convgen.runtime.cpu_engine import page_aligned_zeros
from convgen.runtime.engine import Array

_WORTH_A_THREAD = 2 * 10**7  # multiply-adds; fewer are done before it has started


def native_instructions() -> Instructions:
    return Instructions.from_macros({macro.split()[1] for macro in find_toolchain().macros})


class Library:
    """Takes and gives real numbers, channels first. Threads share out the samples."""

    def __init__(self, graph: QuantizedGraph, threads: int, instructions: Instructions | None = None) -> None:
        program = compile_graph(graph, instructions or native_instructions())
        entry_point = render("backends/int8/entry_point.c.jinja", program=program)
        source = replace(program.source, programs=program.source.programs + entry_point)
        self._predict = ctypes.CDLL(str(find_toolchain().build(source))).convgen_predict
        self._predict.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int, ctypes.c_void_p, *[ctypes.c_size_t] * 2]
        self._weights = page_aligned_zeros(len(program.weights), np.uint8)
        self._weights[:] = np.frombuffer(program.weights, np.uint8)
        self._arenas = [page_aligned_zeros(program.arena_bytes, np.uint8) for _ in range(threads)]
        self._addresses = [(arena.ctypes.data, self._weights.ctypes.data) for arena in self._arenas]
        self._sizes = {name: tensor.shape.size for name, tensor in graph.outputs.items()}
        self._work = sum(
            each.shape.pixels * each.op.weights.size for each in graph.tensors if isinstance(each.op, Conv)
        )

    def clear(self) -> None:
        """Starts a streamed graph afresh."""
        for arena in self._arenas:
            arena[:] = 0

    def run(self, inputs: Array) -> Mapping[str, Array]:
        """Each output, with a flat row for each sample."""
        is_bytes, count = inputs.dtype == np.uint8, len(inputs)
        inputs = np.ascontiguousarray(inputs, np.uint8 if is_bytes else np.float32)
        outputs = {name: np.empty((count, size), np.float32) for name, size in self._sizes.items()}
        table = (ctypes.c_void_p * len(outputs))(*(each.ctypes.data for each in outputs.values()))
        shares = max(1, min(len(self._arenas), count, count * self._work // _WORTH_A_THREAD))

        def run_share(share: int) -> None:
            rows = count * share // shares, count * (share + 1) // shares
            self._predict(*self._addresses[share], inputs.ctypes.data, is_bytes, table, *rows)

        if shares == 1:
            run_share(0)
        else:
            with ThreadPoolExecutor(shares - 1) as pool:
                others = pool.map(run_share, range(1, shares))
                run_share(0)
                list(others)
        return outputs

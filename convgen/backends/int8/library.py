"""Builds an int8 graph for this machine, and runs it."""

import ctypes
import struct
import weakref
from collections.abc import Mapping

import numpy as np

from convgen.backends.cpu.toolchain import find_toolchain
from convgen.backends.int8.host_source import HostSource, for_batches, for_one_sample
from convgen.backends.int8.instructions import Instructions
from convgen.graph.quantized import QuantizedGraph
from convgen.runtime.cpu_engine import address, no_threads, open_library, page_aligned_zeros
from convgen.runtime.engine import Array

_BYTES, _FLOATS = np.dtype(np.uint8), np.dtype(np.float32)


def native_instructions() -> Instructions:
    return Instructions.from_macros({macro.split()[1] for macro in find_toolchain().macros})


class _Loaded:
    """A shared library with its memory and threads."""

    def __init__(self, built: HostSource) -> None:
        library = open_library(find_toolchain().build(built.source))
        pool = page_aligned_zeros(ctypes.c_int64.in_dll(library, "convgen_pool_bytes").value, np.uint8)
        self.workspace = page_aligned_zeros(built.workspace_bytes, np.uint8)
        self._weights = page_aligned_zeros(len(built.weights), np.uint8)
        self._weights[:] = np.frombuffer(built.weights, np.uint8)
        self.predict, self.addresses = library.convgen_predict, [*map(address, (pool, self._weights, self.workspace))]
        # The finaliser keeps `pool` until its threads have ended. At exit they may still be at work.
        weakref.finalize(self, lambda: library.convgen_close(ctypes.c_void_p(address(pool)))).atexit = False


class Library:
    """Takes and gives real numbers, channels first. One sample and batches are each built at their first use."""

    def __init__(self, graph: QuantizedGraph, threads: int, instructions: Instructions | None = None) -> None:
        self._graph, self._threads, self._instructions = graph, threads, instructions or native_instructions()
        self._names, self._sizes = [*graph.inputs], {name: each.shape.size for name, each in graph.outputs.items()}
        self._request = struct.Struct("PPPq" + "Pq" * len(self._names) + "P" * len(self._sizes))
        self._loaded: dict[bool, _Loaded] = {}

    def build(self, *, one_sample: bool = False) -> _Loaded:
        if one_sample and self._graph.is_streamed:
            self._loaded[True] = self.build()
        if one_sample not in self._loaded:
            source = for_one_sample if one_sample else for_batches
            self._loaded[one_sample] = _Loaded(source(self._graph, self._instructions, self._threads))
        return self._loaded[one_sample]

    def clear(self) -> None:
        """Starts a streamed graph afresh."""
        for loaded in self._loaded.values():
            loaded.workspace[:] = 0

    def run(self, inputs: Array | Mapping[str, Array]) -> dict[str, Array]:
        """Each output, with a flat row for each sample. Several inputs come by name."""
        given, fields = [], []
        for values in [inputs] if isinstance(inputs, np.ndarray) else map(inputs.__getitem__, self._names):
            is_bytes = values.dtype == _BYTES
            given.append(np.ascontiguousarray(values, _BYTES if is_bytes else _FLOATS))
            fields += [address(given[-1]), is_bytes]
        count, outputs = len(given[0]), {}
        for name, size in self._sizes.items():
            outputs[name] = np.empty((count, size), _FLOATS)
            fields.append(address(outputs[name]))
        loaded = self._loaded.get(count == 1) or self.build(one_sample=count == 1)
        if error := loaded.predict(self._request.pack(*loaded.addresses, count, *fields)):
            raise no_threads(error)
        return outputs

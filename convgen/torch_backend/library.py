"""Builds a segment's module, and runs its programs on PyTorch's threads and tensors."""

import ctypes
import os
import struct
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.units import KernelSource, Source
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.errors import Error
from convgen.graph.module import Module, fingerprint
from convgen.graph.tensor import Tensor
from convgen.runtime.cache import cached_value
from convgen.runtime.cpu_engine import Library, page_aligned_zeros
from convgen.runtime.engine import SAMPLE_TYPES, Array, BuildOptions
from convgen.torch_backend.lowering import Port
from convgen.util.forking import fork_safe_lock

_KERNELS = {
    "copy_weights": "KERNEL void copy_weights(const Weights *all, char *state, int to_state, int thread, int threads)",
    "checksum": "KERNEL uint64_t checksum(const Weights *all, int thread, int threads)",
}
_COMPILE_COST = 60  # of each, in milliseconds
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_HOST, _REQUEST = struct.Struct("PPPqPP"), struct.Struct("PqqPPqPPqPPqPPPq")  # as in entry_points.c

_built_batches: dict[tuple[str, BuildOptions], set[int]] = {}  # by all else that decides a build


def _reusing_a_build(module: Module, options: BuildOptions) -> BuildOptions:
    """A short batch runs on the code for a larger one."""
    batches = _built_batches.setdefault((fingerprint(module), replace(options, batch=0)), set())
    batches.add(batch := min((each for each in batches if each >= options.batch), default=options.batch))
    return replace(options, batch=batch)


def _build(request: BuildRequest) -> ctypes.CDLL:
    toolchain = find_toolchain()
    setup = Setup(toolchain.machine, request.options)

    def source() -> Source:
        from convgen.backends.cpu.library import library_source, plan_library

        plain = library_source(request, plan_library(request, Library(tuple(request.module.graphs)), setup))
        own = (KernelSource(head, render(f"torch_backend/{name}.c"), _COMPILE_COST) for name, head in _KERNELS.items())
        return replace(
            plain,
            helpers=plain.helpers + render("torch_backend/weights.h"),
            kernels=[*plain.kernels, *own],
            programs=plain.programs + render("torch_backend/entry_points.c"),
        )

    return ctypes.CDLL(str(toolchain.build(cached_value((request.key, setup, "torch"), source))))


@cache
def _openmp() -> tuple[int, ...]:
    """The addresses of PyTorch's own OpenMP functions, or zeros if it was built with other threads."""
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, name) for name in _OPENMP):
        return (0,) * len(_OPENMP)
    return tuple(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in _OPENMP)


class State:
    """A pass's memory, with a checksum of the weights that it read."""

    def __init__(self, size: int) -> None:
        self.memory, self._checksum = page_aligned_zeros(size, np.uint8), ctypes.c_uint64()
        self.address, self.checksum_address = self.memory.ctypes.data, ctypes.addressof(self._checksum)


class Program:
    """`read` and `written` list weights, each with its place in the state.

    It leaves a checksum of the `watched` weights with the state. One that `verifies` runs only if they still have it.
    """

    def __init__(
        self,
        runner: "Runner",
        name: str,
        read: Mapping[Port, Tensor],
        written: Mapping[Port, Tensor],
        watched: Sequence[Port] = (),
        verifies: bool = False,
    ) -> None:
        interface = runner.interface
        self._runner, self._number = runner, list(interface.programs).index(name)
        self._type = SAMPLE_TYPES.index(np.dtype(interface.precision))
        lists = read, written, {port: port.tensor for port in watched}
        self._tables = [np.array([self._row(*pair) for pair in each.items()], np.int64) for each in lists]
        self._lists, self._verifies = [(len(table), table.ctypes.data) for table in self._tables], verifies

    def _row(self, port: Port, stored: Tensor) -> tuple[int, ...]:
        """The C `Weight`. A vector counts as one filter."""
        assert port.variable
        axes = port.variable.axes if len(port.variable.axes) > 1 else (1, port.variable.size, 1)
        return self._runner.interface.state[stored].start, *axes, port.layout.is_channels_last

    def __call__(self, state: State, arrays: Mapping[str, torch.Tensor], weights: Sequence[torch.Tensor]) -> bool:
        """Whether it ran. `arrays` has the per-sample inputs and outputs, and `weights` the three lists in turn.

        All tensors have their ports' layouts.
        """
        runner, addresses = self._runner, {name: tensor.data_ptr() for name, tensor in arrays.items()}
        table = [word for name in runner.interface.inputs for word in (addresses.get(name, 0), self._type)]
        outputs_at = len(table)
        table += [addresses.get(name, 0) for name in runner.interface.outputs]
        words = array("Q", table + [tensor.data_ptr() for tensor in weights])
        start, at = words.buffer_info()[0], len(table)
        fields = [state.address, self._number, runner.samples, start, start + words.itemsize * outputs_at]
        for count, rows in self._lists:
            fields += count, rows, start + words.itemsize * at
            at += count
        return runner.call(_REQUEST.pack(*fields, state.checksum_address, self._verifies))


class Runner:
    """A built module with its workspace. Each pass that awaits its backward pass has a state of its own."""

    def __init__(self, module: Module, options: BuildOptions, constants: Mapping[Tensor, Array]) -> None:
        request = BuildRequest(module, _reusing_a_build(module, options))
        self.interface, self.samples, self._constants = request.interface, options.batch, constants
        library = _build(request)
        host_bytes, self._state_bytes, workspace_bytes = (ctypes.c_int64 * 3).in_dll(library, "convgen_host_sizes")
        # Inference keeps its packed weights for as long as PyTorch's stay the same.
        is_inference = list(module.graphs) == ["forward"] and not module.graphs["forward"].writes
        sizes = host_bytes, workspace_bytes, self._state_bytes * is_inference
        memory = host, workspace, last_weights = [page_aligned_zeros(size, np.uint8) for size in sizes]
        pointers = workspace.ctypes.data, last_weights.ctypes.data if is_inference else 0
        _HOST.pack_into(host.data, 0, *_openmp(), options.threads, *pointers)
        self._host, self._function = ctypes.c_void_p(host.ctypes.data), library.convgen_call
        # The finaliser keeps the memory until any threads have ended. At exit they may still be at work.
        weakref.finalize(
            self, lambda: library.convgen_close_host(ctypes.c_void_p(memory[0].ctypes.data))
        ).atexit = False
        self.lock = fork_safe_lock()
        self.free_states: list[State] = []

    def take_state(self) -> State:
        if self.free_states:
            return self.free_states.pop()
        state = State(self._state_bytes)
        for tensor, values in self._constants.items():
            if view := self.interface.state.get(tensor):
                state.memory[view.start : view.stop] = view.encode(values)
        return state

    def weight(self, state: State, port: Port) -> torch.Tensor:
        """A copy, in PyTorch's order."""
        assert port.variable
        view = self.interface.state[port.tensor]
        stored = view.decode(state.memory[view.start : view.stop])[: port.variable.size]
        return torch.from_numpy(port.variable.from_stored(stored))

    def call(self, request: bytes) -> bool:
        if (error := self._function(self._host, request)) > 0:
            raise Error(f"cannot start the threads: {os.strerror(error)}. Ask for fewer.")
        return not error

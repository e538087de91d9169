"""Runs the libraries that are built from generated C."""

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from convgen.errors import Error
from convgen.runtime.engine import SAMPLE_TYPES, Array, Samples, Windows
from convgen.runtime.interface import Interface, ProgramInterface
from convgen.util.arithmetic import ceil_div
from convgen.util.forking import fork_safe_lock
from convgen.util.system import installed_memory

_PAGE = 4096
_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(SAMPLE_TYPES)}
_IN_PLACE = len(SAMPLE_TYPES)  # see templates/backends/cpu/batch.h
_NO_BYTES = ctypes.c_char * 0
# C types. ctypes passes bytes several times as fast as it converts numbers.
_INPUT_ARRAY, _ADDRESS, _STEPS = struct.Struct("Pi0P"), struct.Struct("P"), struct.Struct("PPll")
_NO_INPUT = _INPUT_ARRAY.pack(0, 0)


class Library(NamedTuple):
    """Programs that are built together, at the first use of any."""

    programs: tuple[str, ...]
    one_sample: bool = False  # planned for a batch of one


@dataclass(slots=True)
class _HeldArrays:
    arrays: dict[str, Array | Windows]
    table: bytes  # the C array of `InputArray`, which points into `arrays`
    count: int

    def __len__(self) -> int:
        return self.count


class _ThreadPool:
    """Threads and a workspace, which libraries that are built for the same batch share."""

    def __init__(self, batch: int) -> None:
        self._batch, self._workspace = batch, np.zeros(0, np.uint8)
        self._models: dict[int, int] = {}  # the address of a C `Model` for each number of threads
        self.last_step: ProgramInterface | None = None  # the workspace still holds the weights that it packed

    def reserve(self, library: ctypes.CDLL, state: Array) -> None:
        """This may move the workspace, so every library must then be attached again."""
        if (size := _constant(library, "workspace_bytes")) > self._workspace.size:
            _refuse_beyond_memory(state.size + size, self._batch)
            self._workspace, self.last_step = page_aligned_zeros(size, np.uint8), None

    def attach(self, library: ctypes.CDLL, state: Array) -> None:
        pointers = self.model(library), address(state), address(self._workspace)
        library.convgen_open(*map(ctypes.c_void_p, pointers))

    def model(self, library: ctypes.CDLL) -> int:
        if (threads := _constant(library, "threads")) not in self._models:
            model = page_aligned_zeros(_constant(library, "model_bytes"), np.uint8)
            self._models[threads] = address(model)
            # The finaliser keeps `model` until its threads have ended. At exit they may still be at work.
            weakref.finalize(self, lambda: library.convgen_close(ctypes.c_void_p(address(model)))).atexit = False
        return self._models[threads]


class _Call(NamedTuple):
    """All that a sequence of programs needs for a call, worked out once."""

    function: Callable[..., int]
    sequence: bytes  # the C `Sequence`
    interface: ProgramInterface
    pool: _ThreadPool


class CpuEngine:
    """See `Engine`. Training, inference and inference on one sample are libraries of their own."""

    def __init__(self, build: Callable[[Library], Path], interface: Interface, slack: int, description: str) -> None:
        """`slack` bytes follow the state, for vectors that start inside it."""
        self.interface, self.description, self._build = interface, description, build
        self._real = np.dtype(interface.precision)
        _refuse_beyond_memory(interface.state_bytes, interface.batch)
        self._state = page_aligned_zeros(interface.state_bytes + slack, np.uint8)
        self._pools = _ThreadPool(interface.batch), _ThreadPool(1)  # indexed by `Library.one_sample`
        self._libraries: dict[Library, ctypes.CDLL] = {}
        self._calls: dict[tuple[tuple[str, ...], bool], _Call] = {}
        self._writing = fork_safe_lock(delays_fork=True)  # a forked child gets the state after a whole call

    def build_ahead(self) -> None:
        for name in self.interface.programs:
            self._load(self._library_for((name,), one_sample=False))

    def read(self, tensor: Hashable) -> Array:
        view = self.interface.state[tensor]
        return view.decode(self._state[view.start : view.stop].copy())

    def write(self, tensor: Hashable, values: Array) -> None:
        view = self.interface.state[tensor]
        raw = view.encode(values)
        self._pools[0].last_step = self._pools[1].last_step = None
        self._state[view.start : view.stop][: raw.size] = raw

    def hold(self, arrays: Mapping[str, Array | Windows]) -> Samples:
        table, kept = b"", {**arrays}
        for name in self.interface.inputs:
            if (array := arrays.get(name)) is None:
                table += _NO_INPUT
            elif isinstance(array, Windows):
                readings = array.readings
                addresses = kept[f"{name} addresses"] = (address(readings) + array.starts * readings.strides[0]).astype(
                    np.uintp
                )
                table += _INPUT_ARRAY.pack(address(addresses), _IN_PLACE + _TYPE_NUMBERS[readings.dtype])
            else:
                table += _INPUT_ARRAY.pack(address(array), _TYPE_NUMBERS[array.dtype])
        return _HeldArrays(kept, table, len(next(iter(arrays.values()), ())))

    def run(
        self,
        programs: tuple[str, ...],
        samples: Samples | None = None,
        step_inputs: Array | None = None,
        order: Array | None = None,
    ) -> dict[str, Array]:
        batch, held = self.interface.batch, self.hold({}) if samples is None else samples
        assert isinstance(held, _HeldArrays)
        count = len(order) if order is not None else batch if samples is None else held.count
        function, sequence, step, pool = self._calls.get((programs, count == 1)) or self._bind(programs, count == 1)
        for name in step.inputs:
            assert name in held.arrays, f"{programs} need the inputs {step.inputs}"

        outputs, table, rows_at = {}, b"", 0
        if step.step_outputs.width:
            rows = np.empty((ceil_div(count, batch), step.step_outputs.width), self._real)
            outputs, rows_at = step.step_outputs.unpack(rows), address(rows)
        if step.sample_outputs:
            for name in self.interface.outputs:
                if size := step.sample_outputs.get(name):
                    outputs[name] = np.empty((count, size), self._real)
                table += _ADDRESS.pack(address(outputs[name]) if size else 0)
        steps = _STEPS.pack(rows_at, 0 if order is None else address(order), count, pool.last_step is step)
        given = None if step_inputs is None else step_inputs.tobytes()
        if step.writes_state:
            self._pools[0].last_step = self._pools[1].last_step = None
            with self._writing:
                error = function(sequence, held.table, table, given, steps)
        else:
            pool.last_step = None
            error = function(sequence, held.table, table, given, steps)
            pool.last_step = step if count and not error else None
        if error:
            raise no_threads(error)
        return outputs

    def _library_for(self, programs: tuple[str, ...], one_sample: bool) -> Library:
        """All programs of the same mode. One sample has a library of its own where it has outputs of its own."""
        known = self.interface.programs
        per_sample = tuple(name for name, each in known.items() if each.sample_outputs and not each.training)
        if one_sample and self.interface.batch > 1 and set(programs).issubset(per_sample):
            return Library(per_sample, one_sample=True)
        modes = {known[name].training for name in programs}
        return Library(tuple(name for name, each in known.items() if each.training in modes))

    def _bind(self, programs: tuple[str, ...], one_sample: bool) -> _Call:
        step, library = self.interface.of(programs), self._library_for(programs, one_sample)
        loaded, pool, row = self._load(library), self._pools[library.one_sample], step.step_outputs
        model, numbers = pool.model(loaded), map(library.programs.index, programs)
        sequence = struct.pack(f"P{3 + len(programs)}q", model, row.start, row.width, len(programs), *numbers)
        return self._calls.setdefault((programs, one_sample), _Call(loaded.convgen_run, sequence, step, pool))

    def _load(self, library: Library) -> ctypes.CDLL:
        if library not in self._libraries:
            loaded = open_library(self._build(library))
            self._pools[library.one_sample].reserve(loaded, self._state)
            if (size := _constant(loaded, "state_bytes")) > self._state.size:  # its tiles read past a state tensor
                smaller, self._state = self._state, page_aligned_zeros(size, np.uint8)
                self._state[: smaller.size] = smaller
            for other, each in (self._libraries | {library: loaded}).items():
                self._pools[other.one_sample].attach(each, self._state)
            self._libraries[library] = loaded
        return self._libraries[library]


def page_aligned_zeros(size: int, dtype: DTypeLike) -> Array:
    length = size * np.dtype(dtype).itemsize
    raw = np.zeros(length + _PAGE, np.uint8)
    start = -address(raw) % _PAGE
    return raw[start : start + length].view(dtype)


def address(array: Array) -> int:
    """The buffer protocol takes a third of the time of `array.ctypes`, but ctypes needs a writeable buffer."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array)) if array.flags.writeable else array.ctypes.data  # type: ignore[arg-type]


def no_threads(error_number: int) -> Error:
    return Error(f"cannot start the threads: {os.strerror(error_number)}. Ask for fewer.")


def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"cannot load the compiled network: {error}. CONVGEN_CACHE names another folder.") from error


def _constant(library: ctypes.CDLL, name: str) -> int:
    return ctypes.c_int64.in_dll(library, f"convgen_{name}").value


def _refuse_beyond_memory(needed: int, batch: int) -> None:
    installed = installed_memory()
    if needed > installed:
        raise Error(
            f"with a batch of {batch} this network needs {needed / 2**30:,.1f} GiB of memory, and this machine has"
            f" {installed / 2**30:,.1f} GiB. Use a smaller batch, input or network."
        )

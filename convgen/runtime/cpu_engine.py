"""Runs a library that was built from generated C."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from convgen.errors import Error
from convgen.runtime.engine import SAMPLE_TYPES, Array, BuildOptions, Samples

_PAGE = 4096
_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(SAMPLE_TYPES)}
_POINTER, _LONG = ctypes.c_void_p, ctypes.c_long
_NO_BYTES = ctypes.c_char * 0
_SIGNATURES = {
    "open": [_POINTER] * 3,
    "close": [_POINTER],
    "predict": [_POINTER, _POINTER, _POINTER, ctypes.c_int],
    "evaluate": [_POINTER, _POINTER, _POINTER, ctypes.c_int],
    "gradients": [_POINTER] * 4,
    "update": [_POINTER] * 2,
    "run": [_POINTER, _POINTER, _POINTER, _LONG, _POINTER, _POINTER],
}


class _Held(ctypes.Structure):
    """The C `Samples`. It keeps its arrays alive."""

    _fields_ = (
        ("inputs", _POINTER),
        ("input_type", ctypes.c_int),
        ("targets", _POINTER),
        ("target_type", ctypes.c_int),
        ("count", _LONG),
    )
    arrays: tuple[Array, Array]

    def __len__(self) -> int:
        return int(self.count)


def _address(array: Array) -> int:
    """Through the buffer protocol where that is open to us: NumPy's own way takes three times as long."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array.data)) if array.flags.writeable else array.ctypes.data


def page_aligned_zeros(size: int, dtype: DTypeLike) -> Array:
    length = size * np.dtype(dtype).itemsize
    raw = np.zeros(length + _PAGE, np.uint8)
    start = -_address(raw) % _PAGE
    return raw[start : start + length].view(dtype)


def _refuse_beyond_memory(needed: int, batch: int) -> None:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise Error(
            f"with a batch of {batch} this network needs {needed / 2**30:,.1f} GiB of memory, and this machine has"
            f" {installed / 2**30:,.1f} GiB. Use a smaller batch, input or network."
        )


class _Library:
    """A loaded library with its threads and workspace. Several may work on one state."""

    def __init__(self, path: Path, options: BuildOptions, state: Array | None = None) -> None:
        try:
            self.c = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(f"cannot load the compiled network: {error}. CONVGEN_CACHE names another folder.") from error
        for name, signature in _SIGNATURES.items():
            getattr(self.c, f"convgen_{name}").argtypes = signature
        state_size, workspace_size, model_bytes, self.metrics = (
            _LONG.in_dll(self.c, f"convgen_{name}").value
            for name in ("state_size", "workspace_size", "model_bytes", "metrics")
        )
        real = np.dtype(options.precision)
        _refuse_beyond_memory((state_size + workspace_size) * real.itemsize, options.batch)
        self.state = page_aligned_zeros(state_size, real) if state is None else state
        workspace = page_aligned_zeros(workspace_size, real)
        model = page_aligned_zeros(model_bytes, np.uint8)
        self.model = _address(model)
        self.prepared_for = ""  # the program whose packed weights the workspace holds
        self.c.convgen_open(self.model, _address(self.state), _address(workspace))
        # The finaliser holds the memory until the threads that use it have ended. At exit they may still be at work.
        close = self.c.convgen_close
        weakref.finalize(self, lambda *memory: close(_address(memory[0])), model, self.state, workspace).atexit = False

    def infer(self, program: str, samples: Samples, results: Array) -> Array:
        if results.size:
            again, self.prepared_for = self.prepared_for == program, ""
            _check(getattr(self.c, program)(self.model, _pointer(samples), _address(results), again))
            self.prepared_for = program
        return results


class CpuEngine:
    """See `Engine`. `build_single` gives a library that predicts one sample at a time."""

    def __init__(
        self, library: Path, build_single: Callable[[], Path], options: BuildOptions, output_size: int, description: str
    ) -> None:
        self.description = description
        self._options, self._output_size, self._real = options, output_size, np.dtype(options.precision)
        self._main = _Library(library, options)
        self._state = self._main.state
        self._build_single = build_single
        self._single: _Library | None = None

    def read(self, span: slice) -> Array:
        return self._state[span].copy()

    def write(self, start: int, values: Array) -> None:
        self._forget_preparation()
        self._state[start : start + values.size] = values

    def hold(self, inputs: Array, targets: Array | None = None) -> Samples:
        targets = inputs if targets is None else targets
        held = _Held(
            _address(inputs), _TYPE_NUMBERS[inputs.dtype], _address(targets), _TYPE_NUMBERS[targets.dtype], len(inputs)
        )
        held.arrays = inputs, targets
        return held

    def predict(self, samples: Samples) -> Array:
        library = self._main
        if len(samples) == 1 and self._options.batch > 1:
            library = self._single = self._single or _Library(self._build_single(), self._options, self._state)
        return library.infer("convgen_predict", samples, np.empty((len(samples), self._output_size), self._real))

    def evaluate(self, samples: Samples) -> Array:
        return self._main.infer("convgen_evaluate", samples, self._metric_rows(len(samples)))

    def gradients(self, samples: Samples, controls: Array) -> Array:
        main, metrics = self._main, self._metric_rows(1)
        main.prepared_for = ""
        _check(main.c.convgen_gradients(main.model, _pointer(samples), _address(controls), _address(metrics)))
        return metrics.ravel()

    def update(self, controls: Array) -> None:
        self._forget_preparation()
        _check(self._main.c.convgen_update(self._main.model, _address(controls)))

    def run(self, samples: Samples, order: Array | None, controls: Array) -> Array:
        count, numbers = (len(samples), None) if order is None else (len(order), _address(order))
        main, metrics = self._main, self._metric_rows(count)
        self._forget_preparation()
        if count:
            _check(
                main.c.convgen_run(main.model, _pointer(samples), numbers, count, _address(controls), _address(metrics))
            )
        return metrics

    def _forget_preparation(self) -> None:
        self._main.prepared_for = ""
        if self._single:
            self._single.prepared_for = ""

    def _metric_rows(self, samples: int) -> Array:
        return np.empty((-(-samples // self._options.batch), self._main.metrics), self._real)


def _pointer(samples: Samples) -> int:
    assert isinstance(samples, _Held)
    return ctypes.addressof(samples)


def _check(error: int) -> None:
    if error:
        raise Error(f"cannot start the threads: {os.strerror(error)}. Ask for fewer.")

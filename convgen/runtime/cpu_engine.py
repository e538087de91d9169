"""Runs a library that was built from generated C."""

from __future__ import annotations

import ctypes
import os
import weakref
from pathlib import Path

import numpy as np

from convgen.errors import Error
from convgen.runtime.engine import SAMPLE_TYPES, Array, BuildOptions, Samples

_PAGE = 4096
_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(SAMPLE_TYPES)}
_POINTER, _LONG = ctypes.c_void_p, ctypes.c_long
_SIGNATURES = {
    "open": [_POINTER] * 3,
    "close": [_POINTER],
    "predict": [_POINTER] * 3,
    "evaluate": [_POINTER] * 3,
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
    return array.ctypes.data


def _page_aligned_zeros(size: int, dtype: np.dtype[np.generic]) -> Array:
    raw = np.zeros(size * dtype.itemsize + _PAGE, np.uint8)
    start = -_address(raw) % _PAGE
    return raw[start : start + size * dtype.itemsize].view(dtype)


def _refuse_beyond_memory(needed: int, batch: int) -> None:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise Error(
            f"with a batch of {batch} this network needs {needed / 2**30:,.1f} GiB of memory, and this machine has"
            f" {installed / 2**30:,.1f} GiB. Use a smaller batch, input or network."
        )


class CpuEngine:
    """See `Engine`."""

    def __init__(self, library: Path, options: BuildOptions, output_size: int, description: str) -> None:
        self.description = description
        self._batch, self._output_size, self._real = options.batch, output_size, np.dtype(options.precision)
        try:
            self._library = ctypes.CDLL(str(library))
        except OSError as error:
            raise Error(f"cannot load the compiled network: {error}. CONVGEN_CACHE names another folder.") from error
        for name, signature in _SIGNATURES.items():
            getattr(self._library, f"convgen_{name}").argtypes = signature
        state_size, workspace_size, model_bytes, self._metrics = (
            _LONG.in_dll(self._library, f"convgen_{name}").value
            for name in ("state_size", "workspace_size", "model_bytes", "metrics")
        )
        _refuse_beyond_memory((state_size + workspace_size) * self._real.itemsize, options.batch)
        self._state = _page_aligned_zeros(state_size, self._real)
        workspace = _page_aligned_zeros(workspace_size, self._real)
        model = _page_aligned_zeros(model_bytes, np.dtype(np.uint8))
        self._model = _address(model)
        self._library.convgen_open(self._model, _address(self._state), _address(workspace))
        # The finaliser holds the memory until the threads that use it have ended. At exit they may still be at work.
        close = self._library.convgen_close
        weakref.finalize(self, lambda *memory: close(_address(memory[0])), model, self._state, workspace).atexit = False

    def read(self, span: slice) -> Array:
        return self._state[span].copy()

    def write(self, start: int, values: Array) -> None:
        self._state[start : start + values.size] = values

    def hold(self, inputs: Array, targets: Array | None = None) -> Samples:
        targets = inputs if targets is None else targets
        held = _Held(
            _address(inputs), _TYPE_NUMBERS[inputs.dtype], _address(targets), _TYPE_NUMBERS[targets.dtype], len(inputs)
        )
        held.arrays = inputs, targets
        return held

    def predict(self, samples: Samples) -> Array:
        results = np.empty((len(samples), self._output_size), self._real)
        if len(samples):
            _check(self._library.convgen_predict(self._model, _pointer(samples), _address(results)))
        return results

    def evaluate(self, samples: Samples) -> Array:
        metrics = self._metric_rows(len(samples))
        if len(samples):
            _check(self._library.convgen_evaluate(self._model, _pointer(samples), _address(metrics)))
        return metrics

    def gradients(self, samples: Samples, controls: Array) -> Array:
        metrics = np.empty(self._metrics, self._real)
        _check(self._library.convgen_gradients(self._model, _pointer(samples), _address(controls), _address(metrics)))
        return metrics

    def update(self, controls: Array) -> None:
        _check(self._library.convgen_update(self._model, _address(controls)))

    def run(self, samples: Samples, order: Array | None, controls: Array) -> Array:
        count, numbers = (len(samples), None) if order is None else (len(order), _address(order))
        metrics = self._metric_rows(count)
        if count:
            run = self._library.convgen_run
            _check(run(self._model, _pointer(samples), numbers, count, _address(controls), _address(metrics)))
        return metrics

    def _metric_rows(self, samples: int) -> Array:
        return np.empty((-(-samples // self._batch), self._metrics), self._real)


def _pointer(samples: Samples) -> int:
    assert isinstance(samples, _Held)
    return ctypes.addressof(samples)


def _check(error: int) -> None:
    if error:
        raise Error(f"cannot start the threads: {os.strerror(error)}. Ask for fewer.")

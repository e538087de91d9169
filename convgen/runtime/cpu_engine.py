"""Runs the libraries that are built from generated C."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from convgen.errors import Error
from convgen.runtime.engine import SAMPLE_TYPES, Array, BuildOptions, Samples
from convgen.util.forking import fork_safe_lock

# Each is a library of its own, built at its first use. "single" predicts one sample.
Part: TypeAlias = Literal["training", "inference", "single"]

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


class _ThreadPool:
    """Threads and a workspace. Libraries that are built for the same threads take turns with them."""

    def __init__(self, state: Array, batch: int) -> None:
        self._state, self._batch, self._workspace = state, batch, np.zeros(0, np.uint8)
        self.model = self.metrics = 0
        self.prepared_for = ""  # the program whose packed weights the workspace holds

    def load(self, path: Path) -> ctypes.CDLL:
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(f"cannot load the compiled network: {error}. CONVGEN_CACHE names another folder.") from error
        for name, signature in _SIGNATURES.items():
            getattr(library, f"convgen_{name}").argtypes = signature
        if (size := _constant(library, "workspace_size")) > self._workspace.size:
            _refuse_beyond_memory(self._state.nbytes + size, self._batch)
            self._workspace, self.prepared_for = page_aligned_zeros(size, np.uint8), ""
        if not self.model:
            model = page_aligned_zeros(_constant(library, "model_bytes"), np.uint8)
            self.model, self.metrics = _address(model), _constant(library, "metrics")
            # The finaliser holds the pool until its threads have ended. At exit they may still be at work.
            weakref.finalize(self, lambda: library.convgen_close(_address(model))).atexit = False
        library.convgen_open(self.model, _address(self._state), _address(self._workspace))
        return library

    def infer(self, library: ctypes.CDLL, program: str, samples: Samples, results: Array) -> Array:
        if results.size:
            again, self.prepared_for = self.prepared_for == program, ""
            _check(getattr(library, program)(self.model, _pointer(samples), _address(results), again))
            self.prepared_for = program
        return results


class CpuEngine:
    """See `Engine`."""

    def __init__(
        self, build: Callable[[Part], Path], options: BuildOptions, state_size: int, output_size: int, description: str
    ) -> None:
        self.description = description
        self._build, self._batch, self._output_size = build, options.batch, output_size
        self._real = np.dtype(options.precision)
        _refuse_beyond_memory(state_size * self._real.itemsize, options.batch)
        self._state = page_aligned_zeros(state_size, self._real)
        self._pool, self._single_pool = _ThreadPool(self._state, options.batch), _ThreadPool(self._state, 1)
        self._updating = fork_safe_lock(delays_fork=True)  # a forked child gets the weights of a whole step

    def build_ahead(self) -> None:
        _ = self._training, self._inference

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
        results = np.empty((len(samples), self._output_size), self._real)
        if len(samples) == 1 and self._batch > 1:
            return self._single_pool.infer(self._single, "convgen_predict", samples, results)
        return self._pool.infer(self._inference, "convgen_predict", samples, results)

    def evaluate(self, samples: Samples) -> Array:
        return self._pool.infer(self._inference, "convgen_evaluate", samples, self._metric_rows(len(samples)))

    def gradients(self, samples: Samples, controls: Array) -> Array:
        library, metrics = self._training, self._metric_rows(1)
        self._pool.prepared_for = ""
        _check(library.convgen_gradients(self._pool.model, _pointer(samples), _address(controls), _address(metrics)))
        return metrics.ravel()

    def update(self, controls: Array) -> None:
        library = self._training
        self._forget_preparation()
        with self._updating:
            _check(library.convgen_update(self._pool.model, _address(controls)))

    def run(self, samples: Samples, order: Array | None, controls: Array) -> Array:
        count, numbers = (len(samples), None) if order is None else (len(order), _address(order))
        run, metrics = self._training.convgen_run, self._metric_rows(count)
        self._forget_preparation()
        if count:
            with self._updating:
                _check(run(self._pool.model, _pointer(samples), numbers, count, _address(controls), _address(metrics)))
        return metrics

    @cached_property
    def _training(self) -> ctypes.CDLL:
        return self._pool.load(self._build("training"))

    @cached_property
    def _inference(self) -> ctypes.CDLL:
        return self._pool.load(self._build("inference"))

    @cached_property
    def _single(self) -> ctypes.CDLL:
        return self._single_pool.load(self._build("single"))

    def _forget_preparation(self) -> None:
        self._pool.prepared_for = self._single_pool.prepared_for = ""

    def _metric_rows(self, samples: int) -> Array:
        return np.empty((-(-samples // self._batch), self._pool.metrics), self._real)


def _constant(library: ctypes.CDLL, name: str) -> int:
    return _LONG.in_dll(library, f"convgen_{name}").value


def _pointer(samples: Samples) -> int:
    assert isinstance(samples, _Held)
    return ctypes.addressof(samples)


def _check(error: int) -> None:
    if error:
        raise Error(f"cannot start the threads: {os.strerror(error)}. Ask for fewer.")

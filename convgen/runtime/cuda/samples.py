"""Samples where kernels can read them: all on the GPU, or passing through a ring of buffers there."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from convgen.runtime.cuda.memory import allocate, pinned, upload
from convgen.runtime.engine import Array

_SLOTS = 3  # one is filled by the host while one is copied and one is read
_SLOT_BYTES = 1 << 21  # or a batch. Steps wait for the first slot of a call, so it is small.


class Resident:
    """`on_device` has each array by name, in the type that it came in."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._count = max(map(len, arrays.values()), default=0)
        self.on_device = {name: upload(array) for name, array in arrays.items()}

    def __len__(self) -> int:
        return self._count

    def device_rows(self, order: Array) -> Array:
        """The row of `on_device` that each of these samples will have when its step runs."""
        return order

    def deliver(self, order: Array, stream: Any) -> Iterator[int]:
        """Yields how many more samples are ready for `stream`. The caller must queue their steps at once."""
        yield len(order)


class Streamed:
    """Like `Resident`. The arrays may be memory maps of any size: only the samples of a few steps are ever copied."""

    def __init__(self, arrays: Mapping[str, Array], batch: int) -> None:
        cuda = import_module("cupy").cuda
        self._arrays = list(arrays.values())
        self._slot = batch * max(1, _SLOT_BYTES // (batch * sum(array[:1].nbytes for array in self._arrays)))
        shapes = [((_SLOTS * self._slot, *array.shape[1:]), array.dtype) for array in self._arrays]
        self.on_device = {name: allocate(*shape) for name, shape in zip(arrays, shapes, strict=True)}
        self._on_host = [pinned(*shape) for shape in shapes]
        self._copier = cuda.Stream(non_blocking=True)
        self._copied = [cuda.Event(disable_timing=True) for _ in range(_SLOTS)]
        self._used = [cuda.Event(disable_timing=True) for _ in range(_SLOTS)]

    def __len__(self) -> int:
        return len(self._arrays[0])

    def device_rows(self, order: Array) -> Array:
        return np.arange(len(order)) % (_SLOTS * self._slot)

    def deliver(self, order: Array, stream: Any) -> Iterator[int]:
        for event in self._used:  # copies must wait for all earlier work, even that of an interrupted call
            event.record(stream)
        for start in range(0, len(order), self._slot):
            numbers, slot = order[start : start + self._slot], start // self._slot % _SLOTS
            span = slice(slot * self._slot, slot * self._slot + len(numbers))
            self._copied[slot].synchronize()
            self._copier.wait_event(self._used[slot])
            for array, on_host, on_device in zip(self._arrays, self._on_host, self.on_device.values(), strict=True):
                np.take(array, numbers, axis=0, out=on_host[span], mode="clip")  # other modes copy twice
                on_device[span].set(on_host[span], self._copier)
            self._copied[slot].record(self._copier)
            stream.wait_event(self._copied[slot])
            yield len(numbers)
            self._used[slot].record(stream)

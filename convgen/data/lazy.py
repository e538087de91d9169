"""Samples that are made only when some are taken, such as the overlapping windows of a log."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, cast

import numpy as np

from convgen.runtime.engine import Array, Windows


class LazySamples:
    """Stands in for a read-only array. Indexing its first axis gives real arrays, as for one that is mapped."""

    def __init__(self, count: int, take: Callable[[Array], Array], windows: Windows | None) -> None:
        """`take` gives the samples with some numbers. There is at least one. `windows` may say where they lie."""
        self._windows = windows
        self._take, first = take, take(np.zeros(1, np.int64))
        self.shape, self.dtype = (count, *first.shape[1:]), first.dtype
        self.ndim, self.size, self.itemsize = first.ndim, prod(self.shape), first.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        which, *within = index if isinstance(index, tuple) else (index,)
        rows = np.arange(*which.indices(len(self))) if isinstance(which, slice) else np.asarray(which)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        samples = np.ascontiguousarray(self._take(rows.ravel())) if rows.size else np.empty((0, *self.shape[1:]))
        return samples.astype(self.dtype, copy=False)[(slice(None) if rows.ndim else 0, *within)]

    def __array__(self, dtype: Any = None, copy: object = None) -> Array:
        return np.asarray(self[:], dtype)

    def in_place(self, rows: Array) -> Array:
        """Those samples for a CPU's engine alone, with no copy if it can read them where they lie."""
        return cast(Array, replace(self._windows, starts=self._windows.starts[rows]) if self._windows else self[rows])

    def changed(self, change: Callable[[Array], Array]) -> Array:
        """`change` takes a block of samples, and treats each by itself."""
        return lazy_samples(len(self), lambda rows: change(self._take(rows)))

    def reshape(self, _count: int, *shape: int) -> Array:
        if shape == self.shape[1:]:
            return cast(Array, self)
        return self.changed(lambda block: block.reshape(len(block), *shape))


def lazy_samples(count: int, take: Callable[[Array], Array], windows: Windows | None = None) -> Array:
    return cast(Array, LazySamples(count, take, windows))


def as_lazy(samples: object) -> LazySamples | None:
    return samples if isinstance(samples, LazySamples) else None

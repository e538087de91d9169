"""Allocates on the GPU and in pinned host memory, and says so clearly when there is too little."""

from importlib import import_module
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from convgen.errors import Error
from convgen.runtime.engine import Array

DeviceArray: TypeAlias = Any  # a cupy.ndarray

_SMALL_BYTES = 1 << 24  # not worth asking the driver about
_SPARE = 0.1  # of the GPU's memory, which samples leave for kernels, graphs and other samples


def allocate(
    shape: tuple[int, ...], dtype: DTypeLike, what: str = "a batch", remedy: str = "a smaller batch"
) -> DeviceArray:
    cupy = import_module("cupy")
    try:
        return cupy.empty(shape, dtype)
    except MemoryError:
        free, total = cupy.cuda.Device().mem_info
        needed = prod(shape) * np.dtype(dtype).itemsize
        sizes = f"{needed / 1e6:,.0f} MB needed, {free / 1e6:,.0f} of {total / 1e6:,.0f} MB free"
        raise Error(f"too little GPU memory for {what}: {sizes}. Use {remedy}, or the cpu target.") from None


def upload(array: Array) -> DeviceArray:
    """Keep a contiguous `array` as it is until the stream has been waited for: CUDA may read it as late as that."""
    copy = allocate(array.shape, array.dtype)
    copy.set(array)
    return copy


def pinned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Host memory that the GPU can copy to and from while the host does something else."""
    memory = import_module("cupy").cuda.alloc_pinned_memory(prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype, prod(shape)).reshape(shape)


def has_room(size: int) -> bool:
    """Whether so many bytes of samples fit on the GPU."""
    if size <= _SMALL_BYTES:
        return True
    cupy = import_module("cupy")
    free, total = cupy.cuda.Device().mem_info
    return bool(size + _SPARE * total <= free + cupy.get_default_memory_pool().free_bytes())

"""Keeps large arrays in files, so that the heap does not grow with the data."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from convgen.data.arrays import as_numbers, blocks
from convgen.errors import Error
from convgen.runtime.cache import cache_folder
from convgen.runtime.engine import SAMPLE_TYPES, Array
from convgen.util.progress import bar

SMALL = 1 << 23  # bytes: an array up to this size stays in memory
_PIECE = 1 << 18


def is_small(length: int) -> bool:
    return length <= SMALL


def data_folder() -> Path:
    """The data cache. The system's temporary folder is avoided, as it may be a RAM disk."""
    folder = cache_folder() / "data"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = cache_folder()
        raise Error(f"cannot use the data cache in {place}: {error}. CONVGEN_CACHE names another folder") from error


def memory_map(file: IO[bytes], start: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A read-only array, which outlives the open file. Raises EOFError if the file is too short."""
    view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if start + prod(shape) * np.dtype(dtype).itemsize > len(view):
        raise EOFError
    return np.frombuffer(view, dtype, prod(shape), start).reshape(shape)


def read_blocks(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Iterator[Array]:
    """An array's elements in turn, a few at a time. Raises EOFError if the stream ends first."""
    count, step = prod(shape), max(1, _PIECE // dtype.itemsize)
    for start in range(0, count, step):
        length = min(step, count - start) * dtype.itemsize
        if len(content := stream.read(length)) < length:
            raise EOFError
        yield np.frombuffer(content, dtype)


def concatenate_blocks(parts: Iterable[Array], length: int | None = None) -> Array:
    """One or more arrays, end to end. A large result lies in a file that vanishes with it. `length` is for a bar."""
    held, size, rest = [], 0, iter(parts)
    for part in rest:
        held.append(part)
        if not is_small(size := size + part.nbytes):
            break
    else:
        return np.concatenate(held, out=np.empty((sum(map(len, held)), *held[0].shape[1:]), held[0].dtype))
    with cache_errors():
        file, count = TemporaryFile(dir=data_folder(), buffering=0), 0  # noqa: SIM115
    with file, bar("preparing the data", length, "") as progress:
        for part in chain(held, rest):
            write(file, part)
            count += len(part)
            progress.update(len(part))
        return memory_map(file, 0, (count, *held[0].shape[1:]), held[0].dtype)


def write(file: IO[bytes], values: Array) -> None:
    """Writes to an unbuffered file. A write through a memory map would crash on a full disk."""
    rest = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    with cache_errors():
        while len(rest):
            rest = rest[file.write(rest.data) :]


def map_blocks(samples: Array, change: Callable[[Array], Array]) -> Array:
    return concatenate_blocks(map(change, blocks(samples)), len(samples))


def as_sample_array(samples: Array, what: str) -> Array:
    """`as_numbers` for an array of any size."""
    if samples.dtype in SAMPLE_TYPES and samples.flags.c_contiguous and samples.flags.aligned:
        return samples
    return map_blocks(samples, lambda block: as_numbers(block, what))

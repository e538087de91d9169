"""Keeps large arrays in files of the data cache, so that the heap does not grow with the data.

Arrays that were slow to make from a user's files stay there as an entry, for as long as those files stay the same.
An entry is one file: its arrays, a JSON index with their checksums, and the index's length and checksum. It appears in
one rename. The entry that the same source had before it changed is then removed, but whoever still maps it keeps it.
The two have different names, as Windows can neither replace nor remove a file that is mapped.
"""

import hashlib
import json
import mmap
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, TypeAlias

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import DTypeLike

from convgen.data.arrays import as_numbers, blocks, checksum
from convgen.data.lazy import as_lazy
from convgen.errors import Error
from convgen.runtime.cache import cache_folder
from convgen.runtime.engine import SAMPLE_TYPES, Array
from convgen.util.files import DRAFT_PREFIX, atomic_file
from convgen.util.progress import bar, note

Entry: TypeAlias = dict[str, Array]
Contents: TypeAlias = Iterable[tuple[str, Array]]  # a name that comes several times in a row has its array in pieces

_VERSION = 7  # of the layout, and of all that readers do to the data before they store it
_UNUSED_SECONDS = 30 * 24 * 3600
_ALIGNMENT = 64
_TRAILER = struct.Struct("<II")
SMALL = 1 << 23  # bytes: an array up to this size stays in memory
_PIECE = 1 << 18


def file_signatures(paths: Sequence[str]) -> Array:
    """A row for each file that changes when the file does. Unlike the time of writing, `ctime` cannot be set back.

    On Windows, `ctime` is the time of creation.
    """

    def stamp(path: str) -> tuple[int, int, int, int]:
        status = os.stat(path)  # noqa: PTH116 (several times as fast)
        return crc32(os.fsencode(path)), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    try:
        return np.fromiter(map(stamp, paths), np.dtype((np.int64, 4)), len(paths))
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from error


def cached(source: Path, variant: object, signatures: Array, make: Callable[[Entry | None], Contents]) -> Entry:
    """What `make` gives for files with these signatures. It gets the outdated entry, if any, to take what still holds.

    The `repr` of `variant` must say all else that decides the result.
    """
    name = hashlib.sha256(repr((_VERSION, str(source), variant)).encode()).hexdigest()[:32]
    with cache_errors():
        path = data_folder() / f"{name}-{checksum(signatures):x}.arrays"
        if (entry := _read(path)) and np.array_equal(entry["signatures"], signatures):
            with suppress(OSError):
                os.utime(path)
            return entry
        _remove_unused(path.parent)
        with file_lock(_lock_of(path)):
            entry = _read(path)  # another process may have made it meanwhile
            if not entry or not np.array_equal(entry["signatures"], signatures):
                earlier = [*path.parent.glob(f"{name}*.arrays")]
                _write(path, source, signatures, make(next(filter(None, map(_read, earlier)), None)))
                for outdated in set(earlier) - {path}:
                    with suppress(PermissionError):
                        outdated.unlink(missing_ok=True)
                entry = _read(path)
    if not entry:
        raise Error(f"the data cache {path} was removed while it was made. Try again")
    return entry


def cached_array(source: Path, name: str, parts: Iterable[Array], shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array of a user's file. `parts` are its elements, and for a large one are read only the first time.

    The file itself is never mapped: saving over it during a run would change the samples, or end it with SIGBUS.
    """
    length = prod(shape) * np.dtype(dtype).itemsize

    def contents(_: object) -> Contents:
        with bar(f"reading {name}", length, "B") as progress:
            for part in parts:
                progress.update(part.nbytes)
                yield "values", part

    if length <= SMALL:
        return concatenate_blocks(parts).reshape(shape)
    return cached(source, name, file_signatures([str(source)]), contents)["values"].reshape(shape)


def _lock_of(path: Path) -> Path:
    """Entries share 256 lock files, as removing one is never safe."""
    return path.with_name(f"{path.name.removeprefix(DRAFT_PREFIX)[:2]}.lock")


def file_lock(path: Path, *, wait: bool = True) -> AbstractContextManager[object]:
    """One process at a time for each lock file. Without `wait`, a lock that is taken raises TimeoutError."""
    from filelock import FileLock

    try:
        return FileLock(path).acquire(blocking=False)
    except TimeoutError:
        if not wait:
            raise
    note("waiting for another process that is reading the data")
    return FileLock(path).acquire()


def _write(path: Path, source: Path, signatures: Array, contents: Contents) -> None:
    arrays, checksums = dict[str, dict[str, Any]](), dict[str, int]()
    with atomic_file(path) as draft, draft.open("wb", buffering=0) as file:
        for name, piece in chain([("signatures", signatures)], contents):
            if name not in arrays:
                start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                arrays[name] = {"start": start, "shape": [0, *piece.shape[1:]], "dtype": piece.dtype.str}
            checksums[name] = checksum(piece, checksums.get(name, 0))
            arrays[name]["shape"][0] += len(piece)
            write(file, piece)
        index = json.dumps({"source": str(source), "arrays": arrays, "checksums": checksums}).encode()
        write(file, np.frombuffer(index + _TRAILER.pack(len(index), crc32(index)), np.uint8))


def _index(file: IO[bytes]) -> Any:
    end = file.seek(-_TRAILER.size, os.SEEK_END)
    length, expected = _TRAILER.unpack(file.read())
    file.seek(end - length)
    if crc32(index := file.read(length)) != expected:
        raise ValueError("the index is damaged")
    return json.loads(index)


def _read(path: Path) -> Entry | None:
    """The entry, with a `NAME checksum` beside each array, or None if it is missing or damaged."""
    with suppress(OSError, ValueError, EOFError, KeyError, TypeError), path.open("rb") as file:
        index = _index(file)
        entry = {name: memory_map(file, **place) for name, place in index["arrays"].items()}
        if all(checksum(values) == index["checksums"][name] for name, values in entry.items()):
            return entry | {f"{name} checksum": np.array(value) for name, value in index["checksums"].items()}
    return None


def _remove_unused(folder: Path) -> None:
    """Removes entries whose source is gone or that are long unused, and temporary files of killed processes."""
    for path in (*folder.glob("*.arrays"), *folder.glob(f"{DRAFT_PREFIX}*")):
        with suppress(OSError):
            if _is_unused(path):  # first with no lock, which takes far longer
                with file_lock(_lock_of(path), wait=False):
                    if _is_unused(path):
                        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_unused(path: Path) -> bool:
    if path.is_dir() or time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
        return True
    with suppress(OSError, ValueError, KeyError, TypeError), path.open("rb") as file:
        return not Path(_index(file)["source"]).exists()
    return True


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
    """One or more arrays, end to end. A large result, or one of a large `length`, lies in a file that vanishes."""
    held, size, rest = [], 0, iter(parts)
    for part in rest:
        held.append(part)
        if max(size := size + part.nbytes, (length or 0) * part[:1].nbytes) > SMALL:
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
    if lazy := as_lazy(samples):
        return lazy.changed(change)
    return concatenate_blocks(map(change, blocks(samples)), len(samples))


def as_sample_array(samples: Array, what: str) -> Array:
    """`as_numbers` for an array of any size."""
    if samples.dtype in SAMPLE_TYPES and (as_lazy(samples) or (samples.flags.c_contiguous and samples.flags.aligned)):
        return samples
    return map_blocks(samples, lambda block: as_numbers(block, what))

"""Many images: decoded on all cores, and only once."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32

from convgen.data.cache import Contents, Entry, cached, stamps_of
from convgen.data.images.faults import BadImages
from convgen.data.images.framing import Framing, Images
from convgen.errors import Error
from convgen.progress import bar
from convgen.runtime.engine import Array

_CHUNK_BYTES = 1 << 21  # of files or of pixels
_CHUNK_FILES = 256
# Small images keep threads waiting for the interpreter. So many of them repay a process's start.
_FILES_FOR_A_PROCESS = 2500


@dataclass(frozen=True)
class Decoded:
    pixels: Array
    aspects: Array  # each file's width over its height
    hashes: Array  # of each file's bytes
    checksum: int


def cached_images(source: Path, paths: Sequence[str], framing: Framing, role: str = "inputs") -> Decoded:
    """Decodes those that are new or changed since the last call for this source and role."""
    stamps = stamps_of(paths)
    entry = cached(source, (role, framing), stamps, lambda old: _contents(paths, framing, stamps, old))
    return Decoded(entry["pixels"], entry["aspects"], entry["hashes"], int(entry["checksum"][0]))


def _contents(paths: Sequence[str], framing: Framing, stamps: Array, old: Entry | None) -> Contents:
    places = _places(stamps, old["stamps"]) if old else np.full(len(paths), -1)
    step = _chunk_length(paths, framing)
    chunks = [slice(start, start + step) for start in range(0, len(paths), step)]
    missing = [[path for path, place in zip(paths[each], places[each], strict=True) if place < 0] for each in chunks]
    aspects, checksum, faults = np.empty(len(paths), np.float32), 0, list[str]()
    hashes = np.empty(len(paths), np.uint64)
    with bar("reading images", len(paths), " images") as progress:
        for chunk, (pixels, new_aspects, new_hashes, bad) in zip(chunks, _in_parallel(missing, framing), strict=True):
            faults += bad.values()
            new = places[chunk] < 0
            if old and not new.all():
                new_pixels, pixels = pixels, old["pixels"][places[chunk]]
                pixels[new], aspects[chunk] = new_pixels, old["aspects"][places[chunk]]
                hashes[chunk] = old["hashes"][places[chunk]]
            aspects[chunk][new], hashes[chunk][new] = new_aspects, new_hashes
            checksum = crc32(pixels.reshape(-1).data, checksum)
            progress.update(len(pixels))
            if not faults:
                yield "pixels", pixels
    if faults:
        raise BadImages(*faults)
    yield "aspects", aspects
    yield "hashes", hashes
    yield "checksum", np.array([checksum])


def _places(stamps: Array, old: Array) -> Array:
    """Each row's number in `old`, or -1."""
    rows, old_rows = (each.view(f"V{each[0].nbytes}")[:, 0] for each in (stamps, old))
    order = np.argsort(old_rows)
    nearest = order[np.searchsorted(old_rows, rows, sorter=order).clip(max=len(order) - 1)]
    return np.where(old_rows[nearest] == rows, nearest, -1)


def streamed_images(paths: Sequence[str], framing: Framing) -> Iterator[tuple[list[str], Array]]:
    """Chunks of paths and their pixels, with no cache. Bad images are left out, and raised at the end."""
    step = _chunk_length(paths, framing)
    chunks = [paths[start : start + step] for start in range(0, len(paths), step)]
    faults: list[str] = []
    for chunk, (pixels, _, _, bad) in zip(chunks, _in_parallel(chunks, framing), strict=True):
        faults += bad.values()
        if good := [number for number in range(len(chunk)) if number not in bad]:
            yield [chunk[number] for number in good], pixels[good]
    if faults:
        raise BadImages(*faults)


def _chunk_length(paths: Sequence[str], framing: Framing) -> int:
    """Short enough for Ctrl-C, for memory, and to give every core work."""
    file_bytes = stamps_of(paths[:: max(1, len(paths) // 16)])[:, 1].mean()
    return int(np.clip(_CHUNK_BYTES // max(file_bytes, prod(framing.shape)), 1, _CHUNK_FILES))


def _in_parallel(chunks: Sequence[Sequence[str]], framing: Framing) -> Iterator[Images]:
    from convgen.data.images.files import read_images

    if sum(map(bool, chunks)) <= 1:
        yield from (read_images(chunk, framing) for chunk in chunks)
        return
    with _workers(sum(map(len, chunks))) as (pool, count):
        waiting: deque[Future[Images]] = deque()
        for chunk in chunks:
            with _interrupts_blocked():
                waiting.append(pool.submit(read_images, chunk, framing))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


@contextmanager
def _workers(files: int) -> Iterator[tuple[Executor, int]]:
    from multiprocessing import current_process, resource_tracker

    import loky  # type: ignore[import-untyped]

    cores = loky.cpu_count()
    processes = 0 if current_process().daemon else min(cores, files // _FILES_FOR_A_PROCESS)  # daemons may have none
    if processes < 2:
        threads = ThreadPoolExecutor(cores)
        try:
            yield threads, cores
        finally:
            threads.shutdown(cancel_futures=True)
        return
    resource_tracker.ensure_running()  # now, as its start would undo `_interrupts_blocked`
    pool = loky.ProcessPoolExecutor(processes, initializer=_start_worker, initargs=(os.getpid(),))
    try:
        yield pool, processes
    except BrokenExecutor as error:
        raise Error("a process that was decoding images was killed, perhaps for lack of memory") from error
    finally:
        pool.shutdown(kill_workers=True)


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """Ctrl-C is the parent's to handle. A worker that starts meanwhile is deaf to it from its first import on."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(parent: int) -> None:
    """A worker does not outlive a parent that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

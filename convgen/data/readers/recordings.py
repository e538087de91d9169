"""Reads sound files at the model's rate and channels. They are read in blocks, so memory does not grow with them."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64

from convgen.data.arrays import LOUDEST_SAMPLE, indices_in
from convgen.data.cache import Contents, Entry, cached, file_signatures
from convgen.data.names import counted
from convgen.data.readers.errors import BadRecordings, import_extra
from convgen.data.schema import ModelSpec, Schema
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.cores import usable_cores
from convgen.util.progress import bar

_BLOCK = 1 << 17  # frames that are decoded at once
_CHUNK_SAMPLES = 1 << 19  # of the inputs that are made at once
_LONG = 1.5  # times the input's length: from here on, `predict` gives several windows
_LEAST_TAIL = 1 / 16  # of a window: less is only what an encoder or a resampler adds
_INFO = np.dtype([("hash", np.uint64), ("samples", np.int64), ("rate", np.int64), ("channels", np.int64)])


class WindowName(str):
    """A recording's path, with the times of a window of it in seconds."""

    times: tuple[float, float]

    @classmethod
    def of(cls, path: str, start: int, length: int, rate: int) -> Self:
        name = cls(path)
        name.times = round(start / rate, 6), round((start + length) / rate, 6)
        return name


@dataclass(frozen=True)
class _Format:
    rate: int
    channels: int
    length: int

    @staticmethod
    def of(spec: ModelSpec) -> "_Format":
        for module in ("soundfile", "soxr"):
            import_extra(module, "sound", "reading sound")
        assert spec.rate
        return _Format(spec.rate, *spec.input_shape)

    def padded(self, samples: Array) -> Array:
        """Channels first, with silence behind them."""
        result = np.zeros((self.channels, self.length), np.float32)
        result[:, : len(samples)] = samples.T
        return result


class _Recording:
    """Yields blocks of [sample][channel]. After that, `info` is complete."""

    def __init__(self, path: str, form: _Format) -> None:
        self.path, self.form, self.info = path, form, np.zeros((), _INFO)

    def __iter__(self) -> Iterator[Array]:
        import soxr  # type: ignore[import-untyped]

        from convgen.data.readers.sound_files import open_sound

        digest, count = xxh3_64(), 0
        with open_sound(self.path) as file:
            self._check_channels(file)
            rates = file.samplerate, self.form.rate
            channels = min(file.channels, self.form.channels)
            resampler = soxr.ResampleStream(*rates, channels) if rates[0] != rates[1] else None
            size = max(1, min(_BLOCK, _BLOCK * rates[0] // rates[1]))
            for block in file.blocks_of(size, self.path):
                digest.update(block.tobytes())
                self._check_samples(block)
                block = block.mean(axis=1, keepdims=True) if channels < file.channels else block
                block = resampler.resample_chunk(block, last=len(block) < size) if resampler else block
                count += len(block)
                yield block
            self.info[()] = digest.intdigest(), count, file.samplerate, file.channels
        if not count:
            raise Error(f"{self.path} holds no samples")

    def _check_channels(self, file: Any) -> None:
        if file.channels != self.form.channels and 1 not in (file.channels, self.form.channels):
            raise Error(f"{self.path} has {file.channels} channels, but the model takes {self.form.channels}")

    def _check_samples(self, block: Array) -> None:
        if not (peak := np.abs(block).max(initial=0)) <= LOUDEST_SAMPLE:
            raise Error(f"{self.path} has a sample of {peak:g}, but sound runs from -1 to 1")


def _loudest(blocks: Iterable[Array], length: int) -> tuple[int, Array]:
    """The start and the samples of the stretch with the most energy, or of all if there are no more than `length`."""
    best, most, start, held = None, -1.0, 0, None
    for block in blocks:
        held = block if held is None else np.concatenate([held, block])
        if len(held) > length:
            sums = np.concatenate([[0], np.square(held, dtype=float).sum(axis=1).cumsum()])
            energies = sums[length:] - sums[:-length]
            if energies[at := int(energies.argmax())] > most:
                best, most = (start + at, held[at : at + length]), energies[at]
            start, held = start + len(held) - length, held[-length:]
    assert held is not None
    return best or (0, held)


def sound_split(source: Path, paths: Sequence[str], targets: Array | None, schema: Schema, spec: ModelSpec) -> Split:
    """`targets` has a row for each file. With no targets, the recordings are their own."""
    form, signatures = _Format.of(spec), file_signatures(paths)
    entry = cached(source, form, signatures, partial(_contents, paths, form, signatures))
    inputs, info = entry["inputs"], entry["info"].view(_INFO).ravel()
    return Split(
        inputs,
        inputs if targets is None else targets,
        str(source),
        schema,
        paths.__getitem__,
        checksum=int(entry["inputs checksum"]),
        paths=paths,
        file_hashes=np.ascontiguousarray(info["hash"]),
        left_out=tuple(_left_out(paths, info, form)),
    )


def _left_out(paths: Sequence[str], info: Array, form: _Format) -> Iterator[str]:
    if long := int((info["samples"] > form.length).sum()):
        longest = int(info["samples"].argmax())
        seconds = f"{form.length / form.rate:.3g} s of {counted(long, 'longer recording')}"
        yield f"all but the loudest {seconds}, such as {paths[longest]} ({info['samples'][longest] / form.rate:.3g} s)"
    if len(mixed := np.flatnonzero(info["channels"] > form.channels)):
        yield f"all but the mean of the channels of {counted(len(mixed), 'recording')}, such as {paths[mixed[0]]}"


def _contents(paths: Sequence[str], form: _Format, signatures: Array, old: Entry | None) -> Contents:
    """Decodes the files that the `old` entry lacks, on all cores."""
    row = f"V{signatures[0].nbytes}"  # compares whole signatures
    places = indices_in((old["signatures"] if old else signatures[:0]).view(row)[:, 0], signatures.view(row)[:, 0])
    info, errors = np.zeros(len(paths), _INFO), dict[int, str]()

    def read(numbers: range) -> Array:
        inputs = np.zeros((len(numbers), form.channels, form.length), np.float32)
        for number, samples in zip(numbers, inputs, strict=True):
            if old and (place := places[number]) >= 0:
                samples[:], info[number] = old["inputs"][place], old["info"][place].view(_INFO)[0]
                continue
            try:
                samples[:] = form.padded(_loudest(recording := _Recording(paths[number], form), form.length)[1])
                info[number] = recording.info
            except Error as error:
                errors[number] = str(error)
        return inputs

    cores, step = usable_cores(physical=False), min(64, max(1, _CHUNK_SAMPLES // (form.channels * form.length)))
    chunks = [range(len(paths))[start : start + step] for start in range(0, len(paths), step)]
    with ThreadPoolExecutor(cores) as pool, bar("reading recordings", len(paths), " files") as progress:
        for first in range(0, len(chunks), cores):
            for inputs in pool.map(read, chunks[first : first + cores]):
                progress.update(len(inputs))
                yield "inputs", inputs
    if errors:
        raise BadRecordings(*(errors[number] for number in sorted(errors)))
    yield "info", info[:, None].view(np.uint8)


def streamed_windows(paths: Sequence[str], spec: ModelSpec) -> Iterator[tuple[list[str], Array]]:
    """Chunks of names and inputs to predict from. Bad recordings are raised at the end."""
    form, errors = _Format.of(spec), list[str]()

    def named() -> Iterator[tuple[str, Array]]:
        for path in paths:
            try:
                for start, samples in _windows(_Recording(path, form), form.length, spec.stride or form.length):
                    yield WindowName.of(path, start, len(samples), form.rate), form.padded(samples)
            except Error as error:
                errors.append(str(error))

    windows = named()
    while chunk := [*islice(windows, max(1, _CHUNK_SAMPLES // (form.channels * form.length)))]:
        yield [name for name, _ in chunk], np.stack([samples for _, samples in chunk])
    if errors:
        raise BadRecordings(*errors)


def _windows(recording: _Recording, length: int, stride: int) -> Iterator[tuple[int, Array]]:
    """A short recording is one window, cut as in training. In a long one, the last window ends where that does."""
    blocks, first, count = iter(recording), [], 0
    for block in blocks:
        first.append(block)
        if (count := count + len(block)) >= length + min(stride, (_LONG - 1) * length):
            break
    else:
        yield _loudest(first, length)
        return
    held, held_from, start = first[0][:0], 0, 0
    for block in chain(first, blocks):
        held_from += len(held[:-length])
        held = np.concatenate([held[-length:], block])
        while start + length <= held_from + len(held):
            yield start, held[start - held_from :][:length]
            start += stride
    last = held_from + len(held) - length
    if stride <= length and last - (start - stride) > _LEAST_TAIL * length:
        yield last, held[-length:]

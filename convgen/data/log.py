"""The windows of a log, and what keeps those that overlap on one side of a split.

A window is recognised by its readings, wherever it starts. Training records a hash for each *piece*, a few readings in
a row, and the pieces cover all that it sees. Any other log is searched for them at every reading.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from xxhash import xxh3_64_intdigest

from convgen.data.lazy import lazy_samples
from convgen.runtime.engine import SAMPLE_TYPES, Array, Windows

HASH_BITS = 48  # of a sample or a piece
_PIECE_SIZES = (32, 16, 8, 4, 2, 1)  # in readings; the first that fits a window is taken
_MOST_COPIES = 4  # a piece that comes more often, as a flat line does, is identified by its place too
_BLOCK = 1 << 15  # readings
_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse
_LARGEST_SHARE = 0.4  # of a class, that a recording or a run may have and still be held out whole


def windows_of(readings: Array, starts: Array, length: int, step: int = 1) -> Array:
    """Samples with time last, of every `step`th of `length` readings from each start. They are made when taken."""
    every = sliding_window_view(readings, length, axis=0)[..., ::step]
    is_plain = (
        step == 1 < length and readings.ndim <= 2 and readings.dtype in SAMPLE_TYPES and readings.flags.c_contiguous
    )
    return lazy_samples(len(starts), lambda rows: every[starts[rows]], Windows(readings, starts) if is_plain else None)


def ranges(firsts: Array, counts: Array, step: int) -> Array:
    """From each of `firsts`, so many numbers that are `step` apart."""
    return np.asarray(np.repeat(firsts - step * (np.cumsum(counts) - counts), counts) + step * np.arange(counts.sum()))


def index_in(bounds: Array, places: Array) -> Array:
    """Which of the stretches between ascending `bounds` each place lies in."""
    return np.searchsorted(bounds, places, "right") - 1


@dataclass(frozen=True, eq=False)
class Log:
    readings: Array  # a flat row for each
    recordings: Array  # the first reading of each, and then the number of readings
    length: int  # of a window
    starts: Array  # of the windows, ascending
    stretches: Array  # for each window, a hash of the stretch that is held out with it; see `stretch_hashes`

    def select(self, which: Array | slice) -> "Log":
        return replace(self, starts=self.starts[which], stretches=self.stretches[which])

    def pieces(self) -> Array:
        """The hashes of pieces that cover the windows, and no other readings. The last is that of their size."""
        starts, size = self.starts, next(size for size in _PIECE_SIZES if size <= self.length)
        if not len(starts):
            return np.empty(0, np.uint64)
        is_apart = np.diff(starts) > self.length
        firsts, stops = starts[np.r_[True, is_apart]], starts[np.r_[is_apart, True]] + self.length
        counts = -((firsts - stops) // size)
        places = np.minimum(ranges(firsts, counts, size), np.repeat(stops - size, counts))
        hashes = np.concatenate(
            [
                block[places[slice(*np.searchsorted(places, [at, at + len(block)]))] - at]
                for at, block in self._hashes(size)
            ]
        )
        known = _HashSet(hashes)
        copies = np.zeros(len(known.ascending), np.int64)
        for _, block in self._hashes(size):
            np.add.at(copies, known.find(block)[1], 1)
        is_common = copies[np.searchsorted(known.ascending, hashes)] > _MOST_COPIES
        return np.append(np.where(is_common, self._placed(hashes, places), hashes), _size_hash(size))

    def overlap(self, pieces: Array) -> Array:
        """Marks the windows that share a reading with any of these pieces. Other hashes may be among them."""
        known, changes = _HashSet(pieces), np.zeros(len(self.starts) + 1, np.int64)
        for size in (size for size in _PIECE_SIZES if _size_hash(size) in known.ascending):
            for at, block in self._hashes(size):
                for hashes in (block, self._placed(block, np.arange(at, at + len(block)))):
                    places = at + known.find(hashes)[0]
                    np.add.at(changes, np.searchsorted(self.starts, places - self.length, "right"), 1)
                    np.add.at(changes, np.searchsorted(self.starts, places + size), -1)
        return np.asarray(np.cumsum(changes[:-1]) > 0)

    def _placed(self, hashes: Array, places: Array) -> Array:
        offsets = places - self.recordings[index_in(self.recordings, places)]
        return _shortened(hashes + _mixed(offsets.astype(np.uint64) + 1))

    def _hashes(self, size: int) -> Iterator[tuple[int, Array]]:
        """A rolling hash of the piece that starts at each reading, in blocks, each with its first reading's number."""
        weights = _mixed(np.arange(self.readings.shape[1], dtype=np.uint64) + 1) | 1
        powers, inverses = (
            np.full(_BLOCK + size, each, np.uint64).cumprod() for each in (_BASE, pow(_BASE, -1, 2**64))
        )
        for at in range(0, len(self.readings) - size + 1, _BLOCK):
            with np.errstate(over="ignore"):
                values = self.readings[at : at + _BLOCK + size - 1].astype(np.float32) + 0  # -0.0 becomes 0.0
            terms = _mixed(values.view(np.uint32) @ weights) * powers[: len(values)]
            sums = np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])
            yield at, _shortened((sums[size:] - sums[:-size]) * inverses[: len(sums) - size])


def stretch_hashes(
    readings: Array, recordings: Array, runs: Array, classes: Array, starts: Array, length: int
) -> Array:
    """For each window, a hash of the longest stretch around it that can be spared for validation.

    That is its recording, or else its run of one class with no gap, or else a block of that run. `runs` has bounds
    as `recordings` does, and `classes` a number for each run.
    """
    sizes, owners = np.diff(runs), index_in(recordings, runs[:-1])
    classes = np.unique(classes, return_inverse=True)[1]
    pairs = np.unique(owners * (classes.max() + 1) + classes, return_inverse=True)[1]
    most = _LARGEST_SHARE * np.bincount(classes, sizes)[classes]
    is_whole = np.bincount(owners, np.bincount(pairs, sizes)[pairs] > most)[owners] == 0
    # A held-out block loses up to two windows' length to its neighbours.
    blocks = np.clip(sizes // (8 * length), np.clip(sizes // (3 * length), 1, 10), 30)
    blocks = np.where(is_whole | (sizes <= most), 1, blocks)
    run = np.repeat(np.arange(len(sizes)), blocks)
    firsts = runs[run] + sizes[run] * ranges(0 * blocks, blocks, 1) // blocks[run]
    bounds = np.append(firsts[~is_whole[run] | (firsts == recordings[owners[run]])], len(readings))
    used, which = np.unique(index_in(bounds, starts + length // 2), return_inverse=True)
    hashes = (xxh3_64_intdigest(readings[bounds[at] : bounds[at + 1]].data) for at in used.tolist())
    return np.fromiter(hashes, np.uint64)[which]


def _mixed(values: Array) -> Array:
    """The finaliser of SplitMix64."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return np.asarray(values ^ values >> 31)


def _shortened(values: Array) -> Array:
    return _mixed(values) >> 64 - HASH_BITS


def _size_hash(size: int) -> Array:
    return _shortened(np.array([size], np.uint64))


class _HashSet:
    """A table of their last bits rules out most others, faster than a search."""

    def __init__(self, hashes: Array) -> None:
        self.ascending = np.sort(hashes, axis=None)
        self._table = np.zeros(1 << min(hashes.size.bit_length() + 3, 22), bool)
        self._table[self.ascending & len(self._table) - 1] = True

    def find(self, hashes: Array) -> tuple[Array, Array]:
        """The indices of those that it has, and their first indices in `ascending`."""
        likely = np.flatnonzero(self._table[(hashes & len(self._table) - 1).view(np.int64)])
        places = np.searchsorted(self.ascending, hashes[likely]).clip(max=len(self.ascending) - 1)
        is_found = self.ascending[places] == hashes[likely]
        return likely[is_found], places[is_found]

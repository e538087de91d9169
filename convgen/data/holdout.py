"""Chooses the samples that a score may count, by hashes that identify a sample however it is saved."""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from convgen.data.arrays import blocks
from convgen.data.log import HASH_BITS, Log
from convgen.data.names import counted, group_by, part_of
from convgen.data.split import Split
from convgen.errors import Error, as_error
from convgen.runtime.engine import Array
from convgen.util.system import with_slashes

HELD_OUT_SHARE = 0.1
_HASH_BYTES = HASH_BITS // 8  # a million samples then share a hash with one of 100,000 others once in 3,000 data sets
_MOST_RECORDED = 2_000_000  # hashes: the header of a safetensors file is limited
_MOST_WINDOWS = 200_000  # of more, only the pieces are recorded, which cover them too
_SKETCH = 64
_ROBOFLOW = ".rf."
NO_HASHES = np.empty(0, np.uint64)


def held_out(hashes: Array, labels: Array | None, is_trained: Array, was_held: Array, *, grouped: bool) -> Array:
    """Marks a tenth of the samples, from each class alike, in an order that only their `hashes` decide.

    Samples that share a hash form a cluster, which stays on one side. A cluster that was held out stays so, and any
    other that is trained is not taken. With `grouped`, a class of several clusters gives one at least.
    """
    cluster = _clusters(hashes)
    sizes = np.bincount(cluster)
    ranks = _least(hashes[:, 0], cluster)
    strata = np.zeros(len(sizes), np.int64)
    if labels is not None:  # clusters of several classes form a stratum of their own
        classes = np.unique(labels, return_inverse=True)[1].ravel() + 1
        strata = _least(classes, cluster)
        strata[strata != -_least(-classes, cluster)] = 0
    quotas = np.round(np.bincount(strata, sizes) * HELD_OUT_SHARE)[strata]
    is_free, stays = np.bincount(cluster, is_trained) == 0, np.bincount(cluster, was_held) > 0

    order = np.lexsort((ranks, np.where(sizes > 2 * quotas, sizes, 0), ~stays, strata))
    order = order[(is_free | stays)[order]]
    ahead = np.cumsum(sizes[order]) - sizes[order]
    ahead -= ahead[np.searchsorted(strata[order], strata[order])]  # within its stratum
    is_taken = stays[order] | (ahead + sizes[order] / 2 <= quotas[order])
    if grouped:
        is_taken |= (ahead == 0) & (quotas[order] > 0) & (np.bincount(strata)[strata[order]] > 1)
    return np.isin(cluster, order[is_taken])


def held_out_by_seed(count: int, labels: Array | None, random: np.random.Generator) -> Array:
    """The tenth that runs of format version 1 hold out, by the samples' places."""
    order, held = random.permutation(count).tolist(), np.zeros(count, bool)
    for stratum in [order] if labels is None else group_by(order, labels.tolist().__getitem__).values():
        held[stratum[: round(len(stratum) * HELD_OUT_SHARE)]] = True
    return held


def without_trained(split: Split, is_trained: Array) -> Split:
    """The samples that are not marked as trained. There may be none."""
    if not is_trained.any():
        return split
    count, first = counted(int(is_trained.sum()), "sample"), split.name(int(is_trained.argmax()))
    why = f"the model is trained on {'some of their readings' if split.log else 'these'} or their groups"
    left_out = f"{count} of {split.where}, such as {first}, from its score: {why}"
    return replace(split.select(~is_trained), left_out=(*split.left_out, left_out))


def _clusters(hashes: Array) -> Array:
    """Each sample's connected component, numbered from 0."""
    keys = [np.unique(column, return_inverse=True)[1] for column in hashes.T]
    cluster, before = keys[0], keys[0][:0]
    while len(keys) > 1 and not np.array_equal(cluster, before):
        before = cluster
        for key in keys:
            cluster = _least(cluster, key)[key]
    return cluster if len(keys) == 1 else np.unique(cluster, return_inverse=True)[1]


def _least(values: Array, groups: Array) -> Array:
    least = np.full(groups.max() + 1, values.max())
    np.minimum.at(least, groups, values)
    return least


def identities(split: Split, groups: Sequence[str | None] | None = None) -> Array:
    """A row of hashes for each sample: of its values, of its file or table row, and last of its group, if any.

    Samples that share any hash count as the same. The first column orders them.
    """
    columns = _joint_hashes([*split.each_input.values()]) if split.by_input else _input_hashes(split)
    if groups is not None:
        named = _hashes(f"group {name}".encode(errors="replace") for name in groups)
        columns.append(np.where([name is None for name in groups], columns[0], named))
    elif split.windows:
        columns.append(split.windows.stretches)
    return np.stack(columns, axis=1).astype(np.uint64) >> np.uint64(64 - 8 * _HASH_BYTES)


def to_record(hashes: Array, windows: Log | None, which: Array | slice = slice(None)) -> Array:
    """The hashes that say that some of these samples are trained. Windows add those of their readings."""
    if not windows:
        return hashes[which]
    own = hashes[which, -1 if len(hashes) > _MOST_WINDOWS else 0 :]
    return np.append(own, windows.select(which).pieces())


def _matches(hashes: Array, windows: Log | None, recorded: Array) -> Array:
    return _among(hashes, recorded) | (windows.overlap(recorded) if windows else False)


def _joint_hashes(inputs: Sequence[Split]) -> list[Array]:
    """All inputs together identify a sample. So does a sole image or signal, whatever flat values go with it."""
    each = [_input_hashes(split) for split in inputs]
    maps = [columns for split, columns in zip(inputs, each, strict=True) if split.inputs.ndim > 2]
    joint = _hashes(np.stack([columns[0] for columns in each], axis=1))
    return [*maps[0], joint] if len(maps) == 1 else [joint]


def _input_hashes(split: Split) -> list[Array]:
    columns = [_value_hashes(split, np.float32)]  # the same whatever type the file has
    if split.inputs.itemsize > 4:
        exact = _value_hashes(split, np.float64)
        # Where float32 rounds different samples together, only the exact values identify them.
        rounded, counts = np.unique(columns[0][np.unique(exact, return_index=True)[1]], return_counts=True)
        columns = [np.where(np.isin(columns[0], rounded[counts > 1]), exact, columns[0]), exact]
    if split.file_hashes is not None:  # an image's comes first, as it is the same at any input size
        columns.insert(0 if split.paths else len(columns), split.file_hashes[split.rows])
    if split.file_hashes is not None and any(_ROBOFLOW in path for path in split.paths):
        columns.append(_original_hashes(split.paths, split.file_hashes)[split.rows])
    return columns


def _original_hashes(paths: Sequence[str], hashes: Array) -> Array:
    """One of `hashes` for all the augmented copies of a photo, which Roboflow names `photo_jpg.rf.HASH.jpg`."""
    originals = _hashes(os.fsencode(path.rpartition(_ROBOFLOW)[0] or path) for path in paths)
    numbers = np.unique(originals, return_inverse=True)[1]
    return np.asarray(_least(hashes, numbers)[numbers])


def _hashes(contents: Iterable[Array | bytes]) -> Array:
    return np.fromiter(map(xxh3_64_intdigest, contents), np.uint64)  # type: ignore[arg-type]


def _value_hashes(split: Split, dtype: type[np.floating]) -> Array:
    def rows(block: Array) -> Array:
        values = block.reshape(len(block), -1).astype(dtype)
        return values + 0 if block.dtype.kind == "f" else values  # -0.0 becomes 0.0

    with np.errstate(over="ignore"):
        return _hashes(row for block in blocks(split.inputs, rows=split.subset) for row in rows(block))


def group_names(split: Split, group: str | int | None, *, required: bool = False) -> Sequence[str | None] | None:
    """Each sample's group: as its reader gave it, or by the regular expression `group` from its path.

    Groups are `required` of the data that the setting was written for. Other data may name them for only some samples.
    """
    if split.groups is not None:
        return [*map(str, split.groups[split.rows].tolist())]
    if group is None:
        return None
    names: list[str | None] = []
    with nullcontext() if required else suppress(Error):
        names = _matched_groups(split, group)
    if required and None in names:
        raise Error(f'`group "{group}"` does not match {split.name(names.index(None))}. Every sample needs a group')
    return names if any(names) else None


def _matched_groups(split: Split, group: str | int) -> list[str | None]:
    if not split.paths or isinstance(group, int):
        raise Error(f"`group` names {group}, but {split.where} has no such column or array")
    with as_error(
        lambda error: f"`group` is no column, and no regular expression ({error}): {group}", re.error, OverflowError
    ):
        pattern = re.compile(group)
    if not pattern.groups:
        raise Error('`group` needs a column, or parentheses around the group\'s name in a path, as in "/(p[0-9]+)_"')
    paths = [split.paths[row] for row in split.rows.tolist()]
    root = split.where if Path(split.where).is_dir() else os.path.commonpath([*split.other_files, *paths])
    start = f"{with_slashes(root)}/"
    # Folders above the data are tried last, as their names might match by accident.
    for texts in ([path.removeprefix(start) for path in paths], [*map(os.path.basename, paths)], paths):
        if any(matches := [*map(pattern.search, texts)]):
            break
    return [match[1] if match else None for match in matches]


@dataclass(frozen=True)
class SampleRecord:
    """The samples that weights were trained on, in all the runs that led to them. Hashes are packed as Base64."""

    trained: str = ""
    held_out: str = ""  # from the training part, by the last run
    unrecorded: tuple[str, ...] = ()  # data of which any training sample that is not in `held_out` may be trained
    sketch: str = ""  # a few trained hashes, by which such data is recognised in any place

    def is_trained(
        self, hashes: Array, source: object = None, training: Array = NO_HASHES, windows: Log | None = None
    ) -> Array:
        """`source` is where the samples lie, if they are its training part. `training` is about to be trained on."""
        found: Array = _matches(hashes, windows, np.append(_unpacked(self.trained), training))
        if isinstance(source, str):
            is_recognised = _among(hashes, _unpacked(self.sketch)).any()
            if is_recognised or any(_overlap(source, place) for place in self.unrecorded):
                found |= ~self.is_held_out(hashes)
        return found

    def divide(
        self, hashes: Array, labels: Array | None, source: object, *, grouped: bool, keep: bool, windows: Log | None
    ) -> tuple["SampleRecord", Array, Array]:
        """The new record, and marks for the held-out and the trained samples. With `keep`, no more are held out."""
        grouped |= windows is not None  # by their stretches, if by nothing else
        keys = hashes[:, -1:] if grouped else hashes  # a blank image that all groups share must not tie them together
        is_trained, is_held = self.is_trained(hashes, source, windows=windows), self.is_held_out(keys)
        if is_new := not (keep and is_held.any()):
            # Data that is mostly an earlier run's held-out part is now meant to be trained on.
            stays = is_held if is_held.mean() <= 1 / 2 else np.zeros_like(is_held)
            is_held = held_out(keys, labels, is_trained, stays, grouped=grouped)
        training = to_record(hashes, windows, ~is_held)
        if is_new:
            is_trained |= _matches(hashes, windows, training)
        # A stretch stays held out even if all its windows reach into trained ones.
        return self.after(training, keys[is_held] if windows else hashes[is_held & ~is_trained]), is_held, is_trained

    def sketched(self) -> str:
        """The smallest hashes are a random choice of samples."""
        return self.sketch or _packed(_unpacked(self.trained)[:_SKETCH])

    def is_held_out(self, hashes: Array) -> Array:
        return _among(hashes, _unpacked(self.held_out))

    def merged(self, earlier: "SampleRecord") -> "SampleRecord":
        """Adds the starting weights' record. If they may have been trained on anything, nothing is held out."""
        trained = _packed(_distinct(_unpacked(self.trained), _unpacked(earlier.trained)))
        unrecorded = (*self.unrecorded, *earlier.unrecorded)
        return SampleRecord(trained, "" if earlier.unrecorded else self.held_out, unrecorded)

    def after(self, trained: Array, held_out: Array) -> "SampleRecord":
        """The record once a run has trained on and held out these samples."""
        hashes = _distinct(_unpacked(self.trained), trained)
        record = replace(self, held_out=_packed(_distinct(held_out)))
        if len(hashes) <= _MOST_RECORDED:
            return replace(record, trained=_packed(hashes))
        return replace(record, sketch=_packed(_distinct(_unpacked(self.sketch), hashes[:_SKETCH])))


def _distinct(*hashes: Array) -> Array:
    ascending = np.sort(np.concatenate(hashes, axis=None))  # np.unique is many times slower on so many values
    return np.concatenate([ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]]])


def _among(hashes: Array, others: Array) -> Array:
    """For each row of `hashes`, whether any of them is in `others`."""
    if not len(ascending := np.sort(others, axis=None)):
        return np.zeros(len(hashes), bool)
    found: Array = ascending[np.searchsorted(ascending, hashes).clip(max=len(ascending) - 1)] == hashes
    return np.asarray(found.any(axis=1))


def _packed(hashes: Array) -> str:
    return b64encode(hashes.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_HASH_BYTES].tobytes()).decode()


def _unpacked(text: str) -> Array:
    with as_error(lambda _: "the weights' record of their training samples is damaged", ValueError):
        short = np.frombuffer(b64decode(text), np.uint8).reshape(-1, _HASH_BYTES)
    return np.pad(short, ((0, 0), (0, 8 - _HASH_BYTES))).view("<u8")[:, 0]


def _overlap(source: str, place: str) -> bool:
    """Whether one lies in the other, and is not its validation or test part."""
    new, old = Path(source).resolve(), Path(place).resolve()
    if new.is_relative_to(old):
        return part_of(str(new.relative_to(old))) in (None, "train")
    return old.is_relative_to(new)

"""Hashes that tell a sample from all others, wherever it lies and however it is saved."""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from convgen.data.arrays import blocks
from convgen.data.names import part_of
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array

_HASH_BYTES = 6  # a million samples then share a hash with one of 100,000 others once in 3,000 data sets
_MOST_RECORDED = 2_000_000  # hashes: the header of a safetensors file is limited
_FLOAT32_ROOM = 2**15  # float32 keeps 8 bits of differences that are so many times smaller than the values


def identities(split: Split, groups: Sequence[str] | None = None) -> Array:
    """A row of hashes for each sample: of its file if it has one, of its values, and of its group if it has one.

    Samples that share any hash belong on one side of a split.
    """
    columns = [] if split.file_hashes is None else [split.file_hashes[split.rows]]
    columns.append(_hashes(row for block in blocks(split.inputs, rows=split.chosen) for row in _canonical(block)))
    if groups is not None:
        columns.append(_hashes(f"group {name}".encode(errors="replace") for name in groups))
    return np.stack(columns, axis=1).astype(np.uint64) >> np.uint64(64 - 8 * _HASH_BYTES)


def _hashes(contents: Iterable[Array | bytes]) -> Array:
    return np.fromiter(map(xxh3_64_intdigest, contents), np.uint64)  # type: ignore[arg-type]


def _canonical(block: Array) -> Iterable[Array]:
    """In float32, whatever type the file has, unless that would round different samples together."""
    wide = block.reshape(len(block), -1)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    if block.dtype.kind == "f":
        narrow += 0  # -0.0 becomes 0.0
    if block.itemsize <= 4:
        return narrow
    least, most = wide.min(axis=1).astype(float), wide.max(axis=1).astype(float)
    is_large = np.maximum(most, -least) > _FLOAT32_ROOM * np.minimum(most - least, 1)
    needs_width = is_large & (narrow != wide).any(axis=1)
    return (own if is_wide else rounded for own, rounded, is_wide in zip(wide, narrow, needs_width, strict=True))


def group_names(split: Split, group: str | int | None) -> Sequence[str] | None:
    """Each sample's group: from its table or archive, or else by the regular expression `group` from its path."""
    if group is None:
        return None
    if split.groups is not None:
        return [*map(str, split.groups[split.rows].tolist())]
    if not split.paths or isinstance(group, int):
        raise Error(f"`group` names {group}, but {split.origin} has no such column or array")
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise Error(f"`group` is no column, and no regular expression ({error}): {group}") from error
    if not pattern.groups:
        raise Error('`group` needs a column, or parentheses around the group\'s name in a path, as in "/(p[0-9]+)_"')
    paths = [split.paths[row] for row in split.rows.tolist()]
    root = split.origin if Path(split.origin).is_dir() else os.path.commonpath([*split.other_files, *paths])
    inside = [path.removeprefix(f"{root}/") for path in paths]
    # Folders above the data come last, as their names might match by accident.
    for texts in (inside, [path.rpartition("/")[2] for path in paths], paths):
        if all(found := [*map(pattern.search, texts)]):
            return [match[1] for match in found if match]
    stranger = next((text for text in inside if not pattern.search(text)), inside[0])
    raise Error(f'`group "{group}"` does not match {stranger} in {root}. Every sample needs a group')


@dataclass(frozen=True)
class SampleRecord:
    """The samples that weights have met, in all the runs that led to them. Hashes are packed as text."""

    trained: str = ""
    held_out: str = ""  # from the training part, by the last run
    unrecorded: tuple[str, ...] = ()  # data of which any training sample that is not in `held_out` may be trained

    def is_trained(self, hashes: Array, source: object = None) -> Array:
        """`source` is where the samples lie, if they are its training part."""
        found: Array = _among(hashes, _unpacked(self.trained))
        if isinstance(source, str) and any(_overlap(source, place) for place in self.unrecorded):
            found |= ~self.is_held_out(hashes)
        return found

    def is_held_out(self, hashes: Array) -> Array:
        return _among(hashes, _unpacked(self.held_out))

    def after(self, trained: Array, held_out: Array, source: object) -> "SampleRecord":
        """With a run on these samples, from `source`."""
        hashes = _distinct(np.concatenate([_unpacked(self.trained), trained.ravel()]))
        if len(hashes) <= _MOST_RECORDED:
            return SampleRecord(_packed(hashes), _packed(_distinct(held_out)), self.unrecorded)
        places = (*self.unrecorded, source) if isinstance(source, str) else self.unrecorded
        return SampleRecord(self.trained, _packed(_distinct(held_out)), tuple(dict.fromkeys(places)))


def _distinct(hashes: Array) -> Array:
    ascending = np.sort(hashes, axis=None)  # np.unique is many times slower on so many different values
    return np.concatenate([ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]]])


def _among(hashes: Array, ascending: Array) -> Array:
    if not len(ascending):
        return np.zeros(len(hashes), bool)
    found: Array = ascending[np.searchsorted(ascending, hashes).clip(max=len(ascending) - 1)] == hashes
    return np.asarray(found.any(axis=1))


def _packed(hashes: Array) -> str:
    return b64encode(hashes.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_HASH_BYTES].tobytes()).decode()


def _unpacked(text: str) -> Array:
    try:
        short = np.frombuffer(b64decode(text), np.uint8).reshape(-1, _HASH_BYTES)
    except ValueError as error:
        raise Error("the weights' record of their training samples is damaged") from error
    return np.pad(short, ((0, 0), (0, 8 - _HASH_BYTES))).view("<u8")[:, 0]


def _overlap(source: str, place: str) -> bool:
    """Whether one lies in the other, and is not its validation or test part."""
    new, old = Path(source).resolve(), Path(place).resolve()
    if new.is_relative_to(old):
        return part_of(str(new.relative_to(old))) in (None, "train")
    return old.is_relative_to(new)

"""Turns what users pass into arrays that an engine can trust, or says what is wrong with it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np
from isal.isal_zlib import crc32

from convgen.data.lazy import LazySamples
from convgen.errors import Error, reported_as
from convgen.graph.named import SOLE, Named, as_named, by_name, for_each
from convgen.runtime.engine import SAMPLE_TYPES, Array

Namer: TypeAlias = Callable[[int], str] | None  # gives the file or the line behind a row

LOUDEST_SAMPLE = 16  # of sound, which runs from -1 to 1: mixing may overshoot, but integers lie far beyond this
_READABLE = frozenset(SAMPLE_TYPES)
_FEW_LABELS = 256  # up to here a set is quicker than NumPy's calls
_SUM_TOLERANCE = 0.02  # for probabilities that were rounded, as to two digits
_BLOCK = 1 << 18  # elements: temporary copies of a block stay in the cache


def as_numbers(value: object, what: str) -> Array:
    """An aligned, C-contiguous array of one of `SAMPLE_TYPES`, with the same values."""
    if type(value) is np.ndarray and value.dtype in _READABLE:
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    if isinstance(value, LazySamples):  # its blocks are such arrays
        return cast(Array, value)
    with reported_as(f"{what} must be an array of numbers", ValueError, TypeError, RuntimeError):
        array = np.asarray(value)
    if array.dtype.kind not in "buif":
        found = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise Error(f"{what} must be an array of real numbers, not {found}")
    if np.ma.is_masked(value):
        raise Error(f"{what} must not have masked values: fill them in first")
    exact = (dtype for dtype in sorted(SAMPLE_TYPES, key=lambda dtype: dtype.itemsize) if np.can_cast(array, dtype))
    return np.require(array, next(exact, np.float64), ["C", "A"])


def as_inputs(value: object, shape: tuple[int, ...], what: str = "the inputs") -> Array:
    inputs = as_numbers(value, what)
    if inputs.shape[1:] != shape:
        raise Error(f"{what} have shape {inputs.shape}, but the model takes {_batch_of(shape)}{_hint(inputs, shape)}")
    return inputs


def described(what: str, name: str) -> str:
    """Such as `the labels of age in x.csv`."""
    if not name:
        return what
    start, joint, place = what.partition(" in ")
    return f"{start} of {name}{joint}{place}"


def keyed(
    value: object, names: Collection[str], what: str, *, label: str = "", required: Collection[str] | None = None
) -> dict[str, object]:
    """What users give for each of these inputs or outputs. A sole one may come in a dict, under its `label`."""
    if SOLE in names:
        if type(value) is np.ndarray or not isinstance(value, Mapping):
            return {SOLE: value}
        if label and [*value] == [label]:
            return {SOLE: value[label]}
        keys = f", or a dict with the one key {label}" * bool(label)
        raise Error(f"{what} must be one array{keys}, not a dict with {', '.join(map(str, value)) or 'no keys'}")
    if not isinstance(value, Mapping):
        raise Error(f"{what} must be a dict with an array for each of {', '.join(names)}, not {type(value).__name__}")
    if unknown := [str(key) for key in value if key not in names]:
        raise Error(f"{what} have the unknown key {unknown[0]!r}. The model's names are {', '.join(names)}")
    if missing := [name for name in (names if required is None else required) if name not in value]:
        raise Error(f"{what} lack {', '.join(missing)}. They have only {', '.join(value) or 'an empty dict'}")
    return {name: value[name] for name in names if name in value}


def as_named_inputs(value: object, shapes: Mapping[str, tuple[int, ...]], what: str, label: str = "") -> Named[Array]:
    """`as_inputs` for each of a model's inputs, which must have as many samples."""
    if SOLE in shapes:
        sole = value if type(value) is np.ndarray else keyed(value, shapes, what, label=label)[SOLE]
        return as_inputs(sole, shapes[SOLE], what)
    given = keyed(value, shapes, what, label=label)
    inputs = {name: as_inputs(each, shapes[name], described(what, name)) for name, each in given.items()}
    if len({*map(len, inputs.values())}) > 1:
        counts = ", ".join(f"{name} has {len(each):,}" for name, each in inputs.items())
        raise Error(f"{what} must have as many samples each, but {counts}")
    return inputs


def rows_of(arrays: Named[Array], rows: slice | Array | list[int]) -> Named[Array]:
    return for_each(lambda each: each[rows], arrays)


def concatenated(parts: Sequence[Named[Array]]) -> Named[Array]:
    return as_named({name: np.concatenate([by_name(part)[name] for part in parts]) for name in by_name(parts[0])})


def check_finite(values: Array, what: str, namer: Namer = None, first_row: int = 0) -> None:
    if values.dtype.kind == "f" and (found := _first(values, lambda block: ~np.isfinite(block), namer, first_row)):
        raise Error(f"{what} must be finite, but {found}")


def check_sound(samples: Array, what: str) -> None:
    if found := _first(samples, lambda block: np.abs(block) > LOUDEST_SAMPLE, None):
        raise Error(f"{what} are sound, which runs from -1 to 1, but {found}. Divide 16-bit samples by 32768")


def blocks(samples: Array, most: int = _BLOCK, rows: Array | None = None, elements: int = _BLOCK) -> Iterator[Array]:
    """Yields all samples, or those in `rows`, in blocks of at most `most` samples and about `elements` values."""
    count = min(most, max(1, elements * len(samples) // max(1, samples.size)))
    if rows is None:
        return (samples[start : start + count] for start in range(0, len(samples), count))
    return (samples[rows[start : start + count]] for start in range(0, len(rows), count))


def checksum(values: Array, start: int = 0) -> int:
    """The CRC-32 of the bytes in C order, continued from `start`."""
    for block in blocks(values):
        start = crc32(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data, start)
    return start


def shortest_floats(values: Array) -> list[Any]:
    """The shortest decimals that round to the same bits, in nested lists."""
    return list(values.astype(str).astype(float).tolist())


def indices_in(table: Array, keys: Array, missing: int = -1) -> Array:
    """For each key, the index of its first occurrence in `table`."""
    if not len(table):
        return np.full(keys.shape, missing)
    order = np.argsort(table, kind="stable")
    nearest = order[np.searchsorted(table, keys, sorter=order).clip(max=len(order) - 1)]
    return np.where(table[nearest] == keys, nearest, missing)


def is_ignored(targets: Array, ignore: float | None) -> Array:
    """Where the targets have the value that a loss leaves out, which may be NaN."""
    if ignore is None:
        return np.zeros(targets.shape, bool)
    marks: Array = np.isnan(targets) if np.isnan(ignore) else targets == ignore
    return marks


def check_probabilities(targets: Array, what: str) -> None:
    """Soft targets, which must add up to 1 over the classes."""

    def wrong(block: Array) -> Array:
        adds_up: Array = abs(block.sum(axis=1, keepdims=True, dtype=float) - 1) <= _SUM_TOLERANCE
        return ~adds_up | (block < 0)

    if found := _first(targets, wrong, None):
        row = found.partition(" has")[0]
        raise Error(
            f"{what} must mark one class with 1, or have probabilities that add up to 1, but {row} "
            "does not. For several labels at once, end the model in `sigmoid`; for other values, write `loss mse`"
        )


def are_class_labels(targets: Array, output_shape: tuple[int, ...]) -> bool:
    """Class labels give one number where the model gives several channels."""
    channels, *pixels = output_shape
    return channels > 1 and list(targets.shape[1:]) in (pixels, [1, *pixels])


@dataclass(frozen=True)
class TargetRule:
    """What a loss accepts."""

    loss: str
    shape: tuple[int, ...]  # of one sample's targets
    classes: int | None  # None where the targets are values
    ignore: float | None = None
    activation: str | None = None  # values are probabilities, as this function gives them
    are_fractions: bool = False  # values lie from 0 to 1

    def check(self, value: object, count: int, what: str = "the labels", namer: Namer = None) -> Array:
        targets = as_numbers(value, what)
        if targets.shape != (count, *self.shape):
            targets = self._reshaped(targets, count, what)
        if self.classes is None:
            self._check_values(targets, what, namer)
        elif targets.size > _FEW_LABELS or not self._labels.issuperset(targets.ravel().tolist()):
            self._check_labels(targets, self.classes, what, namer)
        return targets

    def _check_values(self, targets: Array, what: str, namer: Namer) -> None:
        def first(wrong: Callable[[Array], Array]) -> str | None:
            return _first(targets, lambda block: wrong(block) & ~is_ignored(block, self.ignore), namer)

        if targets.dtype.kind == "f" and (found := first(lambda block: ~np.isfinite(block))):
            hint = f". To leave such values out, give the {self.loss} loss `ignore=nan`" * (not self.activation)
            raise Error(f"{what} must be finite, but {found}{hint * (' has nan' in found)}")
        if self.are_fractions and (found := first(lambda block: (block < 0) | (block > 1))):
            raise Error(f"{what} must lie from 0 to 1 for {self.loss}, but {found}")
        if self.activation == "softmax":
            check_probabilities(targets, what)

    @cached_property
    def _labels(self) -> frozenset[float | None]:
        return frozenset([*range(self.classes or 0), self.ignore])

    def _reshaped(self, targets: Array, count: int, what: str) -> Array:
        """Accepts targets with or without a channel axis of size 1."""
        found = targets.shape[1:]
        if not targets.ndim or not (found == self.shape or found == (1, *self.shape) or (1, *found) == self.shape):
            expected = f"{'class numbers' if self.classes else 'values'} of shape {_batch_of(self.shape)}"
            raise Error(f"{what} have shape {targets.shape}, but the {self.loss} loss takes {expected}")
        if len(targets) != count:
            raise Error(f"{what} have {len(targets)} rows, but there are {count} inputs")
        return targets.reshape(count, *self.shape)

    def _check_labels(self, labels: Array, classes: int, what: str, namer: Namer) -> None:
        def wrong(block: Array) -> Array:
            outside: Array = (block < 0) | (block >= classes)
            if block.dtype.kind == "f":
                outside |= block != np.floor(block)
            return outside if self.ignore is None else outside & ~is_ignored(block, self.ignore)

        if found := _first(labels, wrong, namer):
            counted = [
                kept for block in blocks(labels) if (kept := np.unique(block[~is_ignored(block, self.ignore)])).size
            ]
            one_based = min(kept[0] for kept in counted) >= 1 and max(kept[-1] for kept in counted) == classes
            hint = ". They look 1-based: subtract 1" if one_based else ""
            rule = f"whole numbers from 0 to {classes - 1}, as the model has {classes} outputs"
            raise Error(f"{what} must be {rule}, but {found}{hint}")


def _first(values: Array, wrong: Callable[[Array], Array], namer: Namer, start: int = 0) -> str | None:
    """Says which value is the first wrong one, if any is."""
    for block in blocks(values):
        if (marks := wrong(block)).any():
            place = np.unravel_index(marks.argmax(), marks.shape)
            row, *within = map(int, place)
            name = f" ({namer(start + row)})" if namer else ""
            return f"row {start + row}{name} has {block[place]!s}" + (f" at {within}" if within else "")
        start += len(block)
    return None


def _batch_of(shape: tuple[int, ...]) -> str:
    return f"(n, {', '.join(map(str, shape))})" if shape else "(n,)"


def _hint(inputs: Array, shape: tuple[int, ...]) -> str:
    if inputs.shape == shape:
        return ". For a single sample, pass x[None]"
    if (1, *inputs.shape[1:]) == shape:
        return ". To add the channel axis, pass x[:, None]"
    if inputs.shape[1:] == (*shape[1:], shape[0]):
        return ". Channels come first: pass np.moveaxis(x, -1, 1)"
    return ""

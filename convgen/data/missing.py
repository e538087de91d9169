"""Missing labels. Where a model has several outputs, a sample may lack the targets of some, which are then NaN."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from convgen.data.split import Split
from convgen.runtime.engine import Array


def missing_rows(targets: Array) -> Array:
    """Marks the samples that have no flat target at all."""
    if targets.dtype.kind != "f" or targets.ndim not in (1, 2):
        return np.zeros(targets.shape[:1], bool)
    return np.asarray(np.isnan(targets).reshape(len(targets), -1).all(axis=1))


def past_missing(splits: Sequence[Split], change: Callable[[Sequence[Split]], Sequence[Split]]) -> list[Split]:
    """Applies a change that knows nothing of missing labels: it sees another sample's label in their place."""
    marks = [missing_rows(split.targets) for split in splits]
    filled = [
        _with_rows(split, mark, np.nan_to_num(split.targets[mark.argmin()])) if mark.any() else split
        for split, mark in zip(splits, marks, strict=True)
    ]
    return [
        _with_rows(split, mark, np.nan) if mark.any() else split
        for split, mark in zip(change(filled), marks, strict=True)
    ]


def _with_rows(split: Split, marks: Array, value: Array | float) -> Split:
    targets = split.targets.astype(np.result_type(split.targets, np.float32))
    targets[marks] = value
    return replace(split, targets=targets)


def marked_as(split: Split, ignore: int | None) -> Split:
    """With the value that the loss ignores, if that is not NaN."""
    if ignore is None or split.targets.dtype.kind != "f" or split.targets.ndim > 2:
        return split
    return replace(split, targets=np.where(np.isnan(split.targets), ignore, split.targets))

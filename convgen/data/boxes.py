"""A detector's targets as an array: for each sample, rows of class, left, top, right, bottom and flag."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from convgen.data.arrays import Namer, TargetRule, as_numbers, blocks, check_finite
from convgen.data.cache import concatenate_blocks, map_blocks
from convgen.errors import Error
from convgen.layers.boxes import CROWD, DIFFICULT, LEAST_ROOM, NO_BOX, BoxColumns, Detector
from convgen.runtime.engine import Array

COLUMNS = len(BoxColumns._fields)
MOST_BOXES = 4096  # in an image, as each is compared with each point in training
_SAMPLES_AT_ONCE = 256
_STAND_INS = 6  # boxes in a random sample
_FORM = "rows of class, left, top, right and bottom"


def room_for(count: int) -> int:
    """The rows for so many boxes. There are few such numbers, as each needs a build."""
    return max(LEAST_ROOM, 1 << (count - 1).bit_length())


def _empty(samples: int, room: int) -> Array:
    targets = np.zeros((samples, room, COLUMNS), np.float32)
    targets[..., 0] = NO_BOX
    return targets


def stacked(rows: Array, counts: Array) -> Array:
    """Targets from the boxes of one sample after another, of which each has so many."""
    starts, room = np.append(0, np.cumsum(counts)), room_for(int(counts.max(initial=1)))

    def pieces() -> Iterator[Array]:
        for first in range(0, max(len(counts), 1), _SAMPLES_AT_ONCE):
            some = counts[first : first + _SAMPLES_AT_ONCE]
            targets = _empty(len(some), room)
            targets[np.arange(room) < some[:, None], : rows.shape[1]] = rows[starts[first] : starts[first + len(some)]]
            yield targets

    return concatenate_blocks(pieces(), len(counts))


def as_boxes(value: object, what: str) -> Array:
    """From an array whose spare rows have the class -1, or from a list with each sample's own rows."""
    if not isinstance(value, list | tuple):
        targets = as_numbers(value, what)
        if targets.ndim != 3 or targets.shape[2] not in (COLUMNS - 1, COLUMNS):
            raise Error(f"{what} have shape {targets.shape}, but a detector takes (n, boxes, 5): {_FORM}")
        return targets
    samples = [as_numbers(each, what) for each in value]
    for number, rows in enumerate(samples):
        if rows.size and (rows.ndim != 2 or rows.shape[1] not in (COLUMNS - 1, COLUMNS)):
            raise Error(f"{what} must have {_FORM} for each sample, but item {number} has shape {rows.shape}")
    filled = [np.pad(rows, ((0, 0), (0, COLUMNS - rows.shape[1]))) for rows in samples if rows.size]
    counts = np.array([len(rows) if rows.size else 0 for rows in samples], int)
    return stacked(np.concatenate([np.empty((0, COLUMNS)), *filled]), counts)


def with_room(targets: Array, room: int, what: str) -> Array:
    """With flags, and with at least so many rows for each sample."""
    if targets.shape[1] > MOST_BOXES:
        raise Error(f"{what} have over {MOST_BOXES:,} boxes for one image, which is the limit. Cut it into tiles")
    room = max(room, room_for(targets.shape[1]))

    def padded(block: Array) -> Array:
        wider = _empty(len(block), room)
        wider[:, : block.shape[1], : block.shape[2]] = block
        return wider

    return targets if targets.shape[1:] == (room, COLUMNS) or not len(targets) else map_blocks(targets, padded)


def renumbered(targets: Array, order: Array) -> Array:
    """`order` has the new number of each class."""

    def changed(block: Array) -> Array:
        new = block.copy()
        new[..., 0] = np.append(order, NO_BOX)[block[..., 0].astype(int)]
        return new

    return targets if np.array_equal(order, np.arange(len(order))) else map_blocks(targets, changed)


def box_counts(targets: Array, classes: int, rows: Array | None = None) -> Array:
    """For each class, its boxes that have no flag."""
    plain = (block[(block[..., 0] >= 0) & (block[..., -1] == 0), 0] for block in blocks(targets, rows=rows))
    return np.asarray(sum(np.bincount(labels.astype(int), minlength=classes) for labels in plain))


def random_boxes(detector: Detector, count: int, random: np.random.Generator) -> Array:
    """Stand-in targets, some of them flagged, and some past the edge."""
    boxes, sides = count * _STAND_INS, np.array(detector.size[::-1])
    centres, halves = random.random((boxes, 2)) * sides, random.uniform(0.05, 0.25, (boxes, 2)) * sides
    labels, flags = random.integers(detector.classes, size=boxes), CROWD * (random.random(boxes) < 1 / _STAND_INS)
    return stacked(np.column_stack([labels, centres - halves, centres + halves, flags]), np.full(count, _STAND_INS))


@dataclass(frozen=True)
class BoxRule(TargetRule):
    def check(self, value: object, count: int, what: str = "the labels", namer: Namer = None) -> Array:
        targets, start, classes = as_numbers(value, what), 0, self.classes or 0
        if len(targets) != count:
            raise Error(f"{what} have {len(targets)} rows, but there are {count} inputs")
        check_finite(targets, what, namer)
        for block in blocks(targets):
            label, left, top, right, bottom, flag = np.moveaxis(block, -1, 0)
            rules = {
                f"a class from 0 to {classes - 1}, or -1 for none": ~np.isin(label, range(NO_BOX, classes)),
                "left below right, and top below bottom": (label >= 0) & ((left >= right) | (top >= bottom)),
                "a flag of 0, 1 or 2": (label >= 0) & ~np.isin(flag, (0, DIFFICULT, CROWD)),
            }
            for rule, wrong in rules.items():
                for row, box in np.argwhere(wrong)[:1].tolist():
                    found = ", ".join(f"{each:g}" for each in block[row, box])
                    raise Error(f"{what} must be {_FORM}, with {rule}, but sample {start + row} has [{found}]")
            start += len(block)
        return targets

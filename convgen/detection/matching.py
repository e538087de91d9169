"""Which objects a detector found and which it missed, at its own threshold. mAP ranks all scores instead."""

from typing import NamedTuple

import numpy as np

from convgen.layers.boxes import CROWD
from convgen.runtime.engine import Array

_LEAST_IOU = 0.5


class Matches(NamedTuple):
    hits: Array  # found boxes that match an object
    extra: Array  # found boxes that match none, nor a flagged box
    missed: Array  # rows of the targets


def matched(targets: Array, found: Array) -> Matches:
    """Each found box in turn, the best first, takes the free object of its class that it overlaps most."""
    targets = targets[targets[:, 0] >= 0]
    own, theirs, flags = found["edges"][:, None], targets[None, :, 1:5], targets[:, 5]
    sides = np.minimum(own[..., 2:], theirs[..., 2:]) - np.maximum(own[..., :2], theirs[..., :2])
    overlaps = sides.clip(0).prod(axis=-1) * (found["label"][:, None] == targets[:, 0])
    area, their_area = ((each[..., 2:] - each[..., :2]).prod(axis=-1) for each in (own, theirs))
    ious = overlaps / np.where(flags == CROWD, area, area + their_area - overlaps)
    is_free, is_hit = flags == 0, np.zeros(len(found), bool)
    for at, row in enumerate(ious):
        if (row * is_free).max(initial=0) >= _LEAST_IOU:
            is_free[(row * is_free).argmax()], is_hit[at] = False, True
    is_excused = (ious[:, flags > 0] >= _LEAST_IOU).any(axis=1)
    return Matches(found[is_hit], found[~is_hit & ~is_excused], targets[is_free])

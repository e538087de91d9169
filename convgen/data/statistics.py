"""What training learns from the data before its first step."""

from collections.abc import Callable

import numpy as np

from convgen.data.arrays import blocks, is_ignored
from convgen.runtime.engine import Array

_BYTES_PER_SUM = 256  # so many bytes add up within 16 bits
_CONSTANT_SCALE = 2**14  # so that the rounding of a large constant to float32 stays far below 1 once it is scaled


def channel_scaling(inputs: Array, rows: Array | None = None) -> tuple[Array, Array]:
    """Each channel's mean and standard deviation over `rows`, or over all. One that never varies is only centred.

    Flat bytes are taken for pixels and share one scale: a border pixel's own deviation is next to nothing.
    """
    channels, is_bytes = inputs.shape[1], inputs.dtype == np.uint8
    by_channel = inputs.reshape(len(inputs), 1 if is_bytes and inputs.ndim == 2 else channels, -1)
    count = len(inputs if rows is None else rows) * by_channel.shape[2]
    mean, variance = (_byte_moments if is_bytes else _moments)(by_channel, rows, count)
    return np.resize(mean, channels), np.resize(_deviation(mean, variance), channels)


def _deviation(mean: Array, variance: Array) -> Array:
    return np.where(variance > 0, np.sqrt(variance.clip(0)), np.maximum(1, np.abs(mean) / _CONSTANT_SCALE))


def class_counts(labels: Array, classes: int, ignore: float | None, rows: Array | None = None) -> Array:
    counted = (
        block.ravel() if ignore is None else block[~is_ignored(block, ignore)] for block in blocks(labels, rows=rows)
    )
    return sum((np.bincount(each.astype(np.int64), minlength=classes) for each in counted), np.zeros(classes, np.int64))


def soft_counts(targets: Array, rows: Array | None = None) -> Array:
    """The sum of each class's probabilities."""
    sums = (block.reshape(*block.shape[:2], -1).sum(axis=(0, 2), dtype=float) for block in blocks(targets, rows=rows))
    return np.asarray(sum(sums))


def target_scaling(targets: Array, ignore: float | None, rows: Array | None) -> tuple[Array, Array]:
    """`channel_scaling` of the values that a loss does not leave out."""
    if ignore is None:
        return channel_scaling(targets, rows)

    def total(term: Callable[[Array], Array]) -> Array:
        flat = (block.reshape(*block.shape[:2], -1).astype(float) for block in blocks(targets, rows=rows))
        return np.asarray(sum(term(each).sum(axis=(0, 2), where=~is_ignored(each, ignore)) for each in flat))

    count = total(np.ones_like).clip(min=1)
    mean = total(np.asarray) / count
    variance = total(lambda values: (values - mean[:, None]) ** 2) / count
    return mean, _deviation(mean, variance)


def balanced_weights(counts: Array) -> Array:
    """Gives every class that occurs the same total weight."""
    return np.where(counts, counts.sum() / np.maximum(counts * np.count_nonzero(counts), 1), 1.0)


def _moments(inputs: Array, rows: Array | None, count: int) -> tuple[Array, Array]:
    """Sums distances from the first value, as plain squares would cancel where the mean dwarfs the spread."""
    first = inputs[0 if rows is None else rows[0], :, :1].astype(np.float64)
    total, squares = np.zeros((2, inputs.shape[1]))
    for block in blocks(inputs, rows=rows):
        distance = block - first
        total += np.einsum("ncp->c", distance)
        squares += np.einsum("ncp,ncp->c", distance, distance)
    return first[:, 0] + total / count, squares / count - (total / count) ** 2


def _byte_moments(inputs: Array, rows: Array | None, count: int) -> tuple[Array, Array]:
    """The mean and variance of bytes, from integer sums, which are exact and several times as fast."""
    sums = np.zeros((2, inputs.shape[1]), np.uint64)
    for block in blocks(inputs, _BYTES_PER_SUM, rows):
        wide = block.astype(np.uint16)
        sums[0] += wide.sum(axis=0, dtype=np.uint16).sum(axis=1, dtype=np.uint64)
        wide *= wide
        sums[1] += wide.sum(axis=0, dtype=np.uint32).sum(axis=1, dtype=np.uint64)
    variance = [(count * squares - total**2) / count**2 for total, squares in sums.T.tolist()]
    return sums[0] / count, np.array(variance)

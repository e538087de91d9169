"""Band matrices that resample one axis, for average pooling, upsampling and cropping."""

from collections.abc import Sequence

import numpy as np

from convgen.graph.geometry import Axis, BandMatrix


def selection(size: int, indices: Sequence[int]) -> BandMatrix:
    return BandMatrix(size, tuple(indices), ((1.0,),) * len(indices))


def nearest(size: int, new_size: int) -> BandMatrix:
    return selection(size, (np.arange(new_size) * size // new_size).tolist())


def linear(size: int, new_size: int, align_corners: bool = False) -> BandMatrix:
    """Linear interpolation, with PyTorch's meaning of `align_corners`."""
    indices = np.arange(new_size)
    if align_corners:
        numerators, steps = indices * (size - 1), max(new_size - 1, 1)
    else:
        numerators, steps = np.clip((2 * indices + 1) * size - new_size, 0, 2 * new_size * (size - 1)), 2 * new_size
    starts, remainders = np.divmod(numerators, steps)
    weights = [(1 - fraction, fraction) if fraction else (1.0,) for fraction in (remainders / steps).tolist()]
    return BandMatrix(size, tuple(starts.tolist()), tuple(weights))


def average(axis: Axis, after: int, count_pad: bool) -> BandMatrix:
    """With `ceil`, a window may reach past the padding. That part never counts towards the divisor."""
    firsts = np.arange(axis.windows) * axis.stride - axis.before
    starts = np.maximum(firsts, 0)
    lengths = np.minimum(firsts + axis.kernel, axis.size) - starts
    divisors = np.minimum(firsts + axis.kernel, axis.size + after) - firsts if count_pad else lengths
    bands = list(zip(lengths.tolist(), divisors.tolist(), strict=True))
    weights = {(length, divisor): (1 / divisor,) * length for length, divisor in set(bands)}
    return BandMatrix(axis.size, tuple(starts.tolist()), tuple(map(weights.__getitem__, bands)))

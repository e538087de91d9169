"""The tables by which averaging, upsampling and cropping weigh the cells of one axis."""

from collections.abc import Sequence

import numpy as np

from convgen.graph.geometry import Axis, BandMatrix
from convgen.layers.context import LayerContext, Value


def picked(size: int, cells: Sequence[int]) -> BandMatrix:
    return BandMatrix(size, tuple(cells), ((1.0,),) * len(cells))


def nearest(size: int, results: int) -> BandMatrix:
    return picked(size, (np.arange(results) * size // results).tolist())


def linear(size: int, results: int, align_corners: bool = False) -> BandMatrix:
    """As in PyTorch, the maps' outer edges line up, or else the centres of their corner cells."""
    cells = np.arange(results)
    if align_corners:
        numerators, steps = cells * (size - 1), max(results - 1, 1)
    else:
        numerators, steps = np.clip((2 * cells + 1) * size - results, 0, 2 * results * (size - 1)), 2 * results
    starts, remainders = np.divmod(numerators, steps)
    shares = (remainders / steps).tolist()
    return BandMatrix(
        size, tuple(starts.tolist()), tuple([(1 - share, share) if share else (1.0,) for share in shares])
    )


def averaged(axis: Axis, after: int, count_pad: bool) -> BandMatrix:
    """What hangs over the padding never counts."""
    firsts = np.arange(axis.windows) * axis.stride - axis.before
    starts = np.maximum(firsts, 0)
    lengths = np.minimum(firsts + axis.kernel, axis.size) - starts
    divisors = np.minimum(firsts + axis.kernel, axis.size + after) - firsts if count_pad else lengths
    bands = list(zip(lengths.tolist(), divisors.tolist(), strict=True))
    weights = {(length, divisor): (1 / divisor,) * length for length, divisor in set(bands)}
    return BandMatrix(axis.size, tuple(starts.tolist()), tuple(map(weights.__getitem__, bands)))


def resampled(ctx: LayerContext, x: Value, blends: Sequence[BandMatrix]) -> Value:
    """`blends` has one table for each of the user's axes."""
    return Value(ctx.build.resample(x.tensor, blends), (x.channels, *(len(blend.starts) for blend in blends)))

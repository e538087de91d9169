"""Scales target images into the range that the model's last layer can reach."""

from dataclasses import replace

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.model_spec import ModelSpec
from convgen.data.split import Split
from convgen.data.storage import map_blocks
from convgen.errors import Error
from convgen.runtime.engine import Array

_BYTES = (0, 255)
_OVERSHOOT = 0.05  # of the range: resampling and rounding leave values so far outside it
_OUTLIERS = 0.01  # of the values that are not 0


def in_output_range(split: Split, spec: ModelSpec) -> Split:
    """Pixels keep their own units, unless the last layer cannot reach those."""
    black, white = spec.pixel_range
    if (black, white) == _BYTES:
        return split
    low, high = spec.target_range or spec.schema.target_range or _inferred_range(split, spec)
    schema = replace(split.schema, pixel_range=(black, white), target_range=(low, high))
    targets, dtype, slack = split.targets, np.dtype(spec.precision).type, _OVERSHOOT * (white - black)
    if (low, high) != (black, white):
        targets = map_blocks(targets, lambda block: (block - dtype(low)) * dtype(white - black) / (high - low) + black)
    if targets.min() < black or targets.max() > white:  # binary cross-entropy takes no overshoot

        def clipped(block: Array) -> Array:
            inside = block.clip(black, white)
            return np.where(np.abs(block - inside) <= slack, inside, block)

        targets = map_blocks(targets, clipped)
    return replace(split, targets=targets, schema=schema)


def _inferred_range(split: Split, spec: ModelSpec) -> tuple[float, float]:
    """The targets' black and white, judged by 99% of the values, so that outliers change nothing."""
    (black, white), targets = spec.pixel_range, split.targets
    if spec.schema.version == 1:
        return (black, white) if black <= targets.min() and targets.max() <= white else _BYTES
    if split.paths and split.schema.image.target_white:
        return 0, split.schema.image.target_white
    if _share_outside(targets, black, white) <= _OUTLIERS:
        return black, white
    if _share_outside(targets, 0, 255) <= _OUTLIERS:
        are_pixels = targets.dtype == np.uint8 or len(spec.input_shape) == 3
        if are_pixels and _share_outside(targets, 0, 16 if targets.dtype == np.uint8 else 127) > _OUTLIERS:
            return _BYTES
    least, most = targets.min(), targets.max()
    raise Error(
        f"the model's outputs lie from {black:g} to {white:g}, but the targets in {split.origin} run from {least:g} to "
        f"{most:g}. Give the values for black and white, as in `target_range {least:g} {most:g}`, "
        "or end the model in a convolution or a dense layer, with `loss mse`"
    )


def _share_outside(values: Array, low: float, high: float) -> float:
    """The fraction of nonzero values outside a range. Zeros would dominate a sparse image in any units."""
    slack, outside, counted = _OVERSHOOT * (high - low), 0, 0
    for block in blocks(values):
        outside += int(np.count_nonzero((block < low - slack) | (block > high + slack)))
        counted += int(np.count_nonzero(block))
    return outside / max(counted, 1)

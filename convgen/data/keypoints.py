"""Checks that keypoints lie on the model's input as `augment keypoints` says, so that they move with it."""

import numpy as np

from convgen.data.arrays import blocks, is_ignored
from convgen.data.schema import ModelSpec, sizes
from convgen.data.split import Split
from convgen.errors import Error
from convgen.layers.coordinates import Units

_FRACTION = 1.5  # a keypoint may lie somewhat outside its image


def check_keypoints(units: Units, spec: ModelSpec, train: Split, ignore: float | None) -> None:
    known = (block[~is_ignored(block, ignore)] for block in blocks(train.targets))
    low, high = np.transpose([(each.min(initial=0), each.max(initial=0)) for each in known])
    low, high, side = low.min(), high.max(), max(spec.input_shape[1:])
    scale = 1 if units == "fractions" else side
    if high > _FRACTION * scale or low < (1 - _FRACTION) * scale or (units == "pixels" and high <= _FRACTION):
        raise Error(
            f"the keypoints in {train.where} run from {low:g} to {high:g}, but `augment keypoints {units}` takes them "
            f"from 0 to {scale}. It takes the input's `pixels`, or `fractions` of the image's sides"
        )
    if not train.paths:
        return
    from convgen.data.readers.images.files import image_size
    from convgen.data.readers.images.transform import ImageTransform

    transform, (rows, columns) = ImageTransform.of_inputs(spec, train.where), spec.input_shape[1:]
    for path in train.paths:
        height, width = image_size(path)
        fills = np.allclose(transform.frame(width, height), (0, 0, columns, rows), atol=0.5)
        if (height, width) != (rows, columns) and not (units == "fractions" and fills):
            raise Error(
                f"{path} is resized from {height}x{width} to {sizes((rows, columns))}, and its keypoints are not. "
                "Give them as `fractions` of the image's sides, with `resize stretch`"
            )

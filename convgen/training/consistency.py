"""Refuses settings that would give a wrong result on the data in hand."""

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.statistics import channel_scaling
from convgen.errors import Error
from convgen.layers.arguments import written
from convgen.layers.augmentations import recipe_for
from convgen.training.learner import Learner
from convgen.training.preparation import Material

_SAMPLES_SEEN = 256
_PIXEL_SPREAD = 10  # a standard deviation that values from 0 to 1 cannot have, and that bytes exceed
_FLOAT32_STEPS = 2**19  # a spread so many times below the mean has only 16 values in float32


def check_settings(learner: Learner, material: Material) -> None:
    _check_augmentation(learner, material)
    _check_fixed_scaling(learner, material)
    _check_target_precision(learner, material)


def _check_augmentation(learner: Learner, material: Material) -> None:
    """Maps move with their inputs and classes hold anywhere, but a value may be a coordinate, or an angle."""
    recipe, train = recipe_for(learner.settings.augment, learner.input_shape), material.train
    is_map = len(learner.output_shape) == len(learner.input_shape)
    if not recipe.moves or recipe.keeps_targets or is_map or material.task.loss.takes_classes:
        return
    if not all(np.isin(block, (0, 1)).all() for block in blocks(train.targets)):
        raise Error(
            f"`augment` flips, shifts, crops or turns the samples, but cannot move the values that {train.origin} has "
            "as targets. If those stay the same, as an age or a count does, add `augment keep_targets`. If they are "
            "coordinates, sizes or angles, keep only `cutout`, `brightness` and `contrast`"
        )


def _check_fixed_scaling(learner: Learner, material: Material) -> None:
    """Numbers for pixels from 0 to 1 on pixels from 0 to 255, or the reverse."""
    scaling, train = learner.settings.normalize, material.train
    if scaling.learn or len(learner.input_shape) != 3:
        return
    inputs = next(blocks(train.inputs, rows=train.rows[:: len(train) // _SAMPLES_SEEN + 1]))
    if max(scaling.std) < 1 and max(scaling.mean) <= 1 and inputs.std() > _PIXEL_SPREAD and inputs.min() >= 0:
        white = train.schema.image.white or 255
        mean, std = (written([round(value * white, 4) for value in each]) for each in (scaling.mean, scaling.std))
        raise Error(
            f"`normalize` has numbers for values from 0 to 1, but the inputs in {train.origin} reach {inputs.max():g}. "
            f"For pixels from 0 to {white:g}, write `normalize mean={mean} std={std}`"
        )
    if min(scaling.std) > _PIXEL_SPREAD and inputs.dtype.kind == "f" and 0 < np.abs(inputs).max() <= 1:
        raise Error(
            f"`normalize` has numbers for pixels from 0 to 255, but the inputs in {train.origin} lie within 1 of 0. "
            "Multiply them by 255, or write `normalize auto`"
        )


def _check_target_precision(learner: Learner, material: Material) -> None:
    train = material.train
    if material.task.loss.takes_classes or learner.precision != "float32" or train.targets.itemsize <= 4:
        return
    mean, deviation = channel_scaling(train.targets, train.chosen)
    if (np.abs(mean) > _FLOAT32_STEPS * deviation).any():
        raise Error(
            f"the targets in {train.origin} vary too little around {np.abs(mean).max():g} for float32 to tell them "
            "apart. Subtract that from them, or write `precision float64`"
        )

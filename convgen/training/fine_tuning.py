"""Reads new data for weights that were trained on other data."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from convgen.data.names import listed
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.state.model_state import ModelState
from convgen.training.splits import TrainingData


@dataclass(frozen=True)
class StartingWeights:
    """What loaded weights expect of the data."""

    schema: Schema
    keeps_outputs: bool
    may_relabel: bool  # the data may have other classes, or another label, than `schema`
    lacks_scaling: bool  # their input scaling is the identity only because nobody has set it


def splits_for(
    state: ModelState, start: StartingWeights, read: Callable[[Schema | None], TrainingData]
) -> TrainingData:
    """Reads the data as the old was read where that can be done, so that classes keep their outputs."""
    old = start.schema.upgraded()
    splits = _read_as_before(start, read)
    if splits is None or state.settings.label:
        own = read(None)
        if splits is None or own.schema.label_columns != old.label_columns:
            splits = own
    new = splits.schema
    if new.feature_columns != old.feature_columns and sorted(new.feature_columns) == sorted(old.feature_columns):
        order = listed(old.feature_columns)
        raise Error(f"{splits.train.origin} has its columns in another order than the weights were trained on: {order}")
    if start.keeps_outputs and old.class_names and new.class_names != old.class_names:
        if new.class_names:
            change = "has other classes than the weights were trained on, and the outputs take its names"
        else:
            change = f"does not name its classes, so the outputs are no longer called {listed(old.class_names)}"
        state.world.note(f"the data {change}")
    return splits


def _read_as_before(start: StartingWeights, read: Callable[[Schema | None], TrainingData]) -> TrainingData | None:
    old = start.schema.upgraded()
    if not start.keeps_outputs or old.is_blank:
        return None
    if old.kind == "classes" and not all(map(str.isdecimal, old.class_names)):
        with suppress(Error):  # bare numbers may stand for anything, so they do not inherit the names
            splits = read(replace(old, class_names=()))
            if splits.schema.class_names in ((), old.class_names):
                return splits
    with suppress(Error):
        return read(old)
    return None


def settle_missing_scaling(state: ModelState, splits: TrainingData) -> None:
    """For weights with no input scaling, learns one only from pixels: other values may be in the right units."""
    if splits.train.paths or splits.train.inputs.dtype == np.uint8:
        state.settle_scaling(False)
        outcome = "it is learnt from the data. `--normalize` sets another"
    else:
        outcome = "the inputs reach them as they are. `--normalize auto` learns one"
    state.world.note(f"the weights have no input scaling, so {outcome}")

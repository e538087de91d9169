"""Reads new data for weights that were trained on other data."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from convgen.data.names import listed
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.state.model_state import Learner
from convgen.training.preparation import Material


@dataclass(frozen=True)
class Start:
    """What weights from elsewhere expect of the data."""

    schema: Schema
    keeps_outputs: bool
    may_relabel: bool  # the data may have other classes, or another label, than `schema`
    lacks_scaling: bool  # it is the identity only because nobody has set it


def material_for(learner: Learner, start: Start, read: Callable[[Schema | None], Material]) -> Material:
    """Reads the data as the old was read where that can be done, so that classes keep their outputs."""
    old = start.schema.upgraded()
    material = _read_as_before(start, read)
    if material is None or learner.settings.label:
        own = read(None)
        if material is None or own.schema.label_columns != old.label_columns:
            material = own
    new = material.schema
    if new.feature_columns != old.feature_columns and sorted(new.feature_columns) == sorted(old.feature_columns):
        order = listed(old.feature_columns)
        raise Error(
            f"{material.train.origin} has its columns in another order than the weights were trained on: {order}"
        )
    if start.keeps_outputs and old.class_names and new.class_names != old.class_names:
        if new.class_names:
            change = "has other classes than the weights were trained on, and the outputs take its names"
        else:
            change = f"does not name its classes, so the outputs are no longer called {listed(old.class_names)}"
        learner.team.note(f"the data {change}")
    return material


def _read_as_before(start: Start, read: Callable[[Schema | None], Material]) -> Material | None:
    old = start.schema.upgraded()
    if not start.keeps_outputs or old.is_blank:
        return None
    if old.kind == "classes" and not all(map(str.isdecimal, old.class_names)):
        with suppress(Error):  # bare numbers may stand for anything, so they do not inherit the names
            material = read(replace(old, class_names=()))
            if material.schema.class_names in ((), old.class_names):
                return material
    with suppress(Error):
        return read(old)
    return None


def settle_missing_scaling(learner: Learner, material: Material) -> None:
    """Hardly any network is trained on pixels from 0 to 255, while other numbers may well be in its own units."""
    if material.train.paths or material.train.inputs.dtype == np.uint8:
        learner.scaling_is_settled = False
        outcome = "it is learnt from the data. `--normalize` sets another"
    else:
        outcome = "the inputs reach them as they are. `--normalize auto` learns one"
    learner.team.note(f"the weights have no input scaling, so {outcome}")

"""Starts a model from the weights of one whose head may have been different."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from convgen.data.names import listed
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.graph.network import Kind, Variable
from convgen.language import Definition
from convgen.runtime.engine import Array
from convgen.training.learner import Learner
from convgen.training.preparation import Material
from convgen.training.weights import match_weights


@dataclass(frozen=True)
class Transfer:
    values: dict[Variable, Array]
    keeps_outputs: bool  # they still mean what they did
    notes: list[str]


@dataclass(frozen=True)
class Start:
    """What weights from elsewhere expect of the data."""

    schema: Schema
    keeps_outputs: bool
    may_relabel: bool  # the data may have other classes, or another label, than `schema`
    lacks_scaling: bool  # it is the identity only because nobody has set it


def material_for(learner: Learner, start: Start, read: Callable[[Schema | None], Material]) -> Material:
    """Reads the data as the old was read where that can be done, so that classes keep their outputs."""
    old = start.schema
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
    old = start.schema
    if not start.keeps_outputs or old == Schema():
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
    if material.train.inputs.dtype == np.uint8:
        learner.scaling_is_settled = False
        outcome = "it is learnt from the data. `--normalize` sets another"
    else:
        outcome = "the inputs reach them as they are. `--normalize auto` learns one"
    learner.team.note(f"the weights have no input scaling, so {outcome}")


def transfer(definition: Definition, given: Mapping[str, Array], source: str) -> Transfer:
    """The last layers may be new, or of another size, and then start afresh. Any other misfit is refused."""
    saved = {
        layer.name: variables
        for layer in definition.layers[1:]
        if (variables := [each for each in layer.variables if each.kind is not Kind.CONSTANT])
    }

    def fits(layer: str) -> bool:
        return all(each.name in given and given[each.name].shape == each.shape for each in saved[layer])

    layers = list(saved)
    kept = next((layers[:place] for place, layer in enumerate(layers) if not fits(layer)), layers)
    fresh = layers[len(kept) :]
    taken = [definition.input_mean, definition.input_std, *(each for layer in kept for each in saved[layer])]
    names = {variable.name for variable in taken}
    left = [name for name in given if name not in names and not name.endswith(".num_batches_tracked")]
    # An old head has one kernel. With more left over, or with part of a kept layer, these are another model's weights.
    is_other_model = fresh and (not kept or any(map(fits, fresh)) or sum(np.ndim(given[name]) > 1 for name in left) > 1)
    if is_other_model or any(name.rpartition(".")[0] in kept for name in left):
        everything = [*taken, *(each for layer in fresh for each in saved[layer])]
        match_weights(given, everything, [each.name for each in everything[2:]], source)  # which names the misfit
    if frozen := [layer for layer in fresh if all(each.kind is Kind.FIXED for each in saved[layer])]:
        raise Error(f"{source} have nothing that fits {listed(frozen)}, which is frozen and so would stay random")
    notes = (
        [f"{listed(fresh)} start{'s' * (len(fresh) == 1)} afresh: {_misfit(saved[fresh[0]], given, source)}"]
        if fresh
        else []
    )
    if unused := [name for name in left if name.rpartition(".")[0] not in fresh]:
        notes.append(f"the model has no use for {listed(unused)} of {source}")
    values = match_weights({name: given[name] for name in names if name in given}, taken, (), source)
    return Transfer(values, not fresh and not left, notes)


def _misfit(variables: list[Variable], given: Mapping[str, Array], source: str) -> str:
    for variable in variables:
        if variable.name in given and given[variable.name].shape != variable.shape:
            return f"{variable.name} has shape {variable.shape}, but {given[variable.name].shape} in {source}"
    return f"{source} lack {listed([each.name for each in variables if each.name not in given])}"

"""Takes the tensors that fit from the weights of a model whose head may have been different."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from convgen.data.names import listed
from convgen.errors import Error
from convgen.graph.network import Kind, Variable
from convgen.language import Definition
from convgen.runtime.engine import Array
from convgen.training.weights import match_weights


@dataclass(frozen=True)
class Transfer:
    values: dict[Variable, Array]
    keeps_outputs: bool  # they still mean what they did
    notes: list[str]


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

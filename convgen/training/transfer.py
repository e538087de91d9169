"""Takes the tensors that fit from the weights of a model whose head may have been different."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from convgen.data.names import listed
from convgen.errors import Error
from convgen.graph.named import SOLE
from convgen.graph.network import Kind, Variable
from convgen.language import Definition, Layer
from convgen.language.settings import main_shape
from convgen.layers import LAYERS
from convgen.runs.weights import match_weights
from convgen.runtime.engine import Array

_CHANNEL_BY_CHANNEL = ("flatten", "crop", "upsample", "avgpool", "maxpool", "identity", "dropout")


@dataclass(frozen=True)
class Transfer:
    values: dict[Variable, Array]
    keeps_outputs: bool  # they still mean what they did
    notes: list[str]


def transfer(definition: Definition, given: Mapping[str, Array], source: str) -> Transfer:
    """The last layers may be new, or of another size, and then start afresh. Any other misfit is refused."""
    given, notes = _for_grey_input(definition, given, source)
    saved = {
        layer.name: variables
        for layer in definition.layers
        if layer.inputs and (variables := [each for each in layer.variables if each.kind is not Kind.CONSTANT])
    }

    def fits(layer: str) -> bool:
        return all(each.name in given and given[each.name].shape == each.shape for each in saved[layer])

    layers = list(saved)
    fresh = [layer for layer in layers if not fits(layer)]
    are_heads = _are_resized_heads(definition, {layer: saved[layer] for layer in fresh}, given)
    behind = _behind(definition, fresh)
    fresh = [layer for layer in layers if layer in behind]
    kept = [layer for layer in layers if layer not in fresh]
    taken = [*definition.scaling, *(each for layer in kept for each in saved[layer])]
    names = {variable.name for variable in taken}
    left = [name for name in given if name not in names and not name.endswith(".num_batches_tracked")]
    # An old head has one kernel. With more left over, or with part of a kept layer, these are another model's weights.
    kernels = sum(np.ndim(given[name]) > 1 for name in left)
    heads = len(fresh) if are_heads else len(definition.outputs)
    is_other_model = fresh and (not kept or any(map(fits, fresh)) or kernels > heads)
    if is_other_model or any(name.rpartition(".")[0] in kept for name in left):
        _check_flattened_size(definition, fresh[:1], given, source)
        everything = [*taken, *(each for layer in fresh for each in saved[layer])]
        match_weights(
            given, everything, [each.name for each in everything[len(definition.scaling) :]], source
        )  # which names the misfit
    if frozen := [layer for layer in fresh if all(each.kind is Kind.FIXED for each in saved[layer])]:
        raise Error(f"{source} have nothing that fits {listed(frozen)}, which is frozen and so would stay random")
    if fresh:
        notes.append(
            f"{listed(fresh)} start{'s' * (len(fresh) == 1)} afresh: {_misfit(saved[fresh[0]], given, source)}"
        )
    if unused := [name for name in left if name.rpartition(".")[0] not in fresh]:
        notes.append(f"the model has no use for {listed(unused)} of {source}")
    values = match_weights({name: given[name] for name in names if name in given}, taken, (), source)
    return Transfer(values, not fresh and not left, notes)


def with_own_names(definition: Definition, given: Mapping[str, Any]) -> dict[str, Any]:
    """PyTorch's tensors under the model's names, where a name of theirs cannot be a label.

    The numbered members of a container, such as `layer1.0`, are the layers or block calls in that place, in order.
    """
    variables = {each.name: each for each in definition.variables if each.kind is not Kind.CONSTANT}
    own, theirs = (
        _members(name for name, each in variables.items() if each not in definition.scaling),
        _members(map(str, given)),
    )
    renamed = {}
    for name, tensor in given.items():
        *path, role = str(name).split(".")
        old = new = ""
        for part in path:
            old, new = f"{old}{part}.", f"{new}{_own_member(part, theirs[old], own.get(new, []))}."
        variable = variables.get(new + role)
        is_pointwise = variable and len(variable.shape) == 2 and np.shape(tensor) == (*variable.shape, 1, 1)
        own_name = new + role if new + role not in given else name
        renamed[own_name] = np.asarray(tensor)[:, :, 0, 0] if is_pointwise else tensor  # a 1x1 `conv` serves a `dense`
    return renamed


def with_scaling_for_each(definition: Definition, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The scaling of a backbone's sole input goes to each of several inputs that is like the main one."""
    if SOLE in definition.inputs or any(each.name == "input.mean" for each in definition.scaling):
        return given
    tensors, rank = dict(given), len(main_shape(definition.input_shapes.values()))
    for role in ("mean", "std"):
        if (values := tensors.pop(f"input.{role}", None)) is not None:
            alike = (
                name
                for name, shape in definition.input_shapes.items()
                if (len(shape), shape[0]) == (rank, np.size(values))
            )
            tensors = {f"{name}.{role}": values for name in alike} | tensors
    return tensors


def _members(names: Iterable[str]) -> dict[str, list[str]]:
    """For each prefix of the names, the layers or containers directly under it."""
    members: dict[str, dict[str, None]] = defaultdict(dict)
    for name in names:
        prefix = ""
        for part in name.split(".")[:-1]:
            members[prefix][part] = None
            prefix += f"{part}."
    return {prefix: list(parts) for prefix, parts in members.items()}


def _own_member(part: str, theirs: list[str], own: list[str]) -> str:
    if all(map(str.isdecimal, theirs)):
        return dict(zip(sorted(theirs, key=int), own, strict=False)).get(part, part)
    # A layer's kind, such as `conv`, is no label, and the first such layer is `conv1`.
    return f"{part}1" if part in LAYERS and part not in own and f"{part}1" in set(own) - set(theirs) else part


def _behind(definition: Definition, names: Container[str]) -> set[str]:
    """These layers, and all that depend on them."""
    behind = set[str]()
    for layer in definition.layers:
        if layer.name in names or behind.intersection(layer.inputs):
            behind.add(layer.name)
    return behind


def _are_resized_heads(
    definition: Definition, misfits: Mapping[str, list[Variable]], given: Mapping[str, Array]
) -> bool:
    """They differ only in the number of classes, and no other weights follow them. A segmenter may add up several."""
    classes = [shape[0] for shape in definition.output_shapes.values()]
    later = _behind(definition, misfits) - {*misfits}
    if any(
        each.kind is not Kind.CONSTANT for layer in definition.layers if layer.name in later for each in layer.variables
    ):
        return False
    return all(
        each.name in given
        and given[each.name].ndim == len(each.shape)
        and all(new in (old, *classes) for new, old in zip(each.shape, given[each.name].shape, strict=True))
        for variables in misfits.values()
        for each in variables
    )


def _check_flattened_size(definition: Definition, suspects: list[str], given: Mapping[str, Array], source: str) -> None:
    flattens = {layer.name for layer in definition.layers if layer.kind == "flatten"}
    for layer in definition.layers:
        if layer.kind in ("dropout", "identity") and layer.inputs[0] in flattens:
            flattens.add(layer.name)
        if layer.name in suspects and layer.kind == "dense" and layer.inputs[0] in flattens:
            weight = layer.variables[0]
            if (old := given.get(weight.name)) is not None and old.ndim == 2 and old.shape[1] != weight.shape[1]:
                raise Error(
                    f"{source} do not fit this model: {layer.name} takes {old.shape[1]} flattened values there, but "
                    f"gets {weight.shape[1]} here. A model that flattens a map keeps its input's size and its widths"
                )


def _for_grey_input(
    definition: Definition, given: Mapping[str, Array], source: str
) -> tuple[Mapping[str, Array], list[str]]:
    """RGB weights, changed to compute on one channel what they computed on three equal ones. Others stay as they are.

    The colours' scalings differ from the grey one by a gain and an offset. The gains go into the first kernels, and the
    offsets into their biases, which is exact except where a kernel hangs over the padding.
    """
    if SOLE not in definition.inputs:
        return given, []
    firsts = _first_layers(definition)
    kernels = [layer.variables[0] for layer in firsts]
    are_rgb = (
        each.name in given and given[each.name].shape == (each.shape[0], 3 * each.shape[1], *each.shape[2:])
        for each in kernels
    )
    if definition.input_shape[0] != 1 or len(definition.input_shape) != 3 or not firsts or not all(are_rgb):
        return given, []
    mean_name, std_name = definition.input_mean.name, definition.input_std.name
    mean, std = (np.asarray(given.get(*each), float) for each in ((mean_name, [0] * 3), (std_name, [1] * 3)))
    if not mean.shape == std.shape == (3,):
        return given, []
    grey = {name: values.mean(keepdims=True) for name, values in ((mean_name, mean), (std_name, std)) if name in given}
    notes = [f"{source} are for RGB, so {listed([each.name for each in kernels])} now adds up the three colours"]
    for layer, kernel in zip(firsts, kernels, strict=True):
        by_colour = given[kernel.name].astype(float).reshape(kernel.shape[0], 3, -1)
        grey[kernel.name] = (std.mean() / std @ by_colour).reshape(kernel.shape)
        offset = by_colour.sum(2) @ ((mean.mean() - mean) / std)
        readers = [each for each in definition.layers if layer.name in each.inputs]
        statistics = [f"{each.name}.running_mean" for each in readers]
        if len(layer.variables) > 1 and (bias := layer.variables[1].name) in given:
            grey[bias] = given[bias] + offset
        elif readers and all(name in given and given[name].shape == offset.shape for name in statistics):
            grey |= {name: given[name] - offset for name in statistics}
        elif len(layer.variables) > 1:
            grey[layer.variables[1].name] = offset
        elif not np.allclose(offset, 0, atol=1e-6):
            notes.append(f"{layer.name} has no bias to make up for the colours' different means. Give it `bias=true`")
    return {**given, **grey}, notes


def _first_layers(definition: Definition) -> list[Layer]:
    """The convolutions and dense layers that get the input's channels, unmixed."""
    unmixed, firsts = {definition.layers[0].name}, []
    for layer in definition.layers[1:]:
        if layer.inputs[0] in unmixed:
            if layer.kind in _CHANNEL_BY_CHANNEL:
                unmixed.add(layer.name)
            elif layer.kind in ("conv", "dense"):
                firsts.append(layer)
    return firsts


def _misfit(variables: list[Variable], given: Mapping[str, Array], source: str) -> str:
    for variable in variables:
        if variable.name in given and given[variable.name].shape != variable.shape:
            return f"{variable.name} has shape {variable.shape}, but {given[variable.name].shape} in {source}"
    return f"{source} lack {listed([each.name for each in variables if each.name not in given])}"

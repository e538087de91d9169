"""Finds the number for `let classes = auto(N)`, from data or from weights."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np

from convgen.data.classes import distinct_labels
from convgen.data.names import name_key
from convgen.data.readers.errors import BadImages
from convgen.data.schema import ModelSpec, Schema
from convgen.data.sources import Dataset, Source, open_dataset
from convgen.data.split import Split
from convgen.errors import Error
from convgen.graph.named import SOLE
from convgen.language import Definition
from convgen.state.model_spec import spec_of
from convgen.state.model_state import ModelState
from convgen.util.progress import without_notes

_ANY_CLASSES = 100_000
# The counts of classes that masks are tried with. 48 fits small class numbers. Masks of other greys or of colours fit
# only their exact count, and 255 fits any class numbers but the void.
_MASK_ROOMS = (48, *range(3, 17), 2, 255)


def auto_outputs(
    definition: Definition, lets: Sequence[str], with_lets: Callable[[Mapping[str, int]], Definition]
) -> dict[str, tuple[str, ...]]:
    """The outputs whose channels follow these `auto` lets, with the lets of each. A sole output has them all."""
    if SOLE in definition.outputs:
        return {SOLE: tuple(lets)}
    found: dict[str, tuple[str, ...]] = {}
    for let in lets:
        for name, shape in definition.output_shapes.items():
            with suppress(Error):
                if with_lets({let: shape[0] + 1}).output_shapes[name][0] == shape[0] + 1:
                    found[name] = (let,)
                    break
    return found


def classes_in_data(state: ModelState, data: Source, known: Schema | None, output: str = SOLE) -> int | None:
    """None if the data has no classes, or cannot be read; training then says why.

    `known` is that of the starting weights, which keep their outputs for data that has only classes of theirs.
    """
    if stated := state.settings.of(output).class_names:
        return len(stated) if state.output_shapes[output][0] > 1 else None
    dataset, whole = open_dataset(data), spec_of(state, None, known).changed(lacks_scaling=False)
    spec, known = whole.of(output), known and known.of(output)
    if spec.target_type == "boxes":
        return _box_classes(dataset, spec, known)
    outputs, *pixels = spec.output_shape
    # Readers take the number of outputs as evidence, so the model's own is tried first. But two would take
    # the greys of other classes for soft edges.
    rooms = [*[outputs] * (outputs != 2), *_MASK_ROOMS] if spec.gives_map else [outputs, _ANY_CLASSES]
    for room in dict.fromkeys(rooms):
        with suppress(Error), without_notes():
            try:
                parts = _labelled_parts(dataset, whole.for_output(output, replace(spec, output_shape=(room, *pixels))))
                splits = [each.of(output) for each in parts]
            except BadImages:
                if spec.gives_map:  # masks that do not fit this number are reported as bad ones
                    continue
                return None
            if _are_known(splits, known):
                return None
            count = _count(splits, spec)
            return None if not count or count < 2 or (outputs, count) == (1, 2) else count
    return None


def _are_known(splits: list[Split], known: Schema | None) -> bool:
    names = {name_key(name) for split in splits for name in split.schema.class_names}
    return bool(known and names and names <= set(map(name_key, known.class_names)))


def _box_classes(dataset: Dataset, spec: ModelSpec, known: Schema | None) -> int | None:
    with suppress(Error), without_notes():
        splits = _labelled_parts(dataset, spec)
        if splits[0].is_as_given:
            return int(splits[0].targets[..., 0].max(initial=0)) + 1
        return None if _are_known(splits, known) else _named_classes(splits)
    return None


def _named_classes(splits: list[Split]) -> int:
    names = {name for split in splits for name in split.schema.class_names}
    return len(names if all(len(name) == 1 for name in names) else set(map(name_key, names)))


def _labelled_parts(dataset: Dataset, spec: ModelSpec) -> list[Split]:
    if not (train := dataset.read(spec, "train")):
        return []
    others = dataset.read(spec.knowing(train.schema), "validation", "test")
    return [train, others] if others else [train]


def _count(splits: list[Split], spec: ModelSpec) -> int | None:
    if not splits or splits[0].schema.kind in ("image", "input"):
        return None
    schema, targets = splits[0].schema, splits[0].targets
    if schema.class_names:
        return _named_classes(splits)
    if listed := schema.mask.colors or schema.mask.values:
        return len(listed)
    pixels = prod(spec.output_shape[1:])
    if targets.ndim == len(spec.output_shape) + 1 and targets[:1].size > pixels:  # one-hot, or several labels
        return int(targets.shape[1])
    if spec.output_shape[0] == 1 or targets.dtype.kind not in "buif":
        return None
    found = distinct_labels(splits, schema.mask.ignore if spec.ignore is None else spec.ignore)
    if not len(found) or (found % 1 != 0).any() or found[-1] >= _ANY_CLASSES:
        return None
    if schema.kind == "mask" and splits[0].paths and found.tolist() == [0, 255]:  # black and white volumes
        return 2
    are_names = found[0] != 0 and schema.has_class_labels and not splits[0].is_as_given  # such as 1 to N in a file
    return len(found) if are_names else int(found[-1]) + 1


def classes_in_weights(
    definition: Definition, count: int, with_one_more: Callable[[], Definition], tensors: Mapping[str, object]
) -> int | None:
    """The size that the tensors have along an axis that follows the number of classes, if the model's differs."""
    shapes = {name: np.shape(tensor) for name, tensor in tensors.items()}  # type: ignore[call-overload]
    if all(shapes.get(each.name, each.shape) == each.shape for each in definition.variables):
        return None
    for own, larger in zip(definition.variables[::-1], with_one_more().variables[::-1], strict=False):
        for size, other, given in zip(own.shape, larger.shape, shapes.get(own.name, ()), strict=False):
            if (size, other) == (count, count + 1):
                return int(given) or None
    return None

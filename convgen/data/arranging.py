"""Puts what a reader found into the model's shapes and units, and its classes into the model's order."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.dataset import Split
from convgen.data.names import in_order, listed, loosely, tidy
from convgen.data.needs import Needs, Unlabelled, sizes
from convgen.data.schema import Kind
from convgen.data.storage import converted, readable
from convgen.errors import Error
from convgen.progress import note
from convgen.runtime.engine import Array


def shaped(samples: Array, shape: tuple[int, ...], what: str) -> Array | None:
    """The samples in `shape`, if their own tells how: by an axis of one, by moving the channels, or by flattening."""
    found = samples.shape[1:]
    squeezed = [[size for size in each if size != 1] for each in (found, shape)]
    if squeezed[0] == squeezed[1] or (prod(found) == prod(shape) and 1 in (len(found), len(shape))):
        return readable(samples, what).reshape(-1, *shape)
    if found == (*shape[1:], *shape[:1]):
        return readable(np.moveaxis(samples, -1, 1), what)
    return None


def arranged_inputs(samples: Array, shape: tuple[int, ...], origin: str) -> Array:
    inputs = shaped(samples, shape, f"the inputs in {origin}")
    if inputs is None:
        found = samples.shape[1:]
        ends_in_channels = len(found) > 1 and found[-1] < found[0]
        fitting = (found[-1], *found[:-1]) if ends_in_channels else found
        hint = f". They would fit `input {sizes(fitting)}`" * (len(found) == len(shape))
        raise Error(f"the samples of {origin} are {sizes(found)}, but the model's input is {sizes(shape)}{hint}")
    return inputs


def arranged(split: Split, needs: Needs) -> Split:
    """For samples from files."""
    if split.schema.kind == "input" and not needs.may_copy_input:
        raise Unlabelled(f"{split.origin} has no labels, and the model's output is not of its input's size")
    inputs = arranged_inputs(split.inputs, needs.input_shape, split.origin)
    if not needs.known:
        _point_out_order(split, needs.input_shape)
    split = replace(split, inputs=inputs, schema=replace(split.schema, resize=needs.resize))
    if split.schema.kind == "input" or _labels_are_of_no_use(split, needs):
        return own_targets(split, needs)
    split = _with_targets(split, needs)
    return _in_units(split, needs) if split.schema.kind == "image" else split


def _point_out_order(split: Split, shape: tuple[int, ...]) -> None:
    """Where the samples' shape does not tell which axis the channels are."""
    found = split.inputs.shape[1:]
    if 1 < shape[0] < prod(shape) and (len(found) == 1 or found == shape == (*shape[1:], shape[0])):
        note(f"each sample of {split.origin} is read as {sizes(shape)}: all of its first channel, then all of the next")


def own_targets(split: Split, needs: Needs) -> Split:
    if not needs.known:
        note(f"each input is its own target, as there are none of the output's shape in {split.origin}")
    schema = replace(split.schema, kind="input", class_names=())
    return _in_units(replace(split, targets=split.inputs.reshape(-1, *needs.output_shape), schema=schema), needs)


def _labels_are_of_no_use(split: Split, needs: Needs) -> bool:
    """As a digit's class is to an autoencoder. A flat output must be far too large for the classes."""
    targets = split.targets
    if not needs.may_copy_input or needs.schema.kind == "input":
        return needs.may_copy_input
    if targets.size != len(targets) or split.schema.kind in ("mask", "image"):
        return False
    if len(needs.output_shape) > 1:
        return True
    return needs.classes > 2 * (len(split.schema.class_names) or len(np.unique(targets)))


def _with_targets(split: Split, needs: Needs) -> Split:
    targets, schema, what = split.targets, split.schema, f"the labels in {split.origin}"
    channels, *pixels = shape = needs.output_shape
    if targets.dtype.kind in "US":
        names, targets = np.unique(targets, return_inverse=True)
        names = np.strings.decode(names, "utf-8", "replace") if names.dtype.kind == "S" else names
        schema = replace(schema, class_names=tuple(map(tidy, names.tolist())))
    kind: Kind
    if schema.kind == "labels" and needs.wants != "classes":
        kind, targets = "labels", readable(targets, what)
    elif channels > 1 and (labels := shaped(targets, tuple(pixels), what)) is not None:
        kind, targets = "mask" if needs.gives_map else "classes", labels
    elif (values := shaped(targets, shape, what)) is None:
        return replace(split, targets=readable(targets, what))  # the loss says what it takes
    elif needs.wants == "classes":
        kind, targets = "mask" if needs.gives_map else "classes", _hot_channels(values, what)
    else:
        kind, targets = _kind_of(values, split, needs, named=bool(schema.class_names)), values
    return replace(split, targets=targets, schema=replace(schema, kind=kind))


def _kind_of(values: Array, split: Split, needs: Needs, *, named: bool) -> Kind:
    if split.schema.kind in ("mask", "image", "values"):
        return split.schema.kind
    if len(needs.output_shape) == 3 and needs.gives_map:
        binary = values.dtype == np.uint8 and values.shape[1] == 1 and values.max() <= 1
        return needs.schema.kind or ("mask" if binary else "image" if values.dtype == np.uint8 else "values")
    return "classes" if named else "labels" if needs.wants == "shares" else "values"


def _hot_channels(values: Array, what: str) -> Array:
    start = 0
    for block in blocks(values):
        if (wrong := (block.sum(axis=1) != 1) | (np.count_nonzero(block, axis=1) != 1)).any():
            raise Error(
                f"{what} must mark one class with 1 and the others with 0, but row {start + np.argwhere(wrong)[0, 0]} "
                "does not. For several labels at once, end the model in `sigmoid`"
            )
        start += len(block)
    return converted(values, lambda block: block.argmax(axis=1))


def _in_units(split: Split, needs: Needs) -> Split:
    """Pixels keep their own units, unless the model's last layer cannot reach those."""
    (black, white), targets = needs.pixel_range, split.targets
    if (black, white) == (0, 255):
        return split
    schema = replace(split.schema, pixel_range=(black, white))
    least, most = targets.min(), targets.max()
    if black <= least and most <= white:
        return replace(split, schema=schema)
    if least < 0 or most > 255 or (targets.dtype != np.uint8 and len(needs.input_shape) < 3):
        raise Error(
            f"the model's outputs lie from {black:g} to {white:g}, but the targets in {split.origin} run from "
            f"{least:g} to {most:g}. End it in a convolution or a dense layer, with `loss mse`"
        )
    span, dtype = white - black, np.dtype(needs.precision).type
    return replace(split, targets=converted(targets, lambda block: block * dtype(span) / 255 + black), schema=schema)


def with_shared_classes(splits: Sequence[Split], needs: Needs) -> list[Split]:
    """Numbers the classes of all splits alike, by name, and as the model has learnt them if it has."""
    known = needs.schema.class_names
    named = [split for split in splits if split.schema.kind in ("classes", "labels") and split.schema.class_names]
    if not named:
        return [_numbers_as_names(split, known) for split in splits]
    found = [*dict.fromkeys(name for split in named for name in split.schema.class_names)]
    room = needs.classes if named[0].schema.kind == "classes" else needs.output_shape[0]
    names = known or _new_names(found, named, room, by_number=bool(needs.known) or len(named) < len(splits))
    places = {loosely(name): at for at, name in enumerate(names)} | {name: at for at, name in enumerate(names)}
    result = []
    for split in splits:
        if own := split.schema.class_names:
            order = [places.get(name, places.get(loosely(name), places.get(name.lstrip("0") or "0"))) for name in own]
            if None in order:
                raise Error(
                    f"{split.origin} has the class {own[order.index(None)]}, "
                    f"which the model did not learn. Its classes are {listed(names, 12)}"
                )
            split = _renumbered(split, np.array(order), room)
        else:
            split = _numbers_as_names(split, tuple(names))
        result.append(replace(split, schema=replace(split.schema, class_names=tuple(names))))
    return result


def _new_names(found: list[str], splits: Sequence[Split], room: int, *, by_number: bool) -> tuple[str, ...]:
    """`by_number`: other samples, or the weights, know the classes only by their numbers."""
    origin, first = splits[0].origin, splits[0].schema.class_names
    if splits[0].schema.kind == "classes" and all(_is_number(name) and int(name) < room for name in found):
        spelt = {int(name): name for name in found}
        return tuple(spelt.get(number, str(number)) for number in range(room))
    if len(found) > room or (len(found) < room and all(len(name) > 1 for name in found)):
        spellings: dict[str, str] = {}
        for name in found:
            spellings.setdefault(loosely(name), name)
        found = [*spellings.values()]
    hint = f"Give its last layer {len(found)} outputs"
    if len(found) > room or (by_number and len(found) < room):
        if by_number:
            hint = "It knows classes only by number, so each must be there, or be named by its number"
        raise Error(
            f"{origin} has {len(found)} classes ({listed(found, 12)}), but the model has room for {room}. {hint}"
        )
    if len(found) < room:
        note(f"{origin} has {len(found)} classes, so {room - len(found)} of the model's outputs have none. {hint}")
    if unseen := [name for name in found if loosely(name) not in {*map(loosely, first)}]:
        note(f"{origin} has no samples of {listed(unseen)} to learn from")
    in_own_order = splits[0].schema.label_columns == first or [*first] not in (in_order(first), sorted(first))
    names = tuple(found if in_own_order else in_order(found))
    if by_number:
        _point_out_numbering(origin, names)
    return names


def _point_out_numbering(origin: str, names: tuple[str, ...]) -> None:
    pairs = listed([f"{number} is {name}" for number, name in enumerate(names)], 12)
    note(f"class numbers are matched to names by their order, for {origin}: {pairs}")


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10


def _renumbered(split: Split, order: Array, room: int) -> Split:
    if split.schema.kind == "labels":
        moves = np.zeros((len(order), room), split.targets.dtype)
        moves[np.arange(len(order)), order] = 1
        same = np.array_equal(order, np.arange(room))
        return split if same else replace(split, targets=converted(split.targets, lambda block: block @ moves))
    if np.array_equal(order, np.arange(len(order))):
        return split
    return replace(split, targets=converted(split.targets, lambda block: order[block.astype(np.int64)]))


def _numbers_as_names(split: Split, names: tuple[str, ...]) -> Split:
    """Labels 1 to 10 in a table, for a model that learnt from folders named 1 to 10."""
    if split.schema.kind != "classes" or not names:
        return split
    split = replace(split, schema=replace(split.schema, class_names=names))
    if not all(map(_is_number, names)):
        _point_out_numbering(split.origin, names)
        return split
    numbers = np.array([int(name) for name in names])
    if not (known := np.isin(split.targets, numbers)).all():
        row = int(known.argmin())
        raise Error(
            f"row {row} of {split.origin} has {split.targets.flat[row]}, but the classes are {listed(names, 12)}"
        )
    order = np.argsort(numbers)
    return replace(split, targets=order[np.searchsorted(numbers, split.targets, sorter=order)])

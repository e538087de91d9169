"""Gives each class of the data one of the model's outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convgen.data.arrays import are_class_labels, blocks, indices_in
from convgen.data.boxes import renumbered
from convgen.data.cache import map_blocks
from convgen.data.missing import marked_as, past_missing
from convgen.data.names import group_by, listed, name_key, natural_sorted
from convgen.data.schema import ModelSpec
from convgen.data.split import Split
from convgen.errors import Error
from convgen.graph.named import SOLE
from convgen.runtime.engine import Array
from convgen.util.progress import note


def with_shared_classes(splits: Sequence[Split], spec: ModelSpec) -> list[Split]:
    """Numbers the classes of all splits alike, by name, and as the model has learnt them if it has."""
    if lacking := [(name, each) for each in splits for name in splits[0].by_output if name not in each.by_output]:
        raise Error(f"{lacking[0][1].where} has no targets for {lacking[0][0]}, unlike {splits[0].where}")
    names = splits[0].by_output or [SOLE]
    numbered = {
        name: _numbered_past_missing([each.of(name) for each in splits], spec.of(name))
        if name
        else _numbered(splits, spec)
        for name in names
    }
    return [split.with_outputs({name: numbered[name][at] for name in names}) for at, split in enumerate(splits)]


def _numbered_past_missing(splits: Sequence[Split], spec: ModelSpec) -> list[Split]:
    return [marked_as(each, spec.ignore) for each in past_missing(splits, lambda filled: _numbered(filled, spec))]


def _numbered(splits: Sequence[Split], spec: ModelSpec) -> list[Split]:
    room = spec.output_shape[0] if splits[0].schema.kind == "labels" else spec.classes
    if len(spec.class_names) > room:
        raise Error(f"`class_names` has {len(spec.class_names)} names, but the model has room for {room}")
    names = spec.class_names or spec.schema.class_names or _inferred_names(splits, spec, room)
    splits = [_from_numerals(each, names, spec) if each.is_as_given else each for each in splits]
    return [_renumbered(split, names, room, spec.ignore) for split in splits]


def _from_numerals(split: Split, names: tuple[str, ...], spec: ModelSpec) -> Split:
    """A pair of arrays has the outputs' numbers. Where the classes are called 1 to N or the like, it may have those."""
    names = split.schema.class_names or names
    is_one_each = are_class_labels(split.targets, spec.output_shape) or spec.output_shape == (1,)
    if spec.target_type == "boxes" or not (is_one_each and names and all(map(_is_integer, names))):
        return split
    numerals, outputs = np.array([*map(int, names)]), np.arange(spec.classes)
    found = distinct_labels([split], spec.ignore)
    if np.isin(numerals, outputs).all() or not np.isin(found, numerals).all():
        return split
    if np.isin(found, outputs).all() and (indices_in(numerals, found) != found).any():
        raise Error(
            f"the labels in {split.where} may be the names of the classes, which are {listed(names, 12)}, or the "
            "outputs' numbers, from 0. Give samples of every class, or save the arrays as a .npz file, which has names"
        )
    return replace(split, targets=_by_numeral(split, names, spec.ignore))


def distinct_labels(splits: Sequence[Split], ignore: int | None) -> Array:
    labels = [np.unique(block) for each in splits for block in blocks(each.targets)]
    found = np.unique(np.concatenate(labels)) if labels else np.empty(0)
    return np.asarray(found[(found != ignore) & ~np.isnan(found)])


def _has_names(split: Split) -> bool:
    schema = split.schema
    return (schema.has_class_labels or schema.kind in ("labels", "boxes")) and bool(schema.class_names)


def _inferred_names(splits: Sequence[Split], spec: ModelSpec, room: int) -> tuple[str, ...]:
    named = [*filter(_has_names, splits)]
    if not named:
        return () if spec.known else _names_for_numbers(splits, room, spec.ignore)
    where, first = named[0].where, named[0].schema.class_names
    found = [*dict.fromkeys(name for split in named for name in split.schema.class_names)]
    by_number = bool(spec.known) or not _has_names(splits[0])  # the weights or the training part know no names
    kind = named[0].schema.kind
    may_be_numbers = kind == "classes" or (kind == "boxes" and len(found) < room)
    if may_be_numbers and all(_is_integer(name) and 0 <= int(name) < room for name in found):
        spelt = {int(name): name for name in found}
        names, is_own_order = [spelt.get(number, str(number)) for number in range(room)], not spec.is_imported
    else:
        names = _distinct(found, room, where, by_number=by_number)
        trained = {*map(name_key, first)}
        if unseen := [name for name in names if name_key(name) not in trained]:
            note(f"{where} has no samples of {listed(unseen)} to learn from")
        # CIFAR's names come in the order of their numbers, and a table's label columns in their own.
        is_own_order = named[0].schema.label_columns == first or [*first] not in (natural_sorted(first), sorted(first))
        is_own_order |= kind == "boxes"
        names = names if is_own_order else natural_sorted(names)
    if spec.class_order:
        return tuple(sorted(names) if spec.class_order == "text" else natural_sorted(names))
    if by_number and not is_own_order and not (spec.is_imported and names == sorted(names)):
        raise Error(
            f"the model knows its classes only by number, but {where} names them: {listed(names, 12)}. Give them in "
            "the order of the outputs with --class-names A,B,... If they were sorted, give `--class-order text` for "
            "10 before 2, as PyTorch's ImageFolder and Keras have it, or `--class-order natural` for 2 before 10"
        )
    return tuple(names)


def _distinct(found: list[str], room: int, where: str, *, by_number: bool) -> list[str]:
    """Spellings that differ only in letter case are one class, unless there is an output for each."""
    if len(found) > room or (len(found) < room and all(len(name) > 1 for name in found)):
        found = [spellings[0] for spellings in group_by(found, name_key).values()]
    hint = f"Give its last layer {len(found)} outputs"
    if len(found) > room or (by_number and len(found) < room):
        if by_number:
            hint = "It knows classes only by number: give all their names, in order, with --class-names A,B,..."
        classes = f"{len(found)} classes ({listed(found, 12)})"
        raise Error(f"{where} has {classes}, but the model has room for {room}. {hint}")
    if len(found) < room:
        note(f"{where} has {len(found)} classes, so {room - len(found)} of the model's outputs have none. {hint}")
    return found


def _names_for_numbers(splits: Sequence[Split], room: int, ignore: int | None) -> tuple[str, ...]:
    """Labels such as 1 to N, or -1 and 1, are names. Class numbers from 0 need none."""
    found = distinct_labels([each for each in splits if each.schema.has_class_labels], ignore)
    if ignore in range(room):  # a class would move onto the ignored number
        return ()
    if not len(found) or (found % 1 != 0).any() or (found[0] >= 0 and found[-1] < room):
        return ()
    if found[0] >= 1 and found[-1] == room:
        return tuple(map(str, range(1, room + 1)))
    return tuple(str(int(number)) for number in found) if len(found) == room else ()


def _renumbered(split: Split, names: tuple[str, ...], room: int, ignore: int | None) -> Split:
    if not names or split.schema.kind not in ("classes", "labels", "mask", "boxes"):
        return split
    targets = split.targets
    if _has_names(split):
        order = _outputs_of(split, names)
        if split.schema.kind == "labels" and not np.array_equal(order, np.arange(room)):
            targets = map_blocks(targets, lambda block: _spread(block, order, room))
        elif split.schema.kind == "boxes":
            targets = renumbered(targets, order)
        elif not np.array_equal(order, np.arange(len(order))):
            targets = map_blocks(targets, lambda block: order[block.astype(np.int64)])
    elif split.schema.has_class_labels and all(map(_is_integer, names)):
        targets = _by_numeral(split, names, ignore)
    return replace(split, targets=targets, schema=replace(split.schema, class_names=names))


def _outputs_of(split: Split, names: tuple[str, ...]) -> Array:
    """The output of each of the split's own classes."""
    own = split.schema.class_names
    places = {name_key(name): at for at, name in enumerate(names)} | {name: at for at, name in enumerate(names)}
    order = [places.get(name, places.get(name_key(name), places.get(name.lstrip("0") or "0"))) for name in own]
    if None in order:
        unknown = f"the class {own[order.index(None)]}, which the model did not learn"
        raise Error(f"{split.where} has {unknown}. Its classes are {listed(names, 12)}")
    return np.array(order)


def _spread(marks: Array, order: Array, room: int) -> Array:
    spread = np.zeros((len(marks), room, *marks.shape[2:]), marks.dtype)
    np.maximum.at(spread.swapaxes(0, 1), order, marks.swapaxes(0, 1))  # two spellings of a label share an output
    return spread


def _is_integer(name: str) -> bool:
    return name.isascii() and name.removeprefix("-").isdigit() and len(name) < 19


def _by_numeral(split: Split, names: tuple[str, ...], ignore: int | None) -> Array:
    """Maps integer labels to outputs, for classes whose names are integers."""
    numerals, first = np.array([int(name) for name in names]), 0
    for labels in blocks(split.targets):
        if (is_unknown := ~np.isin(labels, numerals) & (labels != ignore)).any():
            row, label = first + int(is_unknown.argmax()) // labels[0].size, labels[is_unknown][0]
            place = split.namer(row) if split.log and split.namer else f"row {row} of {split.where}"
            raise Error(f"{place} has {label}, but the classes are {listed(names, 12)}")
        first += len(labels)
    return map_blocks(split.targets, lambda labels: indices_in(numerals, labels, ignore or 0))

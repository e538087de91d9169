"""Which of a table's columns are inputs, labels and neither: as in the training table, or else inferred."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from math import prod

import numpy as np

from convgen.data.listing import is_sample_file
from convgen.data.names import listed, name_key, words
from convgen.data.readers.tabular import label_columns
from convgen.data.readers.tabular.cells import is_missing, is_numeral, is_packed, loose_number, space_separated
from convgen.data.readers.tabular.column_order import order_by_names
from convgen.data.readers.tabular.dialect import MANY_ROWS
from convgen.data.readers.tabular.label_columns import is_id_name, is_label_name
from convgen.data.readers.tabular.table import ColumnIndex, Table
from convgen.data.roles import role_of
from convgen.data.schema import ModelSpec, Schema, is_named, sizes
from convgen.errors import Error
from convgen.util.progress import note

_FILE_WORDS = {
    "file",
    "filename",
    "filepath",
    "filepaths",
    "path",
    "image",
    "img",
    "photo",
    "audio",
    "wav",
    "fname",
    "name",
    "id",
}
_ADDED_ID = "<id>"  # a first column that the training table did not have


@dataclass(frozen=True)
class ColumnRoles:
    features: list[int]  # in the order of the input's values
    labels: list[int]
    packed: int = 0  # the one feature column holds so many numbers
    files: bool = False  # it names images
    ids: int | None = None
    group: int | None = None
    is_ordered: bool = True  # something tells where the channels are; if not, they are taken to come first


def column_roles(table: Table, spec: ModelSpec, *, labelled: bool = True, has_labels: bool = True) -> ColumnRoles:
    """Without `labelled`, labels are found only to be left out. Without `has_labels`, none are looked for."""
    roles = _as_trained(table, spec, labelled) or _inferred(table, spec, labelled, has_labels)
    named = (at for at, name in enumerate(table.names) if "id" in name.lower() and words(name)[-1:] == ["id"])
    ids = (at for at in named if is_id_name(table.names[at]))
    return replace(roles, ids=next((at for at in ids if at not in roles.features), roles.ids))


def _as_trained(table: Table, spec: ModelSpec, labelled: bool) -> ColumnRoles | None:
    """The roles stored with the weights, or None if the model file now states others."""
    known, trained_index, own_index = spec.schema, ColumnIndex(spec.schema.columns), ColumnIndex(table.names)

    def trained_names(stated: tuple[str | int, ...]) -> tuple[str, ...]:
        return tuple(known.columns[at] for at in trained_index.among(stated))

    for stated, stored in ((spec.features, known.feature_columns), (spec.label, known.label_columns)):
        if stated and len(found := trained_names(stated)) == len(stated) and found != stored:
            return None
    if len(trained_names(spec.features)) < len(own_index.among(spec.features)) == len(spec.features):
        return None
    if not known.feature_columns or {*trained_names(spec.drop)} & {*known.feature_columns}:
        return None
    if not (names := _names_as_trained(table, spec, labelled=labelled)):
        return None
    places = ColumnIndex(names)
    features, labels = places.among(known.feature_columns), places.among(known.label_columns)
    roles = (_one_column(table, features, spec) if len(features) == 1 else None) or ColumnRoles(features, [])
    if not (roles.files or roles.packed or len(features) == prod(spec.input_shape)):
        return None
    if len(trained_names(spec.label)) < len(own_index.among(spec.label)) == len(spec.label):
        labels = own_index.among(spec.label)
    elif labelled and not known.label_columns and known.kind != "input":  # it learnt from a table for each class
        trained = {*map(places.of, (*known.columns, _ADDED_ID))}
        added = [at for at, name in enumerate(names) if at not in trained and not is_id_name(name)]
        labels = label_columns.labels_beside(table, added, spec)
    elif len(labels) < len(known.label_columns):
        labels = []
    group = trained_index.of(spec.group)
    group_name = spec.group if group is None else known.columns[group]
    group = places.of(group_name) if isinstance(group_name, str) else None
    if group in features and not roles.files:
        raise Error(f"`group` names the column {group_name}, which the weights take as an input. Train afresh")
    return replace(roles, labels=labels, ids=0 if names[0] == _ADDED_ID else None, group=group)


def _inferred(table: Table, spec: ModelSpec, labelled: bool, has_labels: bool) -> ColumnRoles:
    size, index = prod(spec.input_shape), ColumnIndex(table.names)
    labels = stated_columns(table, spec.label, "label") if labelled else index.among(spec.label)
    features, group = stated_columns(table, spec.features, "features"), index.of(spec.group)
    dropped = stated_columns(table, spec.drop, "drop")
    if both := sorted({*features} & {*labels, *dropped, group}):
        raise Error(f"`features` names {table.listed(both)}, and so does `label`, `drop` or `group`. Name it once")
    taken = {*labels, *dropped, *features, table.part_column}
    free = [at for at in range(len(table.names)) if at not in taken and not _is_filler(table, at)]
    roles = _one_column(table, features or free, spec) if len(features) <= 1 else None
    if spec.group is not None and not spec.known and not (roles and roles.files and isinstance(spec.group, str)):
        stated_columns(table, (spec.group,), "group")
    ids = [at for at in free if label_columns.holds_ids(table, at)]
    if not roles and size > 1 and free and free[0] not in ids and label_columns.numbers_rows(table, free[0]):
        ids.insert(0, free[0])
    unused = {*ids, group, *(roles.features if roles else ())}
    rest = [at for at in free if at not in unused]
    if not roles and features:
        if len(features) != size:
            raise Error(f"`features` names {len(features)} columns, but the input is {sizes(spec.input_shape)}")
        roles = ColumnRoles(features, [])
    if roles:
        labels = labels or (label_columns.labels_beside(table, rest, spec) if labelled else [])
        return replace(roles, labels=labels, group=group)
    if has_labels and not labels:
        labels = label_columns.labels_by_name(table, rest, spec, among_inputs=True)
    if has_labels and not labels and len(rest) > size:
        labels = label_columns.labels_by_content(table, rest, spec)
    unused = {*labels}
    rest = [at for at in rest if at not in unused]
    if len(rest) != size:
        raise _mismatch(table, rest, labels, ids, spec)
    rest, is_ordered = _ordered(table, rest, spec)
    return ColumnRoles(rest, labels, group=group, is_ordered=is_ordered)


def _ordered(table: Table, columns: list[int], spec: ModelSpec) -> tuple[list[int], bool]:
    shape, axis, is_ordered = spec.input_shape, spec.channel_axis, False
    if table.has_header and spec.schema.version > 1:
        try:
            order, is_ordered = order_by_names([table.names[at] for at in columns], shape, table.where)
            columns = [columns[at] for at in order]
        except Error:
            if not axis:
                raise
    if axis == "last" and not is_ordered:
        columns = np.reshape(columns, (-1, shape[0])).T.ravel().tolist()
    return columns, is_ordered or bool(axis)


def stated_columns(table: Table, given: tuple[str | int, ...], setting: str) -> list[int]:
    found = []
    for name, at in zip(given, map(ColumnIndex(table.names).of, given), strict=True):
        if at is None:
            close = get_close_matches(str(name), table.names, 1) if isinstance(name, str) else []
            hint = f"Its columns are {listed(table.names, 12)}" + "".join(f". Did you mean {each}?" for each in close)
            if isinstance(name, int) or not table.has_header:
                hint = f"Its columns count from 0 to {len(table.names) - 1}, and -1 is the last"
            raise Error(f"`{setting}` names the column {name}, which {table.where} does not have. {hint}")
        found.append(at)
    return found


def _one_column(table: Table, free: list[int], spec: ModelSpec) -> ColumnRoles | None:
    """Where one column holds the whole input: as numbers with spaces between them, or as an image's name."""
    size = prod(spec.input_shape)
    firsts = {at: cell for at in free for cell in table.head(at)[:1] if not is_numeral(cell)}
    for at, cell in firsts.items() if len(free) <= size else ():
        pieces = space_separated(cell).split()
        if len(pieces) > 1 and all(map(is_numeral, pieces[:20])) and (len(pieces) == size or len(pieces) > 20):
            if len(pieces) != size:
                found = f"column {table.names[at]} of {table.where} holds {len(pieces):,} numbers in a cell"
                raise Error(f"{found}, but the model's input is {sizes(spec.input_shape)}")
            return ColumnRoles([at], [], packed=size, is_ordered=False)
    if images := [at for at, cell in firsts.items() if spec.is_sample_file(cell)]:
        inputs = next((at for at in images if role_of(table.names[at]) != "targets"), images[0])
        return ColumnRoles([inputs], [], files=True) if len(free) - len(images) < size else None
    if (spec.takes_images or spec.rate) and 0 < 2 * len(free) < size:
        named = [at for at in free if _FILE_WORDS & {*words(table.names[at])} and not is_label_name(table.names[at])]
        named.sort(key=lambda at: (table.is_numeric(at), words(table.names[at])[0] not in _FILE_WORDS))
        if named or len(free) <= 2 or not table.is_numeric(free[0]):
            return ColumnRoles([(named or free)[0]], [], files=True)
    return None


def _is_filler(table: Table, column: int) -> bool:
    name = table.names[column]
    nameless = not table.has_header or not name or name.startswith((".", "Unnamed"))
    return nameless and table.is_empty(column)


def _mismatch(table: Table, features: list[int], labels: list[int], ids: list[int], spec: ModelSpec) -> Error:
    beside = f" beside {table.listed(labels)}" if labels else ""
    texts = [at for at in features if not table.is_numeric(at) or not table.head(at)]
    hint = "Name the labels with `label`, leave columns out with `drop`, or change the `input` line"
    counters = [at for at in features if table.rises(at)] if spec.window else []
    if counters and len(features) > prod(spec.input_shape):  # as a channel, it would tell which stretch a window is of
        name = table.quoted(counters[0])
        hint = (
            f"{table.listed(counters[:1])} only rises: write `drop {name}`, or `window time={name}` if it holds times"
        )
    elif labels:
        dropping = f" and `drop {table.quoted(*texts[:12])}`" if texts else ", or leave columns out with `drop`"
        hint = f"Write `input {len(features) - len(texts)}{'xLENGTH' * bool(spec.window)}`{dropping}"
    elif len(texts) > 1:
        label, drop = table.quoted(texts[0]), table.quoted(*texts[1:12])
        hint = f"Name the labels and the rest, as in `label {label}; drop {drop}`"
    if ids and len(features) < prod(spec.input_shape):
        hint += f". Ids and row numbers ({table.listed(ids)}) are inputs only where `features` names them"
    if len(spec.input_shape) == 2 and spec.input_shape[0] <= len(features) <= spec.input_shape[0] + 3:
        hint += f". If each row is one reading of a log, write `window stride={-(-spec.input_shape[1] // 2)}` instead"
    if spec.window and len(features) > prod(spec.input_shape):
        hint += ". `features` chooses channels, and `group` names a column of subjects or recordings"
    cells = [f"{table.names[at]} holds {''.join(table.head(at)[:1])[:40]!r}" for at in texts]
    return Error(
        f"{table.where} has {len(features):,} columns of inputs ({table.listed(features)}){beside}, "
        f"but {'a reading of ' * bool(spec.window)}the model's input is {sizes(spec.input_shape)}. "
        + f"Inputs must be numbers, and {listed(cells, 4)}. " * bool(texts)
        + hint
    )


def _names_as_trained(table: Table, spec: ModelSpec, *, labelled: bool) -> tuple[str, ...] | None:
    """The name that each column had in training: by the header where both have one, and otherwise by place."""
    known = spec.schema
    if is_named(known.columns) and table.has_header:
        return _by_name(table, spec)
    readings = [names for names in _readings(known) if len(names) == len(table.names)]
    if known.version > 1:
        readings = _plausible(table, readings, spec, labelled)
    if readings and is_named(known.columns):
        note(f"{table.where} has no header, so its columns are taken to be {listed(readings[0])}")
    return readings[0] if readings else None


def _by_name(table: Table, spec: ModelSpec) -> tuple[str, ...] | None:
    places, known = ColumnIndex(table.names), spec.schema
    missing = [name for name in known.feature_columns if places.of(name) is None]
    if not missing:
        return table.names
    if spec.features and all(isinstance(name, int) or places.of(name) is not None for name in spec.features):
        return None
    if len(missing) < len(known.feature_columns):
        raise Error(f"{table.where} has no column {missing[0]}, which the model needs")
    if known.feature_columns != _in_table_order(known, known.feature_columns):
        raise Error(f"{table.where} has none of the columns {listed(missing)}, whose order the model needs")
    are_numbered = all(any(map(str.isdigit, name)) for name in missing)  # as pixels are, whatever they are called
    if len(missing) > 1 and not are_numbered and known.version > 1:
        hint = f"Its own are only {listed(table.names)}"
        if len(table.names) >= len(missing):
            hint = f"Name its own in that order, as in `features {table.quoted(0, 1)} ...`"
        raise Error(f"{table.where} has none of the columns {listed(missing)}. {hint}")
    return None


def _in_table_order(known: Schema, names: tuple[str, ...]) -> tuple[str, ...]:
    wanted = {*names}
    return tuple(name for name in known.columns if name in wanted)


def _readings(known: Schema) -> list[tuple[str, ...]]:
    labels = {*known.label_columns}
    unlabelled = tuple(name for name in known.columns if name not in labels)
    inputs, used = (_in_table_order(known, known.feature_columns + more) for more in ((), known.label_columns))
    further = [used, (_ADDED_ID, *inputs), (_ADDED_ID, *used)] if known.version > 1 else []
    return [*dict.fromkeys([known.columns, unlabelled, inputs, *further])]


def _plausible(table: Table, readings: list[tuple[str, ...]], spec: ModelSpec, labelled: bool) -> list[tuple[str, ...]]:
    """Tells `a,b,c,label` from `id,a,b,c`, which are equally wide."""
    known = spec.schema
    features, labels = {*known.feature_columns}, {*known.label_columns}

    def inputs(names: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(at for at, name in enumerate(names) if name in features)

    def holds_labels(names: tuple[str, ...]) -> bool:
        return bool(labels) and labels <= {*names}

    def fits_header(names: tuple[str, ...]) -> bool:
        own = (table.names[at] for at in inputs(names))
        return len(features) == 1 or not any(is_id_name(name) or is_label_name(name) for name in own)

    readings = [names for names in readings if fits_header(names) and (names[0] != _ADDED_ID or _may_be_ids(table))]
    # In a few rows, an input's values may all differ by chance. The names of images always do.
    differs_by_chance = len(table.head(0)) < MANY_ROWS or len(features) == 1
    least_rows = MANY_ROWS if labelled else 3
    tests = [  # from the strongest evidence to the weakest
        lambda names: all(map(table.is_numeric, inputs(names))),
        lambda names: not holds_labels(names) or _may_be_labels(table, names, spec),
        lambda names: 0 not in inputs(names) and len(features) > 1 and table.counts_rows(0, least_rows),
        lambda names: holds_labels(names) and (labelled or (known.kind in ("classes", "labels") and differs_by_chance)),
        lambda names: 0 in inputs(names) and not _may_be_ids(table),
        lambda names: 0 not in inputs(names) and names[0] != _ADDED_ID,  # training had ids there too
    ]
    for test in tests:
        if len({*map(inputs, readings)}) > 1:
            readings = [*filter(test, readings)] or readings
    if len({*map(inputs, readings)}) > 1:
        raise Error(
            f"cannot tell whether the first column of {table.where} holds ids or inputs. Give the table a header "
            "that calls a column of ids `id`, or one of labels `label`; or remove all columns but the inputs"
        )
    return readings


def _may_be_ids(table: Table) -> bool:
    if is_id_name(table.names[0]):
        return True
    if any(
        is_sample_file(cell) or is_packed(cell) or (is_numeral(cell) and not cell.isdigit()) for cell in table.head(0)
    ):
        return False
    texts, places = table.factorize(0)
    return len(texts) == len(places)


def _may_be_labels(table: Table, names: tuple[str, ...], spec: ModelSpec) -> bool:
    known = spec.schema
    if known.kind not in ("classes", "labels"):
        return True
    classes = {*map(name_key, known.class_names)}
    numbers = {*map(loose_number, known.class_names)} or {*range(spec.classes)}

    def is_label(cell: str) -> bool:
        value = loose_number(cell)
        if value is None or known.kind == "labels":
            return value is None or 0 <= value <= 1
        return name_key(cell) in classes or value in numbers

    return all(is_missing(cell) or is_label(cell) for cell in table.factorize(names.index(known.label_columns[0]))[0])

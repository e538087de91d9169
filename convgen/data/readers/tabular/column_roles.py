"""Which of a table's columns are inputs, labels and neither."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from math import prod

import numpy as np

from convgen.data.listing import is_image
from convgen.data.model_spec import ModelSpec, sizes
from convgen.data.names import listed, role_of, words
from convgen.data.readers.images.transform import fits_images
from convgen.data.readers.tabular.cells import is_numeral, unpacked
from convgen.data.readers.tabular.column_order import order_by_names
from convgen.data.readers.tabular.known_columns import ADDED_ID, names_as_trained
from convgen.data.readers.tabular.label_columns import (
    holds_ids,
    is_id_name,
    is_label_name,
    labels_beside,
    labels_by_content,
    labels_by_name,
    numbers_rows,
    part_column,
)
from convgen.data.readers.tabular.table import ColumnIndex, Table
from convgen.errors import Error

_FILE_WORDS = {"file", "filename", "filepath", "filepaths", "path", "image", "img", "photo", "name", "id"}


@dataclass(frozen=True)
class ColumnRoles:
    features: list[int]  # in the order of the input's values
    labels: list[int]
    packed: int = 0  # the one feature column holds so many numbers
    files: bool = False  # it names images
    ids: int | None = None
    group: int | None = None
    is_ordered: bool = True  # something tells where the channels are; if not, they are taken to come first


def column_roles(table: Table, spec: ModelSpec, *, labelled: bool = True) -> ColumnRoles:
    """Without `labelled`, labels are found only to be left out."""
    roles = _as_trained(table, spec, labelled) or _inferred(table, spec, labelled)
    named = (at for at, name in enumerate(table.names) if "id" in name.lower() and words(name)[-1:] == ["id"])
    ids = (at for at in named if is_id_name(table.names[at]))
    return replace(roles, ids=next((at for at in ids if at not in roles.features), roles.ids))


def _as_trained(table: Table, spec: ModelSpec, labelled: bool) -> ColumnRoles | None:
    """None if the model file has changed since, as what it states comes first."""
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
    if not (names := names_as_trained(table, spec, labelled=labelled)):
        return None
    places = ColumnIndex(names)
    features, labels = places.among(known.feature_columns), places.among(known.label_columns)
    roles = (_one_column(table, features, spec) if len(features) == 1 else None) or ColumnRoles(features, [])
    if not (roles.files or roles.packed or len(features) == prod(spec.input_shape)):
        return None
    if len(trained_names(spec.label)) < len(own_index.among(spec.label)) == len(spec.label):
        labels = own_index.among(spec.label)
    elif labelled and not known.label_columns and known.kind != "input":  # it learnt from a table for each class
        trained = {*map(places.of, (*known.columns, ADDED_ID))}
        added = [at for at, name in enumerate(names) if at not in trained and not is_id_name(name)]
        labels = labels_beside(table, added, spec)
    elif len(labels) < len(known.label_columns):
        labels = []
    group = trained_index.of(spec.group)
    group_name = spec.group if group is None else known.columns[group]
    group = places.of(group_name) if isinstance(group_name, str) else None
    if group in features and not roles.files:
        raise Error(f"`group` names the column {group_name}, which the weights take as an input. Train afresh")
    return replace(roles, labels=labels, ids=0 if names[0] == ADDED_ID else None, group=group)


def _inferred(table: Table, spec: ModelSpec, labelled: bool) -> ColumnRoles:
    size, index = prod(spec.input_shape), ColumnIndex(table.names)
    labels = _stated(table, spec.label, "label") if labelled else index.among(spec.label)
    features, group = _stated(table, spec.features, "features"), index.of(spec.group)
    dropped = _stated(table, spec.drop, "drop")
    if both := sorted({*features} & {*labels, *dropped, group}):
        raise Error(f"`features` names {table.listed(both)}, and so does `label`, `drop` or `group`. Name it once")
    taken = {*labels, *dropped, *features, part_column(table)}
    free = [at for at in range(len(table.names)) if at not in taken and not _is_filler(table, at)]
    roles = _one_column(table, features or free, spec) if len(features) <= 1 else None
    if spec.group is not None and not spec.known and not (roles and roles.files and isinstance(spec.group, str)):
        _stated(table, (spec.group,), "group")
    ids = [at for at in free if holds_ids(table, at)]
    if not roles and size > 1 and free and free[0] not in ids and numbers_rows(table, free[0]):
        ids.insert(0, free[0])
    unused = {*ids, group, *(roles.features if roles else ())}
    rest = [at for at in free if at not in unused]
    if not roles and features:
        if len(features) != size:
            raise Error(f"`features` names {len(features)} columns, but the input is {sizes(spec.input_shape)}")
        roles = ColumnRoles(features, [])
    if roles:
        return replace(roles, labels=labels or (labels_beside(table, rest, spec) if labelled else []), group=group)
    labels = labels or labels_by_name(table, rest, spec, among_inputs=True)
    if not labels and len(rest) > size:
        labels = labels_by_content(table, rest, spec)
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
            order, is_ordered = order_by_names([table.names[at] for at in columns], shape, table.origin)
            columns = [columns[at] for at in order]
        except Error:
            if not axis:
                raise
    if axis == "last" and not is_ordered:
        columns = np.reshape(columns, (-1, shape[0])).T.ravel().tolist()
    return columns, is_ordered or bool(axis)


def _stated(table: Table, given: tuple[str | int, ...], setting: str) -> list[int]:
    found = []
    for name, at in zip(given, map(ColumnIndex(table.names).of, given), strict=True):
        if at is None:
            close = get_close_matches(str(name), table.names, 1) if isinstance(name, str) else []
            hint = f"Its columns are {listed(table.names, 12)}" + "".join(f". Did you mean {each}?" for each in close)
            if isinstance(name, int) or not table.has_header:
                hint = f"Its columns count from 0 to {len(table.names) - 1}, and -1 is the last"
            raise Error(f"`{setting}` names the column {name}, which {table.origin} does not have. {hint}")
        found.append(at)
    return found


def _one_column(table: Table, free: list[int], spec: ModelSpec) -> ColumnRoles | None:
    """Where one column holds the whole input: as numbers with spaces between them, or as an image's name."""
    size = prod(spec.input_shape)
    firsts = {at: cell for at in free for cell in table.head(at)[:1] if not is_numeral(cell)}
    for at, cell in firsts.items() if len(free) <= size else ():
        pieces = unpacked(cell).split()
        if len(pieces) > 1 and all(map(is_numeral, pieces[:20])) and (len(pieces) == size or len(pieces) > 20):
            if len(pieces) != size:
                found = f"column {table.names[at]} of {table.origin} holds {len(pieces):,} numbers in a cell"
                raise Error(f"{found}, but the model's input is {sizes(spec.input_shape)}")
            return ColumnRoles([at], [], packed=size, is_ordered=False)
    if images := [at for at, cell in firsts.items() if is_image(cell)]:
        inputs = next((at for at in images if role_of(table.names[at]) != "targets"), images[0])
        return ColumnRoles([inputs], [], files=True) if len(free) - len(images) < size else None
    if fits_images(spec.input_shape) and 0 < 2 * len(free) < size:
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
    if labels:
        dropping = f" and `drop {table.quoted(*texts[:12])}`" if texts else ", or leave columns out with `drop`"
        hint = f"Write `input {len(features) - len(texts)}`{dropping}"
    elif len(texts) > 1:
        label, drop = table.quoted(texts[0]), table.quoted(*texts[1:12])
        hint = f"Name the labels and the rest, as in `label {label}; drop {drop}`"
    if ids and len(features) < prod(spec.input_shape):
        hint += f". Ids and row numbers ({table.listed(ids)}) are inputs only where `features` names them"
    cells = [f"{table.names[at]} holds {''.join(table.head(at)[:1])[:40]!r}" for at in texts]
    return Error(
        f"{table.origin} has {len(features):,} columns of inputs ({table.listed(features)}){beside}, "
        f"but the model's input is {sizes(spec.input_shape)}. "
        + f"Inputs must be numbers, and {listed(cells, 4)}. " * bool(texts)
        + hint
    )

"""Finds the training table's columns in a later table."""

from convgen.data.listing import is_image
from convgen.data.model_spec import ModelSpec
from convgen.data.names import listed, name_key
from convgen.data.readers.tabular.cells import is_missing, is_numeral, is_packed, loose_number
from convgen.data.readers.tabular.dialect import MANY_ROWS
from convgen.data.readers.tabular.label_columns import is_id_name, is_label_name
from convgen.data.readers.tabular.table import ColumnIndex, Table
from convgen.data.schema import Schema, is_named
from convgen.errors import Error
from convgen.util.progress import note

ADDED_ID = "<id>"  # a first column that the training table did not have


def names_as_trained(table: Table, spec: ModelSpec, *, labelled: bool) -> tuple[str, ...] | None:
    """The name that each column had in training: by the header where both have one, and otherwise by place."""
    known = spec.schema
    if is_named(known.columns) and table.has_header:
        return _by_name(table, spec)
    readings = [names for names in _readings(known) if len(names) == len(table.names)]
    if known.version > 1:
        readings = _plausible(table, readings, spec, labelled)
    if readings and is_named(known.columns):
        note(f"{table.origin} has no header, so its columns are taken to be {listed(readings[0])}")
    return readings[0] if readings else None


def _by_name(table: Table, spec: ModelSpec) -> tuple[str, ...] | None:
    places, known = ColumnIndex(table.names), spec.schema
    missing = [name for name in known.feature_columns if places.of(name) is None]
    if not missing:
        return table.names
    if spec.features and all(isinstance(name, int) or places.of(name) is not None for name in spec.features):
        return None
    if len(missing) < len(known.feature_columns):
        raise Error(f"{table.origin} has no column {missing[0]}, which the model needs")
    if known.feature_columns != _in_table_order(known, known.feature_columns):
        raise Error(f"{table.origin} has none of the columns {listed(missing)}, whose order the model needs")
    are_numbered = all(any(map(str.isdigit, name)) for name in missing)  # as pixels are, whatever they are called
    if len(missing) > 1 and not are_numbered and known.version > 1:
        hint = f"Its own are only {listed(table.names)}"
        if len(table.names) >= len(missing):
            hint = f"Name its own in that order, as in `features {table.quoted(0, 1)} ...`"
        raise Error(f"{table.origin} has none of the columns {listed(missing)}. {hint}")
    return None


def _in_table_order(known: Schema, names: tuple[str, ...]) -> tuple[str, ...]:
    wanted = {*names}
    return tuple(name for name in known.columns if name in wanted)


def _readings(known: Schema) -> list[tuple[str, ...]]:
    labels = {*known.label_columns}
    unlabelled = tuple(name for name in known.columns if name not in labels)
    inputs, used = (_in_table_order(known, known.feature_columns + more) for more in ((), known.label_columns))
    further = [used, (ADDED_ID, *inputs), (ADDED_ID, *used)] if known.version > 1 else []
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

    readings = [names for names in readings if fits_header(names) and (names[0] != ADDED_ID or _may_be_ids(table))]
    # In a few rows, an input's values may all differ by chance. The names of images always do.
    differs_by_chance = len(table.head(0)) < MANY_ROWS or len(features) == 1
    least_rows = MANY_ROWS if labelled else 3
    tests = [  # from the strongest evidence to the weakest
        lambda names: all(map(table.is_numeric, inputs(names))),
        lambda names: not holds_labels(names) or _may_be_labels(table, names, spec),
        lambda names: 0 not in inputs(names) and len(features) > 1 and table.counts_rows(0, least_rows),
        lambda names: holds_labels(names) and (labelled or (known.kind in ("classes", "labels") and differs_by_chance)),
        lambda names: 0 in inputs(names) and not _may_be_ids(table),
        lambda names: 0 not in inputs(names) and names[0] != ADDED_ID,  # training had ids there too
    ]
    for test in tests:
        if len({*map(inputs, readings)}) > 1:
            readings = [*filter(test, readings)] or readings
    if len({*map(inputs, readings)}) > 1:
        raise Error(
            f"cannot tell whether the first column of {table.origin} holds ids or inputs. Give the table a header "
            "that calls a column of ids `id`, or one of labels `label`; or remove all columns but the inputs"
        )
    return readings


def _may_be_ids(table: Table) -> bool:
    if is_id_name(table.names[0]):
        return True
    if any(is_image(cell) or is_packed(cell) or (is_numeral(cell) and not cell.isdigit()) for cell in table.head(0)):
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

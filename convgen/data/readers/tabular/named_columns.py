"""Which of a table's columns belong to each of a model's several inputs and outputs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod

from convgen.data.names import listed, name_key
from convgen.data.readers.tabular import label_columns
from convgen.data.readers.tabular.column_roles import ColumnRoles, column_roles, stated_columns
from convgen.data.readers.tabular.table import ColumnIndex, Table
from convgen.data.schema import ModelSpec, Unlabelled, is_named
from convgen.errors import Error
from convgen.graph.named import SOLE


def with_header(spec: ModelSpec) -> ModelSpec:
    """Columns that go by name have a header, even if all cells are text."""
    stated = [
        column
        for each in (*spec.each_input.values(), *spec.each_output.values())
        for column in each.features + each.label
    ]
    if spec.table.header is not None or any(isinstance(column, int) for column in stated):
        return spec
    return spec.changed(table=replace(spec.table, header=True))


def columns_called(table: Table, name: str, taken: set[int]) -> list[int]:
    """The column `box`, or else those such as `box_x`, `box0` and `true box`."""
    if not name or not table.has_header:
        return []
    key = re.escape(name_key(name))
    exact, pattern = ColumnIndex(table.names).among([name]), re.compile(rf"{key}[\W\d].*|.*\W{key}")
    found = exact or [at for at, column in enumerate(table.names) if pattern.fullmatch(name_key(column))]
    return [at for at in found if at not in taken]


def named_roles(table: Table, *, labelled: bool = True) -> tuple[dict[str, ColumnRoles], dict[str, list[int]]]:
    """Each input's columns, and those of each output that has any: as stated, as in training, or else by name.

    One input, and a sole output, may have no column of their name. They are then found among the rest, as in any table.
    """
    spec, index = table.spec, ColumnIndex(table.names)
    inputs, outputs = spec.each_input, spec.each_output
    if (known := spec.schema.columns) and not is_named(known) and len(known) != len(table.names):
        raise Error(f"{table.where} must have the {len(known)} columns of the training table, as that had no header")
    features = {
        name: stated_columns(table, each.features, "features") or _as_trained(table, each.schema.feature_columns)
        for name, each in inputs.items()
    }
    labels = {name: index.among(each.label or each.schema.label_columns) for name, each in outputs.items()}
    for name, each in outputs.items() if labelled else ():
        if len(labels[name]) < len(each.label):
            stated_columns(table, each.label, "label")
    ordered = {name for name, columns in features.items() if columns}
    taken = {*index.among(spec.drop), *index.among([] if spec.group is None else [spec.group])}
    taken |= {at for columns in (*features.values(), *labels.values()) for at in columns}
    wanted = [(name or each.input_name, features, name, prod(each.input_shape)) for name, each in inputs.items()]
    wanted += [(each.output_name, labels, name, prod(each.output_shape)) for name, each in outputs.items()]
    for called, side, name, size in sorted(wanted, key=lambda each: -len(each[0])):
        found = columns_called(table, called, taken)
        # A sole input's label may be no more than the name of one of its columns, as `x` is of x, y and z.
        is_whole = len(found) == 1 and (name or side is labels or not table.is_numeric(found[0]))
        if not side[name] and (len(found) == size or is_whole or (name and side is features)):
            side[name] = found
            taken.update(found)
    if labelled:
        _check_labels(table, labels)
    if len(unnamed := [name for name, columns in features.items() if not columns]) > 1:
        first = unnamed[0]
        hint = f"Call one `{first}`, or several `{first}_0`, ..., or write `features COLUMN ... on={first}`"
        raise Error(f"{table.where} has no columns for {listed(unnamed)}, among {listed(table.names, 12)}. {hint}")
    rest = [at for at in range(len(table.names)) if at not in taken]
    lacks_labels = labels.get(SOLE) == [] and labelled
    roles = {
        name: _roles(table, inputs[name], columns or rest, name in ordered, finds_labels=lacks_labels and not columns)
        for name, columns in features.items()
    }
    if lacks_labels and unnamed:
        labels[SOLE] = roles[unnamed[0]].labels
    elif lacks_labels:
        free = [at for at in rest if at != table.part_column and not label_columns.holds_ids(table, at)]
        labels[SOLE] = label_columns.labels_beside(table, free, outputs[SOLE])
    return roles, {name: columns for name, columns in labels.items() if columns}


def _as_trained(table: Table, names: tuple[str, ...]) -> list[int]:
    index = ColumnIndex(table.names)
    if missing := [name for name in names if index.of(name) is None]:
        raise Error(f"{table.where} has no column {missing[0]}, which the model needs")
    return index.among(names)


def _check_labels(table: Table, labels: Mapping[str, list[int]]) -> None:
    for name, spec in table.spec.outputs:
        if spec.needs_targets and not labels[name] and not spec.may_be_autoencoder:
            found = f"{table.where} has no column for the output {name}, among {listed(table.names, 12)}"
            raise Unlabelled(f"{found}. Call one `{name}`, or write `label COLUMN on={name}`")


def _roles(table: Table, spec: ModelSpec, columns: list[int], is_ordered: bool, *, finds_labels: bool) -> ColumnRoles:
    """An input's roles within these columns."""
    others = tuple(sorted({*range(len(table.names))} - {*columns}))
    own = replace(spec, features=tuple(columns) * is_ordered, drop=others, label=(), group=None)
    own = replace(own, known=spec.known and replace(spec.known, feature_columns=()))
    return column_roles(table, own, labelled=finds_labels, has_labels=finds_labels)

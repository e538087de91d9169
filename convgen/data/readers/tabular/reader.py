"""Data sets in tables: of values, or of images' names."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from math import prod
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from convgen.data.listing import Folder, is_image
from convgen.data.names import Part, Parts, counted, listed, part_of
from convgen.data.readers.images.samples import image_split, input_split, pair_split
from convgen.data.readers.tabular.cells import by_value, is_missing
from convgen.data.readers.tabular.column_roles import ColumnRoles, column_roles
from convgen.data.readers.tabular.formats import TableSource, is_table, table_name
from convgen.data.readers.tabular.image_paths import images_named_in
from convgen.data.readers.tabular.label_columns import named_classes, targets_in
from convgen.data.readers.tabular.named_columns import named_roles
from convgen.data.readers.tabular.numbers import Numbers
from convgen.data.readers.tabular.selection import by_part, class_name, selection_of, stated_sheets, table_files
from convgen.data.readers.tabular.table import ColumnIndex, Table
from convgen.data.reshaping import check_channels_come_first, reshaped_inputs
from convgen.data.schema import Files, ModelSpec, Schema, TableOptions, Unlabelled
from convgen.data.split import Split
from convgen.errors import Error
from convgen.graph.named import SOLE
from convgen.runtime.engine import Array
from convgen.util.progress import note

InputChunk: TypeAlias = tuple[list[str], Array] | list[str]  # names and inputs, or the paths of images

_MANY_FEATURES = 100  # fewer whole numbers are measurements, each with a scale of its own, and not pixels


def find(place: Folder, spec: ModelSpec) -> Parts:
    path = Path(place.path)
    is_single = path.is_file() and is_table(path)  # whatever its name, it is then the training part
    files = by_part({path: ""} if is_single else {file: table_name(file) for file in table_files(place, spec)})
    parts: Parts = {part: partial(_read, each, part, spec) for part, each in files.items()}
    return parts | _parts_within(files["train"], spec) if "train" in files else parts


def inputs(path: Path, spec: ModelSpec) -> Iterator[InputChunk]:
    """Rows to predict from. They need no labels."""
    for table, roles in _fitting_tables(path, spec):
        if roles.files:
            yield images_named_in(table, roles.features[0])
            continue
        numbers, row_numbers = Numbers(table, [] if roles.packed else roles.features), count()
        shape, axis = spec.input_shape, spec.channel_axis if roles.packed else None
        for chunk in table.chunks():
            values = numbers.parse(chunk, roles.features, roles.packed)
            rows = islice(row_numbers, len(values)) if roles.ids is None else chunk.cells(roles.ids)
            yield [f"{table.where}:{row}" for row in rows], reshaped_inputs(values, shape, table.where, axis)


def _fitting_tables(path: Path, spec: ModelSpec) -> list[tuple[Table, ColumnRoles]]:
    """A workbook gives each sheet that fits the model."""
    sources, every = stated_sheets(path, spec)
    found, errors = [], {}
    for source in sources:
        try:
            found.append((table := Table([source], spec), column_roles(table, spec, labelled=False)))
        except Error as error:
            errors[source] = error
    if not found:
        raise errors[sources[0]]
    for source in every:
        if source in errors or source not in sources:
            note(f"left out the sheet {source.sheet} of {path}: {errors.get(source, 'the model reads another')}")
    return found


def _sources(files: list[Path], spec: ModelSpec) -> tuple[dict[Part, list[TableSource]], list[TableSource]]:
    """The sources of each part that a workbook's sheets are named for, and all sheets of such workbooks."""
    found = [stated_sheets(file, spec) for file in files]
    sources, every = [each for some, _ in found for each in some], [each for _, some in found for each in some]
    names = {each: each.sheet or "" if each.is_one_of_several and len(sources) > 1 else "" for each in sources}
    return by_part(names), [each for each in every if each.is_one_of_several]


def _read(files: list[Path], part: Part, spec: ModelSpec) -> Split:
    sources, sheets = _sources(files, spec)
    chosen, kind = selection_of(sources.get(part) or next(iter(sources.values())), spec)
    return _split(Table(chosen, spec), kind, [each for each in sheets if each not in chosen])


def _parts_within(files: list[Path], spec: ModelSpec) -> Parts:
    """The parts inside the training files: by the sheets' names, or by a column that says train, val or test."""
    sources, every = _sources(files, spec)
    selections = {part: selection_of(each, spec) for part, each in sources.items()}
    used = {source for chosen, _ in selections.values() for source in chosen}

    def read(chosen: list[TableSource], kind: Files) -> Split:
        return _split(Table(chosen, spec), kind, [])

    parts: Parts = {part: partial(read, *selection) for part, selection in selections.items()}
    if "train" not in selections:
        return parts
    table, kind = Table(selections["train"][0], spec), selections["train"][1]
    parts["train"] = whole = partial(_split, table, kind, [each for each in every if each not in used])
    if (column := table.part_column) is None:
        return parts
    named, places = parts_in(table, column)
    del parts["train"]
    marks = {part: np.array([each == part for each in named]) for part in named if part}
    return parts | {part: partial(whole, (part, each[places])) for part, each in marks.items()}


def parts_in(table: Table, column: int) -> tuple[list[Part | None], Array]:
    """As `Table.factorize`."""
    texts, places = table.factorize(column)
    named = [part_of(text) for text in texts]
    if None in named:
        line = table.first_line_with(column, [text := texts[named.index(None)]])
        raise Error(f"{line}: column {table.names[column]} holds {text!r}, but must say train, val or test")
    return named, places


def _split(table: Table, files: Files, unused: list[TableSource], only: tuple[Part, Array] | None = None) -> Split:
    """`files` is as in `TableOptions`, and `unused` are sheets. `only` is a part, with a mark for each of its rows."""
    split, rows = _named_split(table, unused) if table.spec.has_several else _plain_split(table, files, unused)
    return replace(split.select(only[1][rows]), where=f"the {only[0]} rows of {table.where}") if only else split


def _plain_split(table: Table, files: Files, unused: list[TableSource]) -> tuple[Split, Array | slice]:
    """With the row of each sample."""
    spec = table.spec
    roles = column_roles(table, spec, labelled=files != "classes")
    numbers = Numbers(table, roles.labels + ([] if roles.files or roles.packed else roles.features))
    paths = images_named_in(table, roles.features[0]) if roles.files else []
    first_labels = table.head(roles.labels[0])[:1] if len(roles.labels) == 1 else []
    if paths and len(spec.output_shape) == 3 and any(map(is_image, first_labels)):
        twins = images_named_in(table, roles.labels[0], targets=True)
        split = pair_split(table.path, [*zip(paths, twins, strict=True)], table.names[roles.labels[0]], spec)
    elif paths:
        split = image_split(table.path, paths, *_targets(table, files, roles, numbers), spec)
    else:
        targets, schema = _targets(table, files, roles, numbers)
        values, hashes = _values(table, roles, numbers, spec)
        targets = values if targets is None else targets
        split = Split(values, targets, table.where, schema, table.line_name, file_hashes=hashes)
    rows = _row_of_each_sample(paths, split)
    features, labels = (tuple(table.names[at] for at in each) for each in (roles.features, roles.labels))
    if labels and not spec.label and not spec.schema.label_columns:
        note(f"the labels are in column {listed(labels)} of {table.where}")
    schema = replace(split.schema, columns=table.names, feature_columns=features, label_columns=labels)
    split = replace(
        split,
        schema=replace(schema, table=stored_options(table, files, numbers, unused)),
        groups=None if roles.group is None else groups_in(table, roles.group, rows),
        other_files=[*split.other_files, *dict.fromkeys(str(source.path) for source in table.sources)],
        left_out=(*split.left_out, *unused_in(table, roles, unused)),
    )
    return split, rows


def _named_split(table: Table, unused: list[TableSource]) -> tuple[Split, slice]:
    """For several inputs or outputs."""
    spec, (roles, labels) = table.spec, named_roles(table)
    every = [at for columns in labels.values() for at in columns]
    if all(table.is_empty(at, is_missing) for at in every) and (every or SOLE in spec.each_output):
        raise Unlabelled(f"{table.where} has no labels")
    features = [at for each in roles.values() if not (each.files or each.packed) for at in each.features]
    numbers = Numbers(table, features + every)
    inputs = {name: _input_split(table, each, numbers, spec.of(name)) for name, each in roles.items()}
    group = ColumnIndex(table.names).of(spec.group)
    used = ColumnRoles([at for each in roles.values() for at in each.features], every, group=group)
    shared: dict[str, Any] = {
        "where": table.where,
        "groups": None if group is None else groups_in(table, group),
        "other_files": [*dict.fromkeys(str(source.path) for source in table.sources)],
    }
    options, left_out = stored_options(table, None, numbers, unused), unused_in(table, used, unused)
    inputs = {
        name: replace(each, schema=replace(each.schema, table=options), left_out=(*each.left_out, *left_out), **shared)
        for name, each in inputs.items()
    }
    outputs, numbers = {}, Numbers(table, features + every, allows_missing=bool(spec.outputs))
    for name, columns in labels.items():
        own = spec.of(name)
        outputs[name] = _output_split(table, inputs[own.input_name if spec.inputs else SOLE], columns, numbers, own)
    return Split.joined(inputs, outputs or {SOLE: next(iter(inputs.values()))}), slice(None)


def _input_split(table: Table, roles: ColumnRoles, numbers: Numbers, spec: ModelSpec) -> Split:
    if roles.files:
        split = input_split(table.path, images_named_in(table, roles.features[0]), spec)
    else:
        values, _ = _values(table, roles, numbers, spec)
        split = Split(values, values, table.where, Schema(), table.line_name)
    features = tuple(table.names[at] for at in roles.features)
    return replace(split, schema=replace(split.schema, columns=table.names, feature_columns=features))


def _output_split(table: Table, source: Split, columns: list[int], numbers: Numbers, spec: ModelSpec) -> Split:
    """`source` is the input that it lies on."""
    names = tuple(table.names[at] for at in columns)
    if source.paths and spec.gives_image and any(map(is_image, table.head(columns[0])[:1])):
        twins = images_named_in(table, columns[0], targets=True)
        maps = pair_split(table.path, [*zip(source.paths, twins, strict=True)], names[0], spec)
        targets, schema = maps.targets, maps.schema
        source = replace(source, other_files=[*source.other_files, *twins], left_out=(*source.left_out, *maps.left_out))
    else:
        targets, schema = targets_in(table, columns, numbers, spec)
        schema = replace(schema, image=source.schema.image)
    known = source.schema
    schema = replace(
        schema, columns=known.columns, feature_columns=known.feature_columns, label_columns=names, table=known.table
    )
    return replace(source, targets=targets, schema=schema, namer=table.line_name)


def named_inputs(path: Path, spec: ModelSpec) -> tuple[dict[str, Split], list[str]]:
    """Rows of several inputs to predict from, and their names. They have none if their images name them."""
    table = Table(stated_sheets(path, spec)[0][:1], spec)
    roles, _ = named_roles(table, labelled=False)
    numbers = Numbers(table, [at for each in roles.values() if not (each.files or each.packed) for at in each.features])
    splits = {name: _input_split(table, each, numbers, spec.of(name)) for name, each in roles.items()}
    if splits[spec.input_name].paths and any(each.gives_image for each in spec.each_output.values()):
        return splits, []
    ids = next(iter(roles.values())).ids
    rows = range(len(table.locations)) if ids is None else table.cells(ids)
    return splits, [f"{table.where}:{row}" for row in rows]


def _targets(table: Table, files: Files, roles: ColumnRoles, numbers: Numbers) -> tuple[Array | None, Schema]:
    spec = table.spec
    if files == "classes":
        if roles.labels:
            spare = table.quoted(*roles.labels)
            raise Error(f"the files' names are the classes of {table.where}, so leave out the rest: `drop {spare}`")
        return named_classes([*map(class_name, table.sources)], table.locations[:, 0])
    if not roles.labels:
        if spec.may_be_autoencoder:
            return None, Schema("input")
        missing = listed(spec.schema.label_columns) or "the model's input takes all but ids and row numbers"
        raise Unlabelled(f"{table.where} has no column of labels: {missing}")
    if all(table.is_empty(at, is_missing) for at in roles.labels):
        raise Unlabelled(f"{table.line_name(0)}: the label is missing, here and in all other rows")
    return targets_in(table, roles.labels, numbers, spec)


def _values(table: Table, roles: ColumnRoles, numbers: Numbers, spec: ModelSpec) -> tuple[Array, Array]:
    """The inputs, and each row's hash."""
    shape, axis = spec.input_shape, spec.channel_axis
    may_be_pixels = len(shape) > 1 or prod(shape) >= _MANY_FEATURES
    values, hashes = numbers.read(roles.features, roles.packed, pixels=may_be_pixels)
    if not (roles.is_ordered or axis or spec.schema.feature_columns):
        check_channels_come_first(values, shape, table.where)
    return reshaped_inputs(values, shape, table.where, axis if roles.packed else None), hashes


def _row_of_each_sample(paths: list[str], split: Split) -> Array | slice:
    """A file of several pages gives a sample for each."""
    if len(paths) in (0, len(split)):
        return slice(None)
    rows, samples = Counter(paths), Counter(split.paths)
    return np.repeat(np.arange(len(paths)), [samples[path] // rows[path] for path in paths])


def groups_in(table: Table, column: int, rows: Array | slice = slice(None)) -> Array:
    texts, places = table.factorize(column)
    if "" in texts:
        line = table.first_line_with(column, [""])
        raise Error(f"{line}: the group in column {table.names[column]} is missing. Fill it in, or remove the row")
    return np.array([*map(by_value, texts)]).take(places[rows])


def stored_options(table: Table, files: Files, numbers: Numbers, unused: list[TableSource]) -> TableOptions:
    source, dialect, spec = table.sources[0], table.dialects[0], table.spec
    if spec.schema.version == 1:
        return TableOptions()
    return TableOptions(
        header=table.has_header,
        decimal=numbers.decimal if source.is_text else None,
        delimiter=None if source.delimiter else dialect.delimiter,
        encoding=dialect.encoding.name if source.is_text and not dialect.encoding.rivals else None,
        sheet=source.sheet if unused and not (files or part_of(source.sheet or "")) else spec.table.sheet,
        files=files,
    )


def unused_in(table: Table, roles: ColumnRoles, sheets: list[TableSource], time: int | None = None) -> list[str]:
    used = {time, *roles.features, *roles.labels, roles.group, table.part_column}
    columns = [table.names[at] or str(at) for at in range(len(table.names)) if at not in used]
    titles = [repr(title[:40]) for dialect in table.dialects for title in dialect.titles]
    found = [("column", table.where, columns), ("title row", table.where, titles)]
    found += [("sheet", str(sheets[0].path), [str(each.sheet) for each in sheets])] if sheets else []
    return [f"{counted(len(names), kind)} of {place}: {listed(names)}" for kind, place, names in found if names]

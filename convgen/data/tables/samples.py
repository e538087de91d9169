"""Data sets in CSV files: of values, or of images' names."""

import re
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from convgen.data.dataset import Split
from convgen.data.finding import images_named_in
from convgen.data.images.samples import image_split, pair_split
from convgen.data.listing import files_in, is_image
from convgen.data.names import Part, Parts, in_order, listed, part_of, words
from convgen.data.needs import Needs, Unlabelled
from convgen.data.schema import Schema
from convgen.data.storage import converted
from convgen.data.tables.columns import Layout, layout_of, part_column
from convgen.data.tables.dialect import as_number, is_numeral
from convgen.data.tables.table import Table
from convgen.errors import Error
from convgen.progress import note
from convgen.runtime.engine import Array

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
OTHER_SUFFIXES = (".txt", ".data", ".dat", ".tab")  # tables only where they are named
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "?")
_MANY_FEATURES = 100  # fewer whole numbers are measurements, each with a scale of its own, and not pixels


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES + OTHER_SUFFIXES)


def find(path: Path, needs: Needs) -> Parts:
    if path.is_file():
        return _parts_within(path, needs) if is_table(path) else {}
    files = [each for each in files_in(path, SUFFIXES) if "submission" not in words(each.name)] if path.is_dir() else []
    by_part: dict[Part, list[Path]] = {}
    for file in files:
        if part := part_of(file.name):
            by_part.setdefault(part, []).append(file)
    if "train" not in by_part and (others := [file for file in files if not part_of(file.name)]):
        by_part["train"] = others
    for part, found in by_part.items():
        by_part[part] = [file for file in found if len(words(file.name)) == 2 and part_of(file.name)] or found
        if len(by_part[part]) > 1:
            raise Error(f"{path} holds several tables: {listed([each.name for each in found])}. Give the path of one")
    parts = _parts_within(by_part.pop("train")[0], needs) if "train" in by_part else {}
    return {part: partial(_read, found[0], needs) for part, found in by_part.items()} | parts


def _open(path: Path, needs: Needs) -> Table:
    return Table(
        path, needs.schema.columns or tuple(name for name in needs.label + needs.drop if isinstance(name, str))
    )


def _parts_within(path: Path, needs: Needs) -> Parts:
    table = _open(path, needs)
    if (column := part_column(table)) is None:
        return {"train": partial(_split, table, needs)}
    texts, places = table.texts(column)
    parts = [part_of(text) for text in texts]
    if None in parts:
        line, text = table.line_name(int((places == parts.index(None)).argmax())), texts[parts.index(None)]
        raise Error(f"{line}: column {table.names[column]} holds {text!r}, but must say train, val or test")

    def read(part: Part) -> Split:
        rows = np.array([each == part for each in parts])[places]
        return replace(_split(table, needs).part(rows), origin=f"the {part} rows of {path}")

    return {part: partial(read, part) for part in parts if part}


def _read(path: Path, needs: Needs) -> Split:
    return _split(_open(path, needs), needs)


def _split(table: Table, needs: Needs) -> Split:
    layout = layout_of(table, needs)
    if not layout.labels and not needs.may_copy_input:
        missing = listed(needs.schema.label_columns) or "the model's input takes all that it has"
        raise Unlabelled(f"{table.path} has no column of labels: {missing}")
    if layout.labels and all(cell.lower() in _MISSING for at in layout.labels for cell in table.sample(at)):
        raise Unlabelled(f"{table.line_name(0)}: the label is missing, here and in the next rows")
    features, labels = (tuple(table.names[at] for at in each) for each in (layout.features, layout.labels))
    if labels and not needs.label and not needs.schema.label_columns:
        note(f"the labels are taken from column {listed(labels)} of {table.path}. `label` names other columns")
    named = partial(replace, columns=table.names, feature_columns=features, label_columns=labels)
    paths = images_named_in(table, layout.features[0]) if layout.files else []
    if (repeats := len(paths) - len({*paths})) and not needs.known:
        note(f"{repeats:,} rows of {table.path} name an image again. A held-out row may then show a trained one")
    first_labels = table.sample(layout.labels[0])[:1] if len(labels) == 1 else []
    if paths and len(needs.output_shape) == 3 and any(map(is_image, first_labels)):
        pairs = pair_split(table.path, paths, images_named_in(table, layout.labels[0], targets=True), labels[0], needs)
        return replace(pairs, schema=named(pairs.schema))
    targets, schema = _targets(table, layout.labels, needs) if layout.labels else (None, Schema("input"))
    if paths:
        return image_split(table.path, paths, targets, named(schema), needs)
    inputs = _values(table, layout, needs)
    return Split(inputs, inputs if targets is None else targets, str(table.path), named(schema), table.line_name)


def _values(table: Table, layout: Layout, needs: Needs) -> Array:
    pixels = len(needs.input_shape) > 1 or prod(needs.input_shape) >= _MANY_FEATURES
    return table.numbers(layout.features, needs.precision, layout.packed, pixels=pixels)


def _targets(table: Table, columns: list[int], needs: Needs) -> tuple[Array, Schema]:
    names, outputs = tuple(table.names[at] for at in columns), prod(needs.output_shape)
    if len(needs.schema.label_columns) == len(columns) and not table.dialect.has_header:
        names = needs.schema.label_columns
    if len(columns) > 1:
        if len(columns) != outputs:
            raise Error(f"{table.path} has {len(columns)} columns of labels, but the model has {outputs} outputs")
        values = table.numbers(columns, needs.precision)
        return values, Schema("values") if needs.wants == "values" else Schema("labels", names)
    are_amounts = len(cells := {*table.sample(columns[0])}) > 2 and all(re.search(r"\d", cell) for cell in cells)  # $5
    if outputs == 1 and (table.is_numeric(columns[0]) or are_amounts) and needs.schema.kind != "classes":
        schema = Schema("labels", names) if needs.wants == "shares" else Schema("values")
        return table.numbers(columns, needs.precision), schema
    texts, places = table.texts(columns[0])
    if needs.wants == "shares" and outputs > 1 and (tagged := _tags(texts, needs)):
        tags = in_order({tag for each in tagged for tag in each})
        marks = np.array([[tag in each for tag in tags] for each in tagged], np.uint8)
        return converted(places, marks.__getitem__), Schema("labels", tuple(tags))
    if missing := [at for at, text in enumerate(texts) if text.lower() in _MISSING[: 1 if _are_words(texts) else None]]:
        line = table.line_name(int(np.isin(places, missing).argmax()))
        raise Error(f"{line}: the label in column {names[0]} is missing. Fill it in, or remove the row")
    numbers = [as_number(text, table.dialect.decimal) if is_numeral(text) else None for text in texts]
    if None in numbers:
        order = {text: at for at, text in enumerate(in_order(set(texts)))}
        return converted(places, np.array([order[text] for text in texts]).__getitem__), Schema("classes", (*order,))
    values = np.array(numbers)
    whole = (values == values.clip(-(2**53), 2**53).round()).all()
    return converted(places, values.astype(np.int64 if whole else np.float64).__getitem__), Schema("classes")


def _are_words(texts: list[str]) -> bool:
    """Among words, `NA` may be a class."""
    return any(not is_numeral(text) and text.lower() not in _MISSING for text in texts)


def _tags(texts: list[str], needs: Needs) -> list[set[str]] | None:
    """Each text's labels, if some hold several: `cat|dog`, `cat, dog` or `cat dog`."""
    for separator in (r"[|;,]", r"\s"):
        tagged = [{tag.strip("[]'\" ") for tag in re.split(separator, text)} - {""} for text in texts]
        if any(len(each) > 1 for each in tagged) and (separator != r"\s" or len(set().union(*tagged)) <= needs.classes):
            return tagged
    several = needs.schema.kind == "labels" or ("" in texts and _are_words(texts))
    return [{text} - {""} for text in texts] if several else None

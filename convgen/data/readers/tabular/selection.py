"""Which files or sheets make up each part of a data set, and whether several are its classes or its shards."""

import re
from collections.abc import Mapping
from itertools import islice
from math import prod
from pathlib import Path
from typing import TypeAlias, TypeVar

from convgen.data.listing import Folder
from convgen.data.names import Part, group_by, listed, name_key, natural_sorted, part_of, tidy, words
from convgen.data.readers.tabular.cells import is_numeral
from convgen.data.readers.tabular.column_roles import column_roles
from convgen.data.readers.tabular.formats import CSV_SUFFIXES, SUFFIXES, Encoding, TableSource, sources_in, table_name
from convgen.data.readers.tabular.label_columns import ARCHIVE_FILE
from convgen.data.readers.tabular.table import Table
from convgen.data.schema import Files, ModelSpec
from convgen.errors import Error

Selection: TypeAlias = tuple[list[TableSource], Files]  # what one part is read from
_Item = TypeVar("_Item")

_VERSION = re.compile(r"(?<![a-z])(v|ver|version|copy)[ _-]?#|\(#\)")  # such files repeat each other
_CLASS_NUMBER = re.compile(r"(class|label|digit)?[ _-]?\d+", re.IGNORECASE)


def table_files(folder: Folder, spec: ModelSpec) -> list[Path]:
    """The folder's tables. Of one that is there in several formats, only the first of `SUFFIXES`."""
    suffixes = CSV_SUFFIXES if spec.schema.version == 1 else (*SUFFIXES, ".txt")
    by_stem: dict[str, Path] = {}
    for file in (file for suffix in suffixes for file in folder.files(suffix)):
        is_text = file.suffix.lower() == ".txt" and not ARCHIVE_FILE.fullmatch(file.name)
        if not is_text and "submission" not in words(file.name):
            by_stem.setdefault(table_name(file), file)
    return [*map(Path, natural_sorted(map(str, by_stem.values())))]


def by_part(names: Mapping[_Item, str]) -> dict[Part, list[_Item]]:
    """Groups files or sheets by their names. With none for training, those of no part are for training."""
    found = group_by(names, lambda item: part_of(names[item]))
    parts: dict[Part, list[_Item]] = {"train": found[None]} if None in found else {}
    for part, items in found.items():
        if part:  # train.csv is the part, and train_notes.csv is not
            parts[part] = [item for item in items if len(words(names[item])) == 1] or items
    return parts


def stated_sheets(path: Path, spec: ModelSpec) -> tuple[list[TableSource], list[TableSource]]:
    """The sources of a file that the model file and the weights allow, and all that it has."""
    sources, known = sources_in(path), spec.schema.table.sheet
    if len(sources) > 1 and (stated := spec.table.sheet):
        if not (named := [each for each in sources if name_key(each.sheet or "") == name_key(stated)]):
            raise Error(f"{path} has no sheet {stated}. Its sheets are {listed([str(s.sheet) for s in sources], 12)}")
        return named[:1], sources
    allowed = [each for each in sources if known and each.sheet == known]
    if not allowed and spec.window and len(sources) > 1:
        allowed = [each for each in sources if not _is_notes(each, spec)]
    return allowed or sources, sources


def _is_notes(sheet: TableSource, spec: ModelSpec) -> bool:
    """With too few numbers for one window, a sheet is no recording."""
    cells = (cell for line in sheet.lines(Encoding("utf-8")) for cell in line.split("\t"))
    return len([*islice(filter(is_numeral, cells), prod(spec.input_shape))]) < prod(spec.input_shape)


def _name(source: TableSource) -> str:
    return source.sheet if source.sheet and source.is_one_of_several else table_name(source.path)


def class_name(source: TableSource) -> str:
    """`walk.csv` and `walk_train.csv` are of the class `walk`."""
    pieces = re.split(r"([_ .-]+)", _name(source))
    if len(pieces) > 1 and part_of(pieces[0]):
        pieces = pieces[2:]
    elif len(pieces) > 1 and part_of(pieces[-1]):
        pieces = pieces[:-2]
    return tidy("".join(pieces))


def selection_of(sources: list[TableSource], spec: ModelSpec) -> Selection:
    names, files = [*map(class_name, sources)], spec.table.files
    classes = {*map(name_key, spec.schema.class_names)}
    if not files and spec.schema.table.files == "classes" and {*map(name_key, names)} <= classes:
        files = "classes"
    if len(sources) == 1:
        return sources, "classes" if files == "classes" and name_key(names[0]) in classes else None
    if files:
        return sources, files
    patterns = {re.sub(r"\d+", "#", name.lower()) for name in names}
    is_numbered = len(patterns) == 1 and not _VERSION.search(min(patterns))
    are_named_for_classes = not is_numbered or all(_CLASS_NUMBER.fullmatch(_name(each)) for each in sources)
    if spec.schema.label_columns:  # a competition's test part has no labels, and its shards may be called 0 and 1
        are_named_for_classes = not is_numbered and {*map(name_key, names)} <= classes
    has_room = not spec.may_be_autoencoder and spec.output_shape[0] >= len(sources)
    if labels := _labels_of(sources, spec):
        if is_numbered or _has_one_class_each(*labels):
            return sources, "shards"
    elif labels is not None and are_named_for_classes and (has_room or spec.target_type != "values"):
        return sources, "classes"
    elif labels is not None and (spec.may_be_autoencoder or spec.schema.label_columns):
        return sources, "shards"
    elif labels is None and is_numbered and not sources[0].is_one_of_several:
        return sources, "shards"  # reading them says what is wrong
    elif len(fitting := [source for source in sources if _labels_of([source], spec)]) == 1:
        return fitting, None  # beside notes, or a key to its classes
    is_book = len({source.path for source in sources}) == 1
    place = sources[0].path if is_book else sources[0].path.parent
    found = listed([str(each.sheet) if is_book else each.path.name for each in sources])
    one = f'Name one, as in `table sheet="{sources[0].sheet}"`' if is_book else "Give the path of one"
    raise Error(
        f"{place} holds several tables: {found}. {one}; or write `table files=shards` to join them, "
        "or `table files=classes` if each is named for the class of its rows"
    )


def _labels_of(sources: list[TableSource], spec: ModelSpec) -> tuple[Table, list[int]] | tuple[()] | None:
    """Their joint table and its label columns; or nothing if it has no labels; or None if it does not fit the model."""
    try:
        labels = column_roles(table := Table(sources, spec), spec).labels
    except Error:
        return None
    return (table, labels) if labels else ()


def _has_one_class_each(table: Table, labels: list[int]) -> bool:
    pairs = {*zip(table.locations[:, 0].tolist(), table.factorize(labels[0])[1].tolist(), strict=True)}
    return len(labels) == 1 and len(pairs) == len(table.sources) == len({label for _, label in pairs})

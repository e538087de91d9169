"""Files beside folders of images that tell their labels (tables) or their parts (lists such as `train.txt`)."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import TypeAlias

from convgen.data.listing import Folder, image_finder, is_image, is_sample_file, stem_of
from convgen.data.names import Part, Parts, name_key, part_of, stems, tidy
from convgen.data.readers.errors import BadImages
from convgen.data.readers.folders.pairing import pair
from convgen.data.readers.tabular.formats import SUFFIXES, opened
from convgen.data.readers.tabular.table import Table
from convgen.data.schema import ModelSpec, Unlabelled
from convgen.data.split import Split
from convgen.data.suffixes import SOUND_SUFFIXES
from convgen.errors import Error

_LABEL_WORDS = {"label", "clas", "classe", "target", "category", "tag"}  # as `stems` leaves them
_ReadListed: TypeAlias = Callable[[Path, set[str]], Split]

_FILLERS = {"list", "split", "set", "image", "img", "file", "id", "name"}


@dataclass(frozen=True)
class ImageTable:
    """A table with a column that names images."""

    table: Table
    column: int
    images: list[list[str]]  # for each row, those that fit

    def other_columns(self) -> tuple[list[int], list[int]]:
        """The columns beside that of the images: those named like labels, and the rest."""
        columns = [at for at in range(len(self.table.names)) if at != self.column]
        named = [at for at in columns if stems(self.table.names[at]) & _LABEL_WORDS]
        return named, [at for at in columns if at not in named]


def _image_tables(folder: Folder, paths: Sequence[str], suffixes: tuple[str, ...]) -> Iterator[ImageTable]:
    """The tables in or above `folder` that name half of the images, or more. Those of another part do not count."""
    near = [path for each in folder.ancestors for path in sorted(each.others) if path.lower().endswith(suffixes)]
    files = [Path(path) for path in near if not folder.part or part_of(stem_of(path)) in (None, folder.part)]
    files = [path for path in files if "submission" not in path.name.lower()]
    fitting = image_finder(paths if files else ())
    for file in files:
        with suppress(Error):  # a file that is no table labels nothing
            table = Table(file)
            columns = [at for at in range(len(table.names)) if any(map(fitting, table.head(at)))]
            if columns:
                column = max(columns, key=lambda at: (is_sample_file(table.head(at)[0]), len({*table.head(at)})))
                texts, codes = table.factorize(column)
                images = [*map(fitting, texts)]
                if 2 * sum(map(len, images)) >= len(paths):
                    yield ImageTable(table, column, [images[at] for at in codes.tolist()])


def adds_to_names(file: Path) -> bool:
    """Whether a table has images and targets, and gives them parts or pairs them otherwise than their names do."""
    table = Table(file)
    columns = [at for at in range(len(table.names)) if any(map(is_image, table.head(at)))]
    if len(columns) < 2:
        return False
    images, targets = (table.cells(at) for at in columns[:2])
    names = [{cell: stem_of(cell.replace("\\", "/")) for cell in side} for side in (images, targets)]
    by_name = pair(names[0], names[1]).targets
    has_parts = bool(part_of(file.name)) or table.part_column is not None
    return has_parts or by_name != dict(zip(images, targets, strict=True))


def conflicting_table(folder: Folder, classes: Mapping[str, Sequence[str]], spec: ModelSpec) -> Path | None:
    """A table that names the images of these class folders, and gives them other labels."""
    class_of = {path: name for name, paths in classes.items() for path in paths}
    for found in _image_tables(folder, [*class_of], SUFFIXES):
        named, others = found.other_columns()
        columns = named or [at for at in others if len(found.table.factorize(at)[0]) <= max(spec.classes, len(classes))]
        is_list_of_classes = len(found.images) == len(classes) < len(class_of)
        has_one_for_each_output = not named and spec.target_type != "classes" and len(others) == prod(spec.output_shape)
        if has_one_for_each_output:
            agrees = len(others) == 1 and _agrees(found, others[0], class_of)
        else:
            agrees = not columns or any(_agrees(found, at, class_of) for at in columns)
        if not agrees and not is_list_of_classes:
            return found.table.path
    return None


def _agrees(found: ImageTable, column: int, class_of: Mapping[str, str]) -> bool:
    """Whether each label stands for one folder: its own, if it is a folder's name."""
    folders = {name_key(name) for name in {*class_of.values()}}
    cells = map(name_key, found.table.cells(column))
    rows = [(label, paths) for label, paths in zip(cells, found.images, strict=True) if paths]
    if {label for label, _ in rows} <= folders:
        return all(any(name_key(class_of[path]) == label for path in paths) for label, paths in rows)
    links = {(label, class_of[path]) for label, paths in rows for path in paths}
    return len(links) == len({label for label, _ in links}) == len({name for _, name in links})


def classes_by_table(folder: Folder, paths: Sequence[str], known: Sequence[str]) -> tuple[dict[str, list[str]], str]:
    """For a part with no class folders: its images by class, and the table that names their `known` classes."""

    def key(name: str) -> str:
        return name_key(name).lstrip("0")

    names = {key(name): name for name in known}
    for found in _image_tables(folder, paths, (*SUFFIXES, ".txt")):
        table, (named, others) = found.table, found.other_columns()
        texts = {at: table.factorize(at)[0] for at in named + others}
        with_classes = {at for at in texts if any(key(text) in names for text in texts[at] if text)}
        named = [at for at in named if at in with_classes]
        others = [at for at in others if at in with_classes and all(key(text) in names for text in texts[at])]
        if not (columns := named or others) or len(texts[columns[0]]) == 1 < len(found.images):
            continue  # one value throughout is a placeholder
        if len(columns) > 1:
            raise Error(f"several columns of {table.path} may hold the classes. Name one `label` in its header")
        classes: dict[str, list[str]] = defaultdict(list)
        for row, (cell, fitting) in enumerate(zip(table.cells(columns[0]), found.images, strict=True)):
            if len(fitting) != 1:
                raise Error(f"{table.line_name(row)}: {len(fitting)} images under {folder} fit this row, and not one")
            classes[names.get(key(cell), cell)] += fitting
        return classes, str(table.path)
    return {}, ""


@dataclass(frozen=True)
class _SplitList:
    """The samples of one part."""

    file: str
    paths: set[str]
    missing: list[str]  # lines that name no sample


def listed_parts(folder: Folder, paths: Iterable[str], read: _ReadListed, task: str = "") -> Parts:
    """The parts that lists divide `paths` into. `read` makes the samples of a list's file and its images."""

    def split(part: Part, listing: _SplitList) -> Split:
        if not listing.paths:
            raise Unlabelled(f"{listing.file} lists no labelled images" + " that no other list has" * (part == "train"))
        if missing := listing.missing:
            raise BadImages(*(f"{listing.file} lists {line!r}, but no one labelled image fits" for line in missing))
        found = read(Path(listing.file), listing.paths)
        kind = "recordings" if folder.suffixes == SOUND_SUFFIXES else "images"
        return replace(found, where=f"the {part} {kind} in {folder}", other_files=[*found.other_files, listing.file])

    return {part: partial(split, part, listing) for part, listing in _lists_near(folder, paths, task).items()}


def _lists_near(folder: Folder, paths: Iterable[str], task: str) -> dict[Part, _SplitList]:
    """The lists that name `paths`. Where tasks have lists of their own, `task` chooses by its words.

    What is listed for validation or testing is never trained on. With no list for training, all the rest is.
    """
    candidates = {each: files for each in _folders_for_lists(folder.ancestors[-1]) if (files := _lists_in(each))}
    if not candidates:
        return {}
    find = image_finder(images := {*paths})
    found = {}
    for place, files in candidates.items():
        lists = {part: _read_list(file, find) for part, file in files.items()}
        if any(len(each.paths) >= max(1, len(each.missing)) for each in lists.values()):  # not only by chance
            found[place] = lists
    fitting = [lists for place, lists in found.items() if stems(place.name) & stems(task)] or [*found.values()]
    fitting = [lists for lists in fitting if not any(each.missing for each in lists.values())] or fitting
    if not fitting:
        return {}
    lists, *rivals = fitting
    for rival in rivals:
        if [each.paths for each in rival.values()] != [each.paths for each in lists.values()]:
            first, second = (next(iter(each.values())).file for each in (lists, rival))
            raise Error(f"both {first} and {second} divide the samples into parts. Move one set of lists away")
    held = {path for part, each in lists.items() if part != "train" for path in each.paths}
    train = lists.get("train") or _SplitList(next(iter(lists.values())).file, images, [])
    is_undivided = all(each.paths == images for each in lists.values()) if "train" in lists else held == images
    return {} if is_undivided else lists | {"train": _SplitList(train.file, train.paths - held, train.missing)}


def _folders_for_lists(folder: Folder) -> list[Folder]:
    inner = (each for each in folder.folders if not each.images and not each.is_output)
    return [folder, *(deeper for each in inner for deeper in _folders_for_lists(each))]


def _lists_in(folder: Folder) -> dict[Part, str]:
    """`train.txt` comes before `train_list.txt`, and `trainval.txt` last."""
    found: dict[Part, str] = {}
    files = [path for path in folder.others if path.lower().endswith(".txt")]
    for path in sorted(files, key=lambda path: ("trainval" in stem_of(path).lower(), len(path), path)):
        name = stem_of(path).replace("trainval", "train")
        if (part := part_of(name)) and len(stems(name) - _FILLERS) == 1:
            found.setdefault(part, path)
    return dict(sorted(found.items()))


def _read_list(file: str, find: Callable[[str], list[str]]) -> _SplitList:
    """A line starts with an image's name, which may lack its folders and its extension."""
    with opened(Path(file)) as text:
        lines = [tidy(line).replace("\\", "/") for line in text if line.strip() and not line.startswith("#")]
    paths, missing = set(), []
    for line in lines:
        whole = [] if is_image(line.rpartition(" ")[0]) else find(line)  # it may name an image and its mask
        if len(found := whole if len(whole) == 1 else find(re.split(r"[\s,]", line)[0])) == 1:
            paths.add(found[0])
        else:
            missing.append(line)
    return _SplitList(file, paths, missing)

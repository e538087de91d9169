"""Finds the images that a table names."""

import os
from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from convgen.data.globs import Globs
from convgen.data.listing import Folder, stem_of
from convgen.data.names import Part, group_by, part_of, tidy, words
from convgen.data.readers.errors import BadImages, BadRecordings
from convgen.data.readers.tabular.table import Table
from convgen.data.roles import role_of
from convgen.util.system import with_slashes


def images_named_in(table: Table, column: int, *, targets: bool = False) -> list[str]:
    """A name leads from the table's folder. If it leads nowhere, it may lack its folders or its extension."""
    (texts, places), search = table.factorize(column), _Search(table, targets)
    prefer_train = table.spec.schema.version == 1  # such a run took the image under `train` where several fitted
    names = [text.replace("\\", "/") for text in texts]
    parts: list[Part | None] = [None]
    if (at := table.part_column) is not None and not prefer_train:
        cells, part_places = table.factorize(at)
        parts = [*map(part_of, cells)]
        places = places.astype(np.int64) * len(parts) + part_places
    keys, rows, places = np.unique(places, return_index=True, return_inverse=True)
    asked = [divmod(key, len(parts)) for key in keys.tolist()]
    found = [search.matches(names[name], parts[part]) for name, part in asked]
    if any(len(each) > 1 for each in found):
        found = [search.of_part(each, "train") for each in found] if prefer_train else search.in_one_place(found)
    errors, kind = list[str](), table.spec.file_kind
    for (name, _), row, paths in zip(asked, rows, found, strict=True):
        if len(paths) > 1:
            line = Globs(paths[0].rpartition("/")[0], str(table.path)).line()
            hint = f". Write the folder and the extension in the table. Or choose a folder: to train, as in `{line}`"
            hint += "; to predict, give the folder in the table's place"
            problem = f"{texts[name]!r} may be {paths[0]} or {paths[1]}"
        elif not paths:
            hint = f". If column {table.names[column]} does not name {kind}s, write `drop {table.quoted(column)}`"
            problem = f"there is no {kind} {texts[name]!r} {search.where}"
        else:
            continue
        errors.append(f"{table.line_name(row)}: {problem}{'' if errors else hint}")
    if errors:
        raise (BadRecordings if table.spec.rate else BadImages)(*errors)
    return [found[at][0] for at in places.tolist()]


class _Search:
    def __init__(self, table: Table, targets: bool) -> None:
        self._top, self._targets = f"{with_slashes(table.path.parent)}/", targets
        self._spec = table.spec
        self._is_submission = "submission" in words(table.path.name)
        self._part = "test" if self._is_submission else part_of(table.path.name)
        self._named = () if targets else table.spec.named_images
        self._index = cache(self._new_index)
        self.where = "among those that `images=` names" if self._named else f"in or under {table.path.parent}"

    def matches(self, text: str, part: Part | None) -> list[str]:
        """`part` is the row's own."""
        has_suffix = self._spec.is_sample_file(text)
        if has_suffix and not self._named and os.path.isfile(path := os.path.join(self._top, text)):  # noqa: PTH113, PTH118
            return [path]
        folder, _, name = text.rpartition("/")
        # Where the folder that is meant is there, a namesake in another is not the image.
        meant = _key(folder.rpartition("/")[2])
        index = self._index(meant, None) if meant in self._by_name else self._index(None, part)
        found = index.get(_key(name.rpartition(".")[0] if has_suffix else name), [])
        if len(found) > 1:
            found = _preferred(sorted(found), lambda path: f"/{text}".casefold() in tidy(path).casefold())
            found = _preferred(found, lambda path: f"/{text}" in path)
            found = self.of_part(found, part) if part else found
        return found

    def of_part(self, paths: list[str], part: Part) -> list[str]:
        return _preferred(paths, lambda path: self._part_of(path.rpartition("/")[0]) == part)

    def in_one_place(self, found: list[list[str]]) -> list[list[str]]:
        """Keeps the images of the one part or folder that has all the table's names, if there is only one."""
        folders = {path.rpartition("/")[0] for paths in found for path in paths}
        places = {folder: self._part_of(folder) or folder for folder in folders}
        by_row = [[places[path.rpartition("/")[0]] for path in paths] for paths in found]
        counts = Counter(place for row in by_row for place in {*row})
        if len(whole := [place for place, count in counts.items() if count == len(found)]) != 1:
            return found
        rows = zip(found, by_row, strict=True)
        return [[path for path, place in zip(*row, strict=True) if place == whole[0]] for row in rows]

    def _part_of(self, folder: str) -> Part | None:
        return part_of(folder[len(self._top) :]) if folder.startswith(self._top) else None

    def _new_index(self, name: str | None, part: Part | None) -> dict[str, list[str]]:
        """The images in the folders of that name, or else in the likely ones, by their stems."""
        folders = self._likely_folders(part) if name is None else self._by_name[name]
        paths = (path for folder in folders for path in self._by_folder[folder])
        return group_by(paths, lambda path: _key(stem_of(path)))

    @cached_property
    def _by_folder(self) -> dict[str, list[str]]:
        if not self._named:
            top = Folder(self._top, suffixes=self._spec.suffixes)
            return {folder.path.rstrip("/"): folder.images for folder in top.image_folders()}
        return group_by(self._named, lambda path: path.rpartition("/")[0])

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        return group_by(self._by_folder, lambda folder: _key(folder.rpartition("/")[2]))

    def _likely_folders(self, row_part: Part | None) -> list[str]:
        """train.csv means the images under `train`, and not their masks. A submission never means those."""
        folders = [*self._by_folder]
        if self._is_submission and not self._named:
            folders = [folder for folder in folders if self._part_of(folder) != "train"]
        if self._part and not row_part:
            folders = _preferred(folders, lambda folder: self._part_of(folder) == self._part)
        if self._named or self._spec.rate:  # recordings have no masks
            return folders
        return _preferred(folders, lambda folder: (role_of(folder[len(self._top) :]) == "targets") == self._targets)


def _preferred(paths: list[str], fits: Callable[[str], bool]) -> list[str]:
    return [*filter(fits, paths)] or paths


def _key(name: str) -> str:
    return tidy(name).casefold()

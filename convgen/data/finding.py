"""Finds the images that a table names."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from convgen.data.images.faults import BadImages
from convgen.data.listing import images_under, is_image
from convgen.data.names import part_of, tidy
from convgen.data.roles import role_of
from convgen.data.tables.table import Table


def images_named_in(table: Table, column: int, *, targets: bool = False) -> list[str]:
    """A name leads from the table's folder. If it leads nowhere, it may lack its folders or its extension."""
    (texts, places), search = table.texts(column), _Search(table.path, targets)
    paths, faults = [], list[str]()
    for text, row in zip(texts, np.unique(places, return_index=True)[1], strict=True):
        found = search.matches(text.replace("\\", "/"))
        if len(found) == 1:
            paths.append(found[0])
        elif found:
            hint = "Write the folder and the extension"
            faults.append(f"{table.line_name(row)}: {text!r} may be {found[0]} or {found[1]}. {hint}")
        else:
            hint = f". If column {table.names[column]} does not name images, write `drop {table.written(column)}`"
            lack = f"there is no image {text!r} in or under {table.path.parent}"
            faults.append(f"{table.line_name(row)}: {lack}{'' if faults else hint}")
    if faults:
        raise BadImages(*faults)
    return paths if len(paths) == len(places) else [paths[at] for at in places]


class _Search:
    def __init__(self, table: Path, targets: bool) -> None:
        self._top, self._part, self._targets = f"{table.parent}/", part_of(table.name), targets
        self._indices: dict[str | None, dict[str, tuple[str, ...]]] = {}

    def matches(self, text: str) -> Sequence[str]:
        has_suffix = is_image(text)
        if has_suffix and os.path.isfile(path := os.path.join(self._top, text)):  # noqa: PTH113, PTH118
            return [path]
        folder, _, name = text.rpartition("/")
        # Where the folder that is meant is there, a namesake in another is not the image.
        meant = folder.rpartition("/")[2].casefold()
        index = self._index(meant if meant in self._by_name else None)
        found: Sequence[str] = index.get(_key(name.rpartition(".")[0] if has_suffix else name), ())
        if len(found) > 1:
            found = _preferred(sorted(found), lambda path: f"/{text}".casefold() in tidy(path).casefold())
            found = _preferred(found, lambda path: text in path)
            found = _preferred(found, lambda path: part_of(path[len(self._top) :].rpartition("/")[0]) == "train")
        return found

    def _index(self, name: str | None) -> dict[str, tuple[str, ...]]:
        """The images in the folders of that name, or else in the likely ones, by their stems."""
        if name not in self._indices:
            index = self._indices[name] = {}
            for folder in self._likely_folders() if name is None else self._by_name[name]:
                for path in self._by_folder[folder]:
                    stem = _key(path[len(folder) + 1 : path.rindex(".")])
                    index[stem] = (*index.get(stem, ()), path)
        return self._indices[name]

    @cached_property
    def _by_folder(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in images_under(Path(self._top)):
            found[path.rpartition("/")[0]].append(path)
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for folder in self._by_folder:
            found[_key(folder.rpartition("/")[2])].append(folder)
        return found

    def _likely_folders(self) -> list[str]:
        """train.csv means the images under `train`, and not their masks."""
        start = len(self._top)
        folders = _preferred([*self._by_folder], lambda folder: self._part in (None, part_of(folder[start:])))
        return _preferred(folders, lambda folder: (role_of(folder[start:]) == "targets") == self._targets)


def _preferred(paths: list[str], fits: Callable[[str], bool]) -> list[str]:
    return [*filter(fits, paths)] or paths


def _key(name: str) -> str:
    return tidy(name).casefold()

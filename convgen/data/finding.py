"""Finds the images that a table names."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from convgen.data.folders import role_of
from convgen.data.listing import images_under, is_image
from convgen.data.names import part_of, tidy
from convgen.data.table import Table
from convgen.errors import Error


def images_named_in(table: Table, column: int, *, targets: bool = False) -> list[str]:
    """A name leads from the table's folder. If it leads nowhere, it may lack its folders or its extension."""
    (texts, places), search, paths = table.texts(column), _Search(table.path, targets), []
    for at, text in enumerate(texts):
        found = search.matches(text.replace("\\", "/"))
        if len(found) != 1:
            line = table.line_name(int((places == at).argmax()))
            if found:
                raise Error(f"{line}: {text!r} may be {found[0]} or {found[1]}. Write the folder and the extension")
            raise Error(
                f"{line}: there is no image {text!r} in or under {table.path.parent}. "
                f"If column {table.names[column]} does not name images, write `drop {table.written(column)}`"
            )
        paths.append(found[0])
    return [paths[at] for at in places]


class _Search:
    def __init__(self, table: Path, targets: bool) -> None:
        self._top, self._part, self._targets = f"{table.parent}/", part_of(table.name), targets

    def matches(self, text: str) -> list[str]:
        if is_image(text) and os.path.isfile(path := os.path.join(self._top, text)):  # noqa: PTH113, PTH118
            return [path]
        folder, _, name = text.rpartition("/")
        found = self._by_stem.get(_stem(name), [])
        # Where the folder that is meant is there, a namesake in another is not the image.
        meant = self._by_name.get(folder.rpartition("/")[2].casefold()) or self._likely_folders
        found = [path for path in found if path.rpartition("/")[0] in meant]
        if len(found) > 1:
            found = _preferred(found, lambda path: f"/{text}".casefold() in tidy(path).casefold())
            found = _preferred(found, lambda path: text in path)
            found = _preferred(found, lambda path: part_of(path[len(self._top) :].rpartition("/")[0]) == "train")
        return found

    @cached_property
    def _paths(self) -> list[str]:
        return images_under(Path(self._top))

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self._paths:
            found.setdefault(_stem(path.rpartition("/")[2]), []).append(path)
        return found

    @cached_property
    def _by_name(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for folder in {path.rpartition("/")[0] for path in self._paths}:
            found.setdefault(tidy(folder.rpartition("/")[2]).casefold(), set()).add(folder)
        return found

    @cached_property
    def _likely_folders(self) -> set[str]:
        """train.csv means the images under `train`, and not their masks."""
        folders, start = [folder for each in self._by_name.values() for folder in each], len(self._top)
        folders = _preferred(folders, lambda folder: self._part in (None, part_of(folder[start:])))
        return {*_preferred(folders, lambda folder: (role_of(folder[start:]) == "targets") == self._targets)}


def _preferred(paths: list[str], fits: Callable[[str], bool]) -> list[str]:
    return [*filter(fits, paths)] or paths


def _stem(name: str) -> str:
    return tidy(name.rpartition(".")[0] if is_image(name) else name).casefold()

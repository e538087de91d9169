"""Data whose layout is said outright: `images="a/*.jpg" targets="b/*.png"`."""

import fnmatch
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from glob import iglob
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple

from convgen.data.listing import Folder
from convgen.data.names import Part, composed, shared_start
from convgen.data.suffixes import IMAGE_SUFFIXES, SOUND_SUFFIXES
from convgen.errors import Error, as_error
from convgen.util.system import with_slashes

_ARGUMENT = re.compile(r"""(images|targets)=((?:'[^']*'|"[^"]*")+|[^'"].*?)(?:\s+(?=images=|targets=)|\s*$)""", re.S)
_WILDCARD = re.compile(r"(\*+|\?|\[[^]]+\])")


@dataclass(frozen=True)
class Globs:
    """Patterns for images and targets. Their text, which `parse` reads, serves wherever a path to data does."""

    images: str
    targets: str | None = None

    @staticmethod
    def parse(text: str) -> "Globs | None":
        """None for a plain path. Quotes are optional, as a shell may have taken them off."""
        if not text.startswith(("images=", "targets=")):
            return None
        found = _ARGUMENT.findall(text := with_slashes(text))
        advice = f"write the data as images='a/*.jpg' targets='b/*.png', not as {text}"
        with as_error(lambda _: advice, ValueError):  # a backslash in front of the closing quote
            given = {name: shlex.split(value)[0] if value[0] in "'\"" else value for name, value in found}
        if _ARGUMENT.sub("", text) or len(given) < len(found) or "images" not in given or not all(given.values()):
            raise Error(advice)
        return Globs(**given)

    def under(self, folder: Path) -> "Globs":
        """The same patterns, with relative ones leading from `folder`."""

        def placed(pattern: str) -> str:
            path = folder / expanduser(pattern)  # noqa: PTH111 (Path's own fails on a name like ~$data)
            return with_slashes(path.resolve() if path.is_absolute() and ".." in path.parts else path)

        return Globs(placed(self.images), self.targets and placed(self.targets))

    @property
    def roots(self) -> tuple[Path, ...]:
        """The fixed leading folders of the patterns, without those that lie in another."""
        starts = (_split(pattern)[0] for pattern in vars(self).values() if pattern)
        folders = {start for start in starts if start.is_dir()}
        return tuple(sorted(folder for folder in folders if folders.isdisjoint(folder.parents)))

    def exists(self) -> bool:
        """Whether any file fits, as `Path.exists` tells for other data."""
        samples = matches(self.images, IMAGE_SUFFIXES + SOUND_SUFFIXES)
        return bool(samples or next(iglob(self.images, recursive=True), None))  # noqa: PTH207

    def line(self, part: Part = "train") -> str:
        """The model file's line that gives these patterns for a part."""
        patterns = "".join(f' {name}="{pattern}"' for name, pattern in vars(self).items() if pattern)
        return setting_for(part) + with_slashes(patterns)

    def __str__(self) -> str:
        return " ".join(f"{name}={shlex.quote(pattern)}" for name, pattern in vars(self).items() if pattern)


def setting_for(part: Part) -> str:
    return "data" if part == "train" else "validation"


def ambiguous(reason: str, *lines: str) -> Error:
    """Refuses a layout that has several readings. `lines` are the model file's settings that each settle it."""
    advice = "Say which in the train section:" if len(lines) > 1 else "If that is meant, write in the train section:"
    return Error("\n  ".join([f"{reason}. {advice}", *lines]))


class Match(NamedTuple):
    path: str
    folder: Folder  # its trail leads from the pattern's fixed start
    starred: tuple[int, ...]  # the places in that trail which a wildcard other than `**` matched
    wild: tuple[str, ...]  # what the wildcards matched, apart from the extension


def matches(pattern: str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Match]:
    """The images that fit, sorted by path. A plain folder stands for all images under it."""
    start, rest = _split(pattern)
    if not rest and not start.is_dir():
        folder = Folder(start.parent, suffixes=suffixes)
        return [Match(with_slashes(start), folder, (), ())] if start.name.lower().endswith(suffixes) else []
    found = {match.path: match for match in _search(Folder(start, suffixes=suffixes), rest or ("**",), (), ())}
    return [found[path] for path in sorted(found)]


def _split(pattern: str) -> tuple[Path, tuple[str, ...]]:
    """The start that exists as it is written, even if it is named like `scans [2020]`, and the other components."""
    start, components = Path(), Path(pattern).parts
    for at, name in enumerate(components):
        if not name.strip("*") or not os.path.exists(start / name):  # noqa: PTH110 (Path's own fails on long names)
            return start, components[at:]
        start /= name
    return start, ()


def _search(folder: Folder, rest: Sequence[str], starred: tuple[int, ...], wild: tuple[str, ...]) -> Iterator[Match]:
    first, *others = rest
    if first == "**":
        yield from _search(folder, others or ["*"], starred, wild)
        for inner in folder.folders:
            yield from _search(inner, rest, starred, (*wild, inner.name))
        return
    fits = _compiled(first).fullmatch
    files = [] if others else [(path, fits(composed(path.rpartition("/")[2]))) for path in folder.images]
    if fitting := [(path, found) for path, found in files if found]:
        for path, name in fitting:
            dot = name.string.rindex(".")
            texts = (name.string[start : min(end, dot)] for start, end in name.regs[1:])
            yield Match(path, folder, starred, (*wild, *filter(None, texts)))
        return
    for inner in folder.folders:  # also where a pattern ends in folders, as `*/images` does
        if found := fits(composed(inner.name)):
            places = (*starred, len(folder.trail)) if found.groups() else starred
            yield from _search(inner, others or ["**"], places, (*wild, *found.groups()))


def _compiled(component: str) -> re.Pattern[str]:
    """Brackets match one of the letters in them, or themselves."""

    def translated(piece: str) -> str:
        if not _WILDCARD.fullmatch(piece):
            return re.escape(piece)
        if piece[0] != "[":
            return "(.)" if piece == "?" else "(.*)"
        letters = fnmatch.translate(piece).rpartition("\\")[0]  # without its anchor
        return f"({re.escape(piece)}|{letters})"

    return re.compile("".join(map(translated, _WILDCARD.split(composed(component)))), re.S)


def pattern_for(paths: Sequence[str], name: str = "*") -> str:
    """A pattern for a message: it fits these images, whose names fit `name`, and as little else as it can."""
    folders = [path.split("/") for path in {path.rpartition("/")[0] for path in paths}]
    if len({*map(len, folders)}) == 1:
        components = [_covering(names) for names in zip(*folders, strict=True)]
    else:
        components = [with_slashes(os.path.commonpath(paths)), "**"]
    suffixes = {path[path.rindex(".") :] for path in paths}
    return "/".join([*components, name + (suffixes.pop() if len(suffixes) == 1 else ".*")])


def _covering(names: Sequence[str]) -> str:
    """`*_masks` for `train_masks` and `val_masks`."""
    if len({*names}) == 1:
        return names[0]
    end = "".join(shared_start([name[::-1] for name in names]))[::-1]
    return "*" + end * (len(end) > 3)

"""Sorts images into kinds, by their folders (`images`, `masks`) and by tags in their names (`a.tif`, `a_mask.tif`)."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from convgen.data.listing import Folder, common_folder, stem_of
from convgen.data.names import part_of, shared_ending, stems, words
from convgen.data.roles import PREVIEW_WORDS, TARGET_WORDS, Role, role_of, spaced

Branch: TypeAlias = tuple[str, int | None, Folder]  # an image folder, after the name and depth that give its role

_TAG_WORDS = (TARGET_WORDS | PREVIEW_WORDS) - {"y"}
_ENDING = re.compile(r"(?=((?:[-_. ]|(?<=\d))[A-Za-z]+(?:[-_. ][A-Za-z]+)*(?:[-_ ]?\d)?$))")
_START = re.compile(r"[A-Za-z]+[-_. ]?")


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images of one kind: those under folders of one name, with one tag in their own names."""

    folder: str
    tag: str
    role: Role | None
    names: dict[str, str]  # see `name_matching.Names`

    @property
    def title(self) -> str:
        return f"{spaced(self.folder)} {self.tag}"

    @property
    def kind(self) -> list[str]:
        """The same in every part."""
        return [*(word for word in words(spaced(self.folder)) if not part_of(word)), self.tag]

    @property
    def root(self) -> Path:
        return common_folder(self.names)

    def __str__(self) -> str:
        return str(self.root if self.tag == "*" else self.root / self.tag)


def image_sets_in(folders: list[Folder], depth: int = 0) -> list[ImageSet]:
    """`depth` is that of the folder which they all lie under."""
    return image_sets_of(_branches(folders, depth))


def image_sets_of(branches: Sequence[Branch]) -> list[ImageSet]:
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name, place, folder in branches:
        inner = [each for at, each in enumerate(folder.trail) if at != place and not part_of(spaced(each))]
        start = "".join(f"{each}/" for each in inner)
        groups[name].update((path, start + stem_of(path)) for path in folder.images)
    return [
        ImageSet(name, tag, role_of(tag) or role_of(name), {path: names[path] for path in paths})
        for name, names in groups.items()
        for tag, paths in by_tag([*names]).items()
    ]


def _branches(folders: list[Folder], depth: int) -> list[Branch]:
    """For each folder, the name and the depth at which its path diverges from those of another role, if it does."""
    groups = defaultdict(list)
    for folder in folders:
        groups[folder.trail[depth] if depth < len(folder.trail) else ""].append(folder)
    roles = {*map(role_of, groups)}
    here = [(name, depth if name else None, folder) for name, group in groups.items() for folder in group]
    if roles >= {"inputs", "targets"} or [*groups] == [""]:
        return [*here]
    below = [("", None, folder) for folder in groups.pop("", [])]
    deeper = [branch for group in groups.values() for branch in _branches(group, depth + 1)]
    is_plain_below = {role_of(name) for name in {name for name, _, _ in deeper}} >= {"inputs", "targets"}
    return [*here] if len(roles) > 1 and not is_plain_below else [*below, *deeper]


def by_tag(paths: Sequence[str]) -> dict[str, Sequence[str]]:
    """The paths by the pattern of their names, such as `*` and `*_mask`.

    A word like `mask` is a tag only where another file in the folder has the same name without it, or with another.
    """
    names = [*map(stem_of, paths)]
    text = "" if stems(shared_ending(names)) & _TAG_WORDS else "\n".join(names).lower()
    if not any(word in text for word in _TAG_WORDS) or not (tags := _tags(paths)):
        return {"*": paths}
    found = defaultdict(list)
    for path in paths:
        found[max((tag for _, tag in _readings(path) if tag in tags), key=len, default="*")].append(path)
    return {**found}


def _tags(paths: Sequence[str]) -> set[str]:
    readings = [[*_readings(path)] for path in paths]
    marked = {tag for tag in {tag for each in readings for _, tag in each} if stems(tag) & _TAG_WORDS}
    unmarked = defaultdict(list)
    for each in readings:
        for core, tag in each:
            if tag not in marked:
                unmarked[core].append(tag)
    paired = ([(core, tag) for core, tag in each if tag in marked and core in unmarked] for each in readings)
    anchors = {max(each, key=lambda reading: len(reading[0])) for each in paired if each}
    cores = {core for core, _ in anchors}
    counts = Counter(tag for core in cores for tag in unmarked[core])
    return {tag for _, tag in anchors} | {tag for tag, count in counts.items() if 2 * count >= len(cores)}


def _readings(path: str) -> Iterator[tuple[str, str]]:
    """Each way to read a path as a sample's name and a tag."""
    folder, stem = path[: path.rfind("/") + 1], stem_of(path)
    yield folder + stem, "*"
    for ending in _ENDING.findall(stem):
        yield folder + stem.removesuffix(ending), f"*{ending}"
    if start := _START.match(stem):
        yield folder + stem[start.end() :], f"{start[0]}*"

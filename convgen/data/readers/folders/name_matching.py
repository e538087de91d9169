"""Pairs images with their targets by name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from convgen.data.model_spec import ModelSpec
from convgen.data.names import shared_ending, shared_start, tidy
from convgen.data.readers.images.errors import BadImages
from convgen.data.readers.images.samples import pair_split
from convgen.data.roles import INPUT_WORDS, TARGET_WORDS, role_of
from convgen.data.split import Split
from convgen.errors import Error

Names: TypeAlias = Mapping[str, str]  # for each path, the folders and the stem that tell its sample, as in `city/12`
Keys: TypeAlias = tuple[Iterable[str], Iterable[str]]  # for the images and for the targets, in their order

_ROLE_WORDS = {word + ending for word in INPUT_WORDS | TARGET_WORDS for ending in ("", "s")}
_TOKEN = re.compile(r"[^\W\d_]+|\d+")


@dataclass(frozen=True)
class Pairing:
    targets: dict[str, str]  # by image
    unpaired: list[str]  # images
    clash: tuple[str, str] | None = None  # two files that fit one partner


def pair(images: Names, targets: Names, first: Keys | None = None) -> Pairing:
    """Tries ever looser keys of the names, until all images or all targets are paired. Else the key that pairs most."""
    best = Pairing({}, [*images])
    for keys in chain([first] if first else [], _keys([*images.values()], [*targets.values()])):
        found = _paired(images, targets, keys)
        if (len(found.targets), not found.clash) > (len(best.targets), not best.clash):
            best = found
        if len(best.targets) >= min(len(images), len(targets)):
            break
    return best


def _paired(images: Names, targets: Names, keys: Keys) -> Pairing:
    by_key: dict[str, str] = {}
    repeats = {key: path for key, path in zip(keys[1], targets, strict=True) if by_key.setdefault(key, path) != path}
    owners: dict[str, str] = {}
    unpaired, clash = [], None
    for key, path in zip(keys[0], images, strict=True):
        if key not in by_key:
            unpaired.append(path)
        elif owners.setdefault(key, path) != path:
            clash = clash or (owners[key], path)
        elif key in repeats:
            clash = clash or (by_key[key], repeats[key])
    return Pairing({path: by_key[key] for key, path in owners.items()}, unpaired, clash)


def _keys(*sides: list[str]) -> Iterator[Keys]:
    """The names as they are; then without words like `mask`, a suffix that a whole side has, and such a prefix."""
    yield map(tidy, sides[0]), map(tidy, sides[1])
    if ending := shared_ending(sides[1]):  # the usual case of what follows, at less cost
        yield map(tidy, sides[0]), (tidy(name.removesuffix(ending)) for name in sides[1])
    places = [[name.rpartition("/")[0] for name in side] for side in sides]
    keys = {place: _folder_key(place) for place in {*chain(*places)}}
    folders = [[keys[place] for place in side] for side in places]
    if not all(map(any, folders)):  # one side is flat, so the other's folders tell nothing
        folders = [[""] * len(side) for side in sides]

    def joined(side: int, stems: list[list[str]]) -> list[str]:
        return [f"{folder}/{' '.join(stem)}" for folder, stem in zip(folders[side], stems, strict=True)]

    tokens = [[_tokens(name.rpartition("/")[2]) for name in side] for side in sides]
    plain = [joined(side, _without_roles(tokens[side])) for side in (0, 1)]
    yield plain[0], plain[1]
    stems = [_without_roles(_without_ending(side)) for side in tokens]
    short = [joined(side, stems[side]) for side in (0, 1)]
    yield from ((plain[0], short[1]), (short[0], plain[1]), (short[0], short[1]))
    yield joined(0, _numbered(stems[0])), joined(1, _numbered(stems[1]))


def _folder_key(folders: str) -> str:
    """A folder such as `trimaps` or `gtFine` is no part of a sample's name, unless it is numbered."""
    telling = [name for name in folders.split("/") if not role_of(name) or name[-1].isdecimal()]
    return " ".join(_without_roles([_tokens(" ".join(telling))])[0])


def _tokens(name: str) -> list[str]:
    return _TOKEN.findall(tidy(name).casefold())


def _without_roles(stems: list[list[str]]) -> list[list[str]]:
    return [[token for token in stem if token not in _ROLE_WORDS] for stem in stems]


def _without_ending(stems: list[list[str]]) -> list[list[str]]:
    """An ending starts with a word and has no long number, as in `_L`, `_training` and `_leftImg8bit`."""
    shared = shared_start([stem[:0:-1] for stem in stems])
    length = 0
    for count, token in enumerate(shared, 1):
        if not token.isdecimal():
            length = count
        elif len(token) > 1:
            break
    return [stem[: len(stem) - length] for stem in stems]


def _numbered(stems: list[list[str]]) -> list[list[str]]:
    """Without the words that all start with, and without leading zeros: `ct_01` is `liver_1`."""
    shared = shared_start([stem[:-1] for stem in stems])
    start = next((at for at, token in enumerate(shared) if token.isdecimal()), len(shared))
    return [[token.lstrip("0") for token in stem[start:]] for stem in stems]


def check_pairing(pairing: Pairing, where: object, *, may_lack: bool = False) -> None:
    """Where most images have no target, only some were annotated. Where few have none, files have gone missing."""
    if pairing.clash:
        first, second = sorted(pairing.clash)
        raise Error(f"{first} and {second} have the same name, so they cannot be paired. Rename or remove one")
    if not pairing.targets or (0 < len(pairing.unpaired) <= len(pairing.targets) and not may_lack):
        raise BadImages(*(f"{path} has no file of the same name in {where}" for path in sorted(pairing.unpaired)))


def paired_split(source: Path, targets: Mapping[str, str], name: str, spec: ModelSpec) -> Split:
    paths = sorted(targets)
    return pair_split(source, paths, [targets[path] for path in paths], name, spec)

"""What the names of files, folders, arrays and columns tell."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Literal, TypeAlias, TypeVar

from convgen.data.split import Split

Part: TypeAlias = Literal["train", "validation", "test"]
Parts: TypeAlias = dict[Part, Callable[[], Split]]  # a part is read only if it is used
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")

_PARTS: dict[str, Part] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_LAST_WORD = re.compile(r"[-_. ][A-Za-z]+$")
_DIGITS = re.compile(r"([0-9]{1,18})")


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def stems(name: str) -> set[str]:
    """Its words, in the singular."""
    return {word.removesuffix("s") for word in words(name)}


def part_of(name: str) -> Part | None:
    """The part that `x_train`, `PublicTest` or `valset` belongs to."""
    found = {_PARTS.get(word.removesuffix("set")) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def composed(name: str) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def tidy(name: str) -> str:
    return composed(name.strip())


@lru_cache(1 << 16)  # each name of a wide table is asked for several times
def name_key(name: str) -> str:
    """The same for names that differ in letter case or spacing."""
    return " ".join(tidy(name).casefold().replace("_", " ").split())


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """The items by their keys, both in the order in which they come. A key with no items gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def natural_sorted(names: Iterable[str]) -> list[str]:
    """Sorted, with 2 before 10."""

    def key(name: str) -> tuple[list[str], str]:
        return [piece.zfill(18) if at % 2 else piece for at, piece in enumerate(_DIGITS.split(name))], name

    return sorted(names, key=key)


def shared_start(sequences: Sequence[Sequence[str]]) -> list[str]:
    """The letters or words that all of them begin with."""
    first, last = min(map(list, sequences), default=[]), max(map(list, sequences), default=[])
    return first[: next((at for at, each in enumerate(first) if each != last[at]), len(first))]


def shared_ending(names: Sequence[str]) -> str:
    """The last word, such as `_mask`, if all the names end in it."""
    found = _LAST_WORD.search(names[0]) if names else None
    return found[0] if found and all(name.endswith(found[0]) for name in names) else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 8) -> str:
    """The names for a message, with the middle of a long list left out."""
    shown = [*names] if len(names) <= most else [*names[: most - 2], "...", names[-1]]
    return ", ".join(name if name.isprintable() and len(name) <= 200 else repr(name[:60]) for name in shown)

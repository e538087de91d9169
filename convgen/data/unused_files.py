"""Counts and names whatever lies among the data and is not used."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from convgen.data.arrays import counted
from convgen.data.listing import files_under
from convgen.data.names import listed, natural_sorted, part_of
from convgen.data.sources import reading
from convgen.data.split import Split


def left_out(roots: Sequence[Path], splits: Sequence[Split]) -> list[str]:
    """A line for each kind of thing: what the splits left out of their files, and the other files under `roots`."""
    lines = [line for split in splits for line in split.left_out]
    used = {*chain.from_iterable(chain(split.paths, split.other_files) for split in splits)}
    # Images that a table names lie in folders whose other files were perhaps meant too.
    folders = {*roots} or {Path(os.path.commonpath(each.paths)) for each in splits if len({*each.paths[:64]}) > 1}
    for root in sorted(root for root in folders if folders.isdisjoint(root.parents)):
        with reading(root):
            unused = [path for path in files_under(root) if path not in used]
        plain = {*map(os.path.normpath, used if unused else ())}  # a table may spell a path with `./` or `..`
        lines += _described(root, (path for path in unused if os.path.normpath(path) not in plain))
    return [*dict.fromkeys(lines)]


def _described(root: Path, paths: Iterable[str]) -> list[str]:
    """A line for the files of each top folder and extension."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in paths:
        inside = os.path.relpath(path, root) if not path.startswith(f"{root}/") else path[len(str(root)) + 1 :]
        top, _, rest = inside.partition("/")
        groups[top if rest else "", os.path.splitext(inside)[1].lower()].append(inside)  # noqa: PTH122
    lines = []
    for (top, _), names in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        why = ", which `evaluate --data` scores if they have labels" * (part_of(top) == "test")
        lines.append(f"{counted(len(names), 'file')} in {root}{why}: {listed(natural_sorted(names), 4)}")
    return lines

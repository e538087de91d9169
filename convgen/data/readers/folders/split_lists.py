"""Text files that list the samples of each part, such as `train.txt` and `val.txt`."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from convgen.data.listing import Folder, image_finder, is_image, stem_of
from convgen.data.model_spec import Unlabelled
from convgen.data.names import Part, part_of, stems, tidy
from convgen.data.readers.images.errors import BadImages
from convgen.data.readers.tabular.encoding import opened
from convgen.data.roles import is_output_folder
from convgen.errors import Error

_FILLERS = {"list", "split", "set", "image", "img", "file", "id", "name"}


@dataclass(frozen=True)
class SplitList:
    """The samples of one part."""

    file: str
    paths: set[str]
    missing: list[str]  # lines that name no sample

    @property
    def fits(self) -> bool:
        """A text of another kind may name a sample by chance."""
        return len(self.paths) >= max(1, len(self.missing))

    def checked(self) -> set[str]:
        if not self.paths:
            raise Unlabelled(f"{self.file} lists no labelled images")
        if self.missing:
            raise BadImages(*(f"{self.file} lists {line!r}, but no one labelled image fits" for line in self.missing))
        return self.paths


def listed_parts(folder: Folder, paths: Iterable[str], task: str = "") -> dict[Part, SplitList]:
    """By the lists near `folder` that name `paths`. Where tasks have lists of their own, `task` chooses by its words.

    What is listed for validation or testing is never trained on. With no list for training, all the rest is.
    """
    *_, top = folder.ancestors()
    candidates = {each: files for each in _places(top) if (files := _lists_in(each))}
    if not candidates:
        return {}
    find = image_finder(images := {*paths})
    found = {place: {part: _read(file, find) for part, file in files.items()} for place, files in candidates.items()}
    found = {place: lists for place, lists in found.items() if any(each.fits for each in lists.values())}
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
    train = lists.get("train") or SplitList(next(iter(lists.values())).file, images, [])
    return lists | {"train": SplitList(train.file, train.paths - held, train.missing)} if train.paths - held else {}


def _places(folder: Folder) -> Iterator[Folder]:
    yield folder
    for inner in folder.folders:
        if not inner.images and not is_output_folder(inner):
            yield from _places(inner)


def _lists_in(folder: Folder) -> dict[Part, str]:
    """`train.txt` comes before `train_list.txt`, and `trainval.txt` last."""
    found: dict[Part, str] = {}
    files = [path for path in folder.others if path.lower().endswith(".txt")]
    for path in sorted(files, key=lambda path: ("trainval" in stem_of(path).lower(), len(path), path)):
        name = stem_of(path).replace("trainval", "train")
        if (part := part_of(name)) and len(stems(name) - _FILLERS) == 1:
            found.setdefault(part, path)
    return dict(sorted(found.items()))


def _read(file: str, find: Callable[[str], list[str]]) -> SplitList:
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
    return SplitList(file, paths, missing)

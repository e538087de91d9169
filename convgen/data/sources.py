"""Finds the reader for a data set's name or path."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path
from typing import Any, TypeAlias, get_args

import numpy as np

from convgen.data import idx
from convgen.data.arranging import arranged, own_targets
from convgen.data.arrays import as_inputs, as_numbers
from convgen.data.dataset import Split
from convgen.data.globs import Globs
from convgen.data.listing import subfolders
from convgen.data.named import DOWNLOADS, NAMES, place_of
from convgen.data.names import Part, Parts
from convgen.data.needs import Needs, Unlabelled
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.progress import note

_FORMATS = (
    "a folder with a folder of images for each class; folders `images` and `masks` or `targets`; a CSV file; "
    "a .npz or .npy file; CIFAR's binary files; or IDX files, named like train-images-idx3-ubyte.gz"
)
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")
_DEEPEST = 5  # of folders that only wrap another, as archives leave them


class Dataset:
    """A source of samples. Each part is read when it is first asked for, and once for models with the same needs."""

    def __init__(self, source: object, origin: str = "the arrays") -> None:
        self.source = settled(source) if isinstance(source, str | PathLike | Globs) else source
        self.origin = origin
        self._read: dict[tuple[Needs, tuple[Part, ...]], Split | None] = {}
        self._found: dict[Needs, Parts] = {}

    @property
    def roots(self) -> tuple[Path, ...]:
        """The folders whose files are all meant as data, so that unused ones are worth naming."""
        if not isinstance(self.source, str) or self.source in NAMES:
            return ()
        if globs := Globs.parse(self.source):
            return globs.roots
        return (path,) if (path := Path(self.source)).is_dir() else ()

    def parts(self, needs: Needs) -> tuple[Part, ...]:
        """The parts that are there, with or without targets. No image is decoded."""
        if not isinstance(self.source, str):
            return ("train",)
        with reading(self.source):
            return tuple(part for part in get_args(Part) if part in self._readers(self.source, needs))

    def _readers(self, place: str, needs: Needs) -> Parts:
        if needs not in self._found:
            path = place_of(place) if place in NAMES else Path(place)
            if not (parts := _find(path, needs) or _find(path, needs, unlabelled=True)):
                raise _not_found(path)
            self._found[needs] = parts
        return self._found[needs]

    def read(self, needs: Needs, *parts: Part) -> Split | None:
        """The first of these parts that is there and has targets. A source with no parts is all `train`.

        Samples from files are arranged for the model where their shape tells how. Arrays stay as given.
        """
        if not isinstance(self.source, str):
            return _from_arrays(self.source, needs, self.origin) if "train" in parts else None
        if (needs, parts) not in self._read:
            with reading(self.source):
                self._read[needs, parts] = _from_files(self.source, self._readers(self.source, needs), needs, parts)
        return self._read[needs, parts]


Source: TypeAlias = str | PathLike[str] | Globs | tuple[Any, Any] | np.ndarray[Any, Any] | Dataset


def open_dataset(source: Source, origin: str = "the arrays") -> Dataset:
    """`origin` is what messages call arrays."""
    return source if isinstance(source, Dataset) else Dataset(source, origin)


def is_arrays(source: object) -> bool:
    return not isinstance(source.source if isinstance(source, Dataset) else source, str | PathLike | Globs)


def settled(place: object) -> str:
    """A data set's name, or a path that leads to the same place from any working directory."""
    if isinstance(place, Dataset):
        return settled(place.source)
    if isinstance(place, str) and place in NAMES:
        return place
    if globs := Globs.parse(place) if isinstance(place, str) else place if isinstance(place, Globs) else None:
        return str(globs.under(Path.cwd()))
    if not isinstance(place, str | PathLike):
        raise Error(f"the data setting takes a name or a path, not {type(place).__name__}. Pass arrays to fit")
    if not fspath(place):
        raise Error("the data setting is empty. Give a name or a path")
    path = Path(expanduser(place))  # noqa: PTH111 (Path's own fails on a name like ~$data)
    return str(path.resolve() if ".." in path.parts else path.absolute())


@contextmanager
def reading(place: object) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        raise Error(f"cannot read the data at {place}: {error}") from error


def _from_arrays(source: object, needs: Needs, origin: str) -> Split:
    if isinstance(source, np.ndarray) and needs.may_copy_input:
        inputs = as_inputs(source, needs.input_shape)
        return own_targets(Split(inputs, inputs, origin), needs)
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise Error(f"data must be a pair of arrays (x, y), a path or a name, not {type(source).__name__}")
    return Split(as_numbers(source[0], "the inputs"), as_numbers(source[1], "the labels"), origin, needs.schema)


def _from_files(place: str, parts: Parts, needs: Needs, wanted: tuple[Part, ...]) -> Split | None:
    present = [part for part in wanted if part in parts]
    for part in present:
        try:
            split = parts[part]()
            if place in DOWNLOADS and (names := DOWNLOADS[place].class_names):
                split = replace(split, schema=Schema("classes", names))
            return arranged(split, needs)
        except Unlabelled as error:
            if part == present[-1] and "train" in wanted:
                raise
            note(f"left out the {part} part" + (f", as {error}" if part == "validation" else ", which has no labels"))
    return None


def _find(path: Path, needs: Needs, *, unlabelled: bool = False, depth: int = 0) -> Parts:
    """With `unlabelled`, any folder of images will do."""
    if parts := idx.find(path, needs):
        return parts
    from convgen.data import cifar, folders, numpy_files
    from convgen.data.tables import samples as tables

    inside = partial(_find, needs=needs, unlabelled=unlabelled, depth=depth + 1)

    def by_part(path: Path, needs: Needs) -> Parts:
        places = folders.part_folders(path)
        found = {part: inside(folder) for part, folder in places.items()}
        if "train" in found and not found["train"]:
            return {}
        if any(found.values()):
            found = {part: each or inside(places[part], unlabelled=True) for part, each in found.items()}
        return {part: each.get(part) or next(iter(each.values())) for part, each in found.items() if each}

    def wrapped(path: Path, needs: Needs) -> Parts:
        only = subfolders(path)
        return inside(only[0]) if len(only) == 1 else {}

    readers = [cifar.find, folders.find_pairs, by_part, folders.find_classes, numpy_files.find, tables.find, wrapped]
    if unlabelled:
        readers = [by_part, folders.find_images]
    elif needs.label or needs.schema.columns:
        readers.insert(0, tables.find)
    if depth >= _DEEPEST or not subfolders(path):
        readers = [each for each in readers if each not in (by_part, wrapped, folders.find_pairs, folders.find_classes)]
    return next((parts for read in readers if (parts := read(path, needs))), {})


def _not_found(path: Path) -> Error:
    if not path.exists():
        close = get_close_matches(path.name.lower(), NAMES, 1)
        hint = "".join(f". Did you mean {name}?" for name in close)
        return Error(f"there is no data at {path}. Give a path, or one of these names: {', '.join(NAMES)}{hint}")
    if path.name.lower().endswith(_ARCHIVES):
        return Error(f"{path} is an archive. Unpack it, and give its folder")
    hint = "".join(f". Try {folder}" for folder in idx.folders_near(path)[:1])
    return Error(f"cannot find a data set in {path}. It must be {_FORMATS}{hint}")

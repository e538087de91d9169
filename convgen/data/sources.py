"""A data set by its name, its path or its arrays, and what lies in it unused."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from os import PathLike, fspath
from os.path import expanduser, splitext
from pathlib import Path
from typing import Any, TypeAlias, get_args

import numpy as np

from convgen.data.arrays import as_inputs, as_numbers, described, keyed
from convgen.data.boxes import as_boxes
from convgen.data.globs import Globs
from convgen.data.listing import Folder, files_under
from convgen.data.names import Part, Parts, counted, group_by, listed, natural_sorted, part_of
from convgen.data.readers import idx
from convgen.data.readers.downloads import DOWNLOADS, NAMES, place_of
from convgen.data.reshaping import fit_to_model, with_inputs_as_targets
from convgen.data.schema import ModelSpec, Schema, Unlabelled
from convgen.data.split import Split
from convgen.errors import Error, as_error
from convgen.graph.named import SOLE
from convgen.util.progress import note
from convgen.util.system import with_slashes


class Dataset:
    """A source of samples. Each part is read when it is first asked for, and once for each ModelSpec."""

    def __init__(self, source: object, where: str = "the arrays") -> None:
        self.source = absolute_source(source) if isinstance(source, str | PathLike | Globs) else source
        self.where = where
        self._read: dict[tuple[ModelSpec, tuple[Part, ...]], Split | None] = {}
        self._found: dict[ModelSpec, Parts] = {}
        self._top: Globs | Folder | None = None  # kept, so that folders are listed once

    @property
    def roots(self) -> tuple[Path, ...]:
        """The folders whose files are all meant as data, so that unused ones are worth naming."""
        if not isinstance(self.source, str) or self.source in NAMES:
            return ()
        if globs := Globs.parse(self.source):
            return globs.roots
        return (path,) if (path := Path(self.source)).is_dir() else ()

    def parts(self, spec: ModelSpec) -> tuple[Part, ...]:
        """The parts that are there, with or without targets. No image is decoded."""
        if not isinstance(self.source, str):
            return ("train",)
        with reading(self.source):
            return tuple(part for part in get_args(Part) if part in self._readers(self.source, spec))

    def _readers(self, place: str, spec: ModelSpec) -> Parts:
        if spec not in self._found:
            self._top = self._top or Globs.parse(place)
            self._top = self._top or Folder(place_of(place) if place in NAMES else place, suffixes=spec.suffixes)
            self._found[spec] = _find(self._top, spec)
        return self._found[spec]

    def read(self, spec: ModelSpec, *parts: Part) -> Split | None:
        """The first of these parts that is there and has targets. A source with no parts is all `train`.

        Samples from files are arranged for the model where their shape tells how. Arrays stay as given.
        """
        if not isinstance(self.source, str):
            return _from_arrays(self.source, spec, self.where) if "train" in parts else None
        if (spec, parts) not in self._read:
            with reading(self.source):
                self._read[spec, parts] = _from_files(self.source, self._readers(self.source, spec), spec, parts)
        return self._read[spec, parts]


Source: TypeAlias = str | PathLike[str] | Globs | tuple[Any, Any] | np.ndarray[Any, Any] | Dataset


def open_dataset(source: Source, where: str = "the arrays") -> Dataset:
    """`where` is what messages call arrays."""
    return source if isinstance(source, Dataset) else Dataset(source, where)


def is_arrays(source: object) -> bool:
    return not isinstance(source.source if isinstance(source, Dataset) else source, str | PathLike | Globs)


def is_hub_name(place: object) -> bool:
    return isinstance(place, str) and place.startswith("hf://")


def is_on_disk(place: object) -> bool:
    """Whether it is a path or patterns, and no data set's name."""
    return place is not None and not (isinstance(place, str) and place in NAMES)


def absolute_source(place: object) -> str:
    """A name of a data set or on the hub, or a path that leads to the same place from any working directory."""
    if isinstance(place, Dataset):
        return absolute_source(place.source)
    if isinstance(place, str) and (place in NAMES or is_hub_name(place)):
        return place
    if globs := Globs.parse(place) if isinstance(place, str) else place if isinstance(place, Globs) else None:
        return str(globs.under(Path.cwd()))
    if not isinstance(place, str | PathLike):
        raise Error(f"the data setting takes a name or a path, not {type(place).__name__}. Pass arrays to fit")
    if not fspath(place):
        raise Error("the data setting is empty. Give a name or a path")
    path = Path(expanduser(place))  # noqa: PTH111 (Path's own fails on a name like ~$data)
    return str(path.resolve() if ".." in path.parts else path.absolute())


def reading(place: object) -> AbstractContextManager[None]:
    return as_error(lambda error: f"cannot read the data at {place}: {error}", OSError, MemoryError)


def _find(top: Globs | Folder, spec: ModelSpec) -> Parts:
    """IDX files come first, so that MNIST does not wait for the other readers to be imported."""
    if spec.has_several:
        from convgen.data.readers import named

        return named.find(top, spec, partial(_find, top))
    if spec.target_type == "boxes":
        from convgen.data.readers.boxes.layouts import find_parts as find_boxes

        return find_boxes(top, spec)
    if isinstance(top, Folder) and (parts := idx.find(top, spec)):
        return parts
    from convgen.data.readers.registry import find_parts

    return find_parts(top, spec)


def _from_arrays(source: object, spec: ModelSpec, where: str) -> Split:
    if isinstance(source, np.ndarray) and spec.may_be_autoencoder and not spec.has_several:
        samples = as_inputs(source, spec.input_shape)
        return with_inputs_as_targets(Split(samples, samples, where), spec)
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise Error(f"data must be a pair of arrays (x, y), a path or a name, not {type(source).__name__}")
    specs = spec.each_input, spec.each_output
    required = [name for name, each in specs[1].items() if each.needs_targets]
    x = keyed(source[0], specs[0], "the inputs", label=spec.input_name)
    y = keyed(source[1], specs[1], "the labels", label=spec.output_name, required=required)
    inputs = {name: as_numbers(each, described("the inputs", name)) for name, each in x.items()}
    outputs = {
        name: Split(
            inputs[specs[1][name].input_name if spec.inputs else SOLE],
            (as_boxes if spec.target_type == "boxes" else as_numbers)(each, described("the labels", name)),
            where,
            spec.schema.of(name),
            is_as_given=True,
        )
        for name, each in y.items()
    }
    like = next(iter(outputs.values()))
    return Split.joined(
        {name: replace(like, inputs=each, schema=spec.schema.of(name)) for name, each in inputs.items()}, outputs
    )


def _from_files(place: str, parts: Parts, spec: ModelSpec, wanted: tuple[Part, ...]) -> Split | None:
    present = [part for part in wanted if part in parts]
    for part in present:
        try:
            split = parts[part]()
            if place in DOWNLOADS and (names := DOWNLOADS[place].class_names) and not spec.has_several:
                split = replace(split, schema=Schema("classes", names))
            return split if spec.has_several else fit_to_model(split, spec)
        except Unlabelled as error:
            if part == present[-1] and "train" in wanted:
                raise
            note(f"left out the {part} part" + (f", as {error}" if part == "validation" else ", which has no labels"))
    return None


def left_out(roots: Sequence[Path], splits: Sequence[Split]) -> list[str]:
    """A line for each kind of thing: what the splits left out of their files, and the other files under `roots`."""
    splits = [each for split in splits for each in (split, *split.by_input.values(), *split.by_output.values())]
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
    inside = (path[len(with_slashes(root).rstrip("/")) + 1 :] for path in paths)
    groups = group_by(inside, lambda name: (name[: max(0, name.find("/"))], splitext(name)[1].lower()))  # noqa: PTH122
    lines = []
    for (top, _), names in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        why = ", which `evaluate --data` scores if they have labels" * (part_of(top) == "test")
        lines.append(f"{counted(len(names), 'file')} in {root}{why}: {listed(natural_sorted(names), 4)}")
    return lines

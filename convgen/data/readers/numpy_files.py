"""Reads .npy and .npz files. They may be larger than memory, and nothing in them is ever unpickled."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO
from zipfile import BadZipFile, ZipFile

from numpy.lib import format as npy

from convgen.data.cache import cached_array, read_blocks
from convgen.data.listing import Folder
from convgen.data.names import Part, Parts, counted, listed, part_of, stems, words
from convgen.data.schema import ModelSpec, Schema
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import note

SUFFIXES = (".npy", ".npz")
_INPUTS = {"x", "input", "image", "img", "feature", "signal", "sample", "data"}
_TARGETS = {"y", "label", "target", "mask"}


@dataclass(frozen=True)
class ArrayFile:
    """An array in a file."""

    path: Path
    member: str | None = None

    @property
    def name(self) -> str:
        return self.member.removesuffix(".npy") if self.member else self.path.stem

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.member else str(self.path)

    @property
    def role(self) -> str | None:
        if self.name == "arr_1" or stems(self.name) & _TARGETS:
            return "targets"
        return "inputs" if self.name == "arr_0" or stems(self.name) & _INPUTS else None

    def read(self) -> Array:
        with _explained(self), self.path.open("rb") as file:
            if not self.member:
                return self._array(file, self.path.stat().st_size)
            with ZipFile(file) as archive, archive.open(self.member) as stream:
                return self._array(stream, archive.getinfo(self.member).file_size)

    def _array(self, stream: IO[bytes], size: int) -> Array:
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = header(stream)
        if dtype.hasobject:
            raise Error(
                f"{self} holds pickled Python objects, which could run code, so convgen does not open it. "
                "Save a plain array: np.stack(x) for samples of one shape, or y.astype(str) for names"
            )
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
        if not shape or not prod(shape) * dtype.itemsize:
            raise Error(f"{self} holds no samples")
        if prod(shape) * dtype.itemsize > size:
            raise EOFError
        blocks, stored_shape = read_blocks(stream, shape, dtype), shape[::-1] if fortran_order else shape
        values = cached_array(self.path, self.member or self.path.name, blocks, stored_shape, dtype)
        return values.T if fortran_order else values


@contextmanager
def _explained(what: object) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise Error(f"{what} is cut short. Save or copy it again") from error
    except (ValueError, BadZipFile, zlib.error, RuntimeError, TokenError, SyntaxError) as error:
        raise Error(f"{what} is damaged, cut short, or not a NumPy file: {error}") from error


def arrays_in(path: Path) -> list[ArrayFile]:
    if path.suffix.lower() == ".npy":
        return [ArrayFile(path)]
    with _explained(path), ZipFile(path) as archive:
        return [ArrayFile(path, name) for name in archive.namelist() if name.endswith(".npy")]


def is_numpy(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find(place: Folder, spec: ModelSpec) -> Parts:
    """An archive, a folder of files, or one .npy file, whose targets may lie beside it."""
    if (path := Path(place.path)).is_dir():
        arrays = [each for file in place.files(*SUFFIXES) for each in arrays_in(file)]
    elif path.is_file() and is_numpy(path):
        arrays = arrays_in(path)
        if len(arrays) == 1 and arrays[0].role != "targets":
            return {"train": partial(read_split, arrays[0], _targets_beside(arrays[0]))}
    else:
        return {}
    found: dict[tuple[Part, str | None], ArrayFile] = {}
    roles = {each: "groups" if holds_groups(each, spec.group) else each.role for each in arrays}
    for array in filter(roles.get, arrays):
        key = part_of(array.name) or (part_of(array.path.stem) if path.is_dir() else None) or "train", roles[array]
        if found.setdefault(key, array) is not array:
            raise Error(f"both {found[key]} and {array} may be the {key[1]}. Keep one, or name them x and y")
    unnamed = [each for each in arrays if each.member and not roles[each]]
    parts: Parts = {
        part: partial(read_split, array, found.get((part, "targets")), found.get((part, "groups")), unnamed)
        for (part, role), array in found.items()
        if role == "inputs"
    }
    if path.is_file() and not parts:
        hint = "Name the arrays x and y, or x_train, y_train, x_test, y_test"
        raise Error(f"{path} holds {listed([each.name for each in arrays]) or 'no arrays'}, but no inputs. {hint}")
    return parts


def inputs(path: Path, spec: ModelSpec) -> Array:
    arrays = arrays_in(path)
    named = arrays if len(arrays) == 1 else [each for each in arrays if each.role == "inputs"]
    if spec.outputs:  # whose arrays may have any names
        named = [
            each for each in arrays if [w for w in words(each.name) if not part_of(w)] == words(spec.input_name)
        ] or named
    chosen = [each for each in named if part_of(each.name) == "test"] or named
    if len(chosen) != 1:
        names = listed([each.name for each in arrays]) or "no arrays"
        raise Error(f"{path} holds {names}. Name the array to predict from x or x_test")
    if others := [each.name for each in arrays if each != chosen[0]]:
        note(f"predicting from {chosen[0]}; left out {counted(len(others), 'array')}: {listed(others)}")
    return chosen[0].read()


def holds_groups(array: ArrayFile, group: str | int | None) -> bool:
    """`subject` and `subject_train` do for `group subject`."""
    return isinstance(group, str) and [word for word in words(array.name) if not part_of(word)] == words(group)


def _targets_beside(inputs: ArrayFile) -> ArrayFile | None:
    """y_train.npy for x_train.npy."""

    def rest(array: ArrayFile) -> list[str]:
        return [word for word in words(array.name) if word.removesuffix("s") not in _INPUTS | _TARGETS]

    others = () if inputs.member else map(ArrayFile, Folder(inputs.path.parent).files(".npy"))
    return next((each for each in others if each.role == "targets" and rest(each) == rest(inputs)), None)


def read_split(
    inputs: ArrayFile, targets: ArrayFile | None, groups: ArrayFile | None = None, unused: Sequence[ArrayFile] = ()
) -> Split:
    values, names = inputs.read(), [each.name for each in unused if each.path == inputs.path]
    files = [str(each.path) for each in (inputs, targets, groups) if each]
    left_out = (f"{counted(len(names), 'array')} of {inputs.path}: {listed(names)}",) if names else ()
    split = Split(values, values, str(inputs), Schema("input"), other_files=files, left_out=left_out)
    if groups:
        if len(ids := groups.read().ravel()) != len(values):
            raise Error(f"{groups} has {len(ids):,} groups, but there are {len(values):,} inputs")
        are_whole = ids.dtype.kind == "f" and not (ids % 1).any()  # group 3.0 is group 3
        split = replace(split, groups=ids.astype(int) if are_whole else ids)
    if not targets:
        return split
    where = f"{inputs.name} and {targets}" if targets.member else f"{inputs} and {targets.path.name}"
    return replace(split, targets=targets.read(), where=where, schema=Schema())

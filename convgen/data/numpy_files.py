"""Reads .npy and .npz files. They may be larger than memory, and nothing in them is ever unpickled."""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from convgen.data.cache import unpacked
from convgen.data.dataset import Split
from convgen.data.listing import files_in
from convgen.data.names import Part, Parts, listed, part_of, stems, words
from convgen.data.needs import Needs
from convgen.data.schema import Schema
from convgen.data.storage import is_small, pieces, read_in_place
from convgen.errors import Error
from convgen.runtime.engine import Array

SUFFIXES = (".npy", ".npz")
_INPUTS = {"x", "input", "image", "img", "feature", "signal", "sample", "data"}
_TARGETS = {"y", "label", "target", "mask"}
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of two fields that lie before a member's content


@dataclass(frozen=True)
class Stored:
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
                return _array(file, self, partial(read_in_place, file))
            with ZipFile(file) as archive, archive.open(self.member) as stream:
                return _array(stream, self, partial(self._from_archive, archive, file, stream))

    def _from_archive(
        self, archive: ZipFile, file: IO[bytes], stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[np.generic]
    ) -> Array:
        member = archive.getinfo(str(self.member))
        if prod(shape) * dtype.itemsize > member.file_size:
            raise EOFError
        if member.compress_type != ZIP_STORED or is_small(member.file_size):
            return unpacked(self.path, member.filename, pieces(stream, shape, dtype), shape, dtype)
        file.seek(member.header_offset)
        file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + stream.tell(), 1)
        return read_in_place(file, shape, dtype)


@contextmanager
def _explained(what: object) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise Error(f"{what} is cut short. Save or copy it again") from error
    except (ValueError, BadZipFile, zlib.error, RuntimeError, TokenError, SyntaxError) as error:
        raise Error(f"{what} is damaged, cut short, or not a NumPy file: {error}") from error


def _array(file: IO[bytes], what: Stored, read: Callable[[tuple[int, ...], np.dtype[np.generic]], Array]) -> Array:
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = header(file)
    if dtype.hasobject:
        raise Error(
            f"{what} holds pickled Python objects, which could run code, so convgen does not open it. "
            "Save a plain array: np.stack(x) for samples of one shape, or y.astype(str) for names"
        )
    if not shape or not prod(shape) * dtype.itemsize:
        raise Error(f"{what} holds no samples")
    return read(shape[::-1], dtype).T if by_columns else read(shape, dtype)


def arrays_in(path: Path) -> list[Stored]:
    if path.suffix.lower() == ".npy":
        return [Stored(path)]
    with _explained(path), ZipFile(path) as archive:
        return [Stored(path, name) for name in archive.namelist() if name.endswith(".npy")]


def find(path: Path, needs: Needs) -> Parts:
    """An archive, a folder of files, or one .npy file, whose targets may lie beside it."""
    if path.is_dir():
        arrays = [each for file in files_in(path, SUFFIXES) for each in arrays_in(file) if each.role]
    elif path.is_file() and path.suffix.lower() in SUFFIXES:
        arrays = arrays_in(path)
        if len(arrays) == 1 and arrays[0].role != "targets":
            return {"train": partial(_read, arrays[0], _targets_beside(arrays[0]))}
    else:
        return {}
    found: dict[tuple[Part, str | None], Stored] = {}
    for array in (each for each in arrays if each.role):
        key = part_of(array.name) or (part_of(array.path.stem) if path.is_dir() else None) or "train", array.role
        if found.setdefault(key, array) is not array:
            raise Error(f"both {found[key]} and {array} may be the {key[1]}. Keep one, or name them x and y")
    parts: Parts = {
        part: partial(_read, array, found.get((part, "targets")))
        for (part, role), array in found.items()
        if role == "inputs"
    }
    if path.is_file() and not parts:
        names = listed([each.name for each in arrays]) or "no arrays"
        raise Error(
            f"{path} holds {names}, but no inputs. Name the arrays x and y, or x_train, y_train, x_test, y_test"
        )
    return parts


def _targets_beside(inputs: Stored) -> Stored | None:
    """y_train.npy for x_train.npy."""

    def rest(array: Stored) -> list[str]:
        return [word for word in words(array.name) if word.removesuffix("s") not in _INPUTS | _TARGETS]

    others = () if inputs.member else map(Stored, files_in(inputs.path.parent, (".npy",)))
    return next((each for each in others if each.role == "targets" and rest(each) == rest(inputs)), None)


def _read(inputs: Stored, targets: Stored | None) -> Split:
    values = inputs.read()
    if not targets:
        return Split(values, values, str(inputs), Schema("input"))
    origin = f"{inputs.name} and {targets}" if targets.member else f"{inputs} and {targets.path.name}"
    return Split(values, targets.read(), origin)

"""Reads IDX files, the format of MNIST and its relatives."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from gzip import BadGzipFile
from math import prod
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from isal import igzip, igzip_lib

from convgen.data.cache import cached_array, read_blocks
from convgen.data.listing import Folder
from convgen.data.names import Part, Parts, part_of
from convgen.data.readers.errors import check_room
from convgen.data.schema import ModelSpec, Schema, sizes
from convgen.data.split import Split
from convgen.errors import Error
from convgen.runtime.engine import Array

_NAME = re.compile(
    r"(?P<set>.*?)(?:(?P<split>train|t10k|test|val)[a-z]*[-._])?(?P<field>images|labels)"
    r"(?:[-._]idx\d?(?:[-._][a-z]+?)?|[-._]ubyte)(?:\.gz)?",
    re.IGNORECASE,
)
_MARK = re.compile("idx|ubyte", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP = b"\x1f\x8b"


def is_idx(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def find(place: Folder, spec: ModelSpec) -> Parts:
    """`place` is a folder or, to pick one data set from several, the start of its files' names."""
    if (path := Path(place.path)).is_file():
        return {}
    found = _find(path) or _find(path / "raw") if path.is_dir() else _find(path.parent, path.name)
    if not found:
        return {}
    names = sorted({name for name, _, _ in found})
    if len(names) > 1:
        example = next(iter(found.values())).parent / names[-1]
        raise Error(f"{path} holds several data sets: {', '.join(filter(None, names))}. Name one, as in {example}")

    def split(part: Part) -> Split:
        images, labels = (found.get((names[0], part, field)) for field in ("images", "labels"))
        if images and labels:
            where, files = f"{images} and {labels.name}", [str(images), str(labels)]
            return Split(read(images), read(labels), where, other_files=files)
        if images and spec.may_be_autoencoder:
            values = read(images)
            return Split(values, values, str(images), Schema("input"), other_files=[str(images)])
        raise Error(f"{images or labels} has no file of {'labels' if images else 'images'} beside it")

    return {part: partial(split, part) for _, part, _ in found}


def folders_near(path: Path) -> list[Path]:
    """What may have been meant by one of a data set's files, or by the folder above it, such as torchvision's root."""
    candidates = sorted(path.glob("*/")) if path.is_dir() else [path.parent]
    return [folder for folder in candidates if _find(folder) or _find(folder / "raw")]


def read(path: Path, _: ModelSpec | None = None) -> Array:
    """The content, not the name, tells whether it is compressed."""
    with _explained(path), path.open("rb") as file:
        if not file.peek(2).startswith(_GZIP):
            return _read(file, path, compressed=False)
        with igzip.IGzipFile(fileobj=file) as stream:  # type: ignore[no-untyped-call]
            return _read(cast(BinaryIO, stream), path, compressed=True)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise Error(f"{path} is cut short. Download or copy it again") from error
    except (BadGzipFile, igzip_lib.IsalError) as error:  # type: ignore[misc]
        raise Error(f"{path} is a damaged gzip file ({error}). Download or copy it again") from error


def _find(folder: Path, only: str | None = None) -> dict[tuple[str, Part, str], Path]:
    """Files by data set, split and field. A plain file comes before its .gz."""
    found = {}
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (it may hold a million images)
    for file in sorted(filter(_MARK.search, names), key=lambda file: (not file.endswith(".gz"), file)):
        if (match := _NAME.fullmatch(file)) and (path := folder / file).is_file() and not file.startswith("."):
            name = match["set"].rstrip("-._")
            part = part_of((match["split"] or "train").lower()) or "test"
            if only in (None, name):
                found[name, part, match["field"].lower()] = path
    return found


def _read(file: BinaryIO, path: Path, *, compressed: bool) -> Array:
    magic = next(read_blocks(file, (4,), np.dtype(np.uint8))).tobytes()
    if magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 4:
        start = magic + file.read(200)
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
            raise Error(f"{path} is a web page, not an IDX file: its download went wrong")
        raise Error(f"{path} is not an IDX file: it starts with {start[:40]!r}")
    shape = tuple(next(read_blocks(file, (magic[3],), np.dtype(">u4"))).tolist())
    dtype = np.dtype(_TYPES[magic[2]])
    if not all(shape):
        raise Error(f"{path} holds no samples")
    check_room(path, prod(shape) * dtype.itemsize, compressed=compressed)

    def whole(blocks: Iterable[Array]) -> Iterator[Array]:
        with _explained(path):  # here, or the cache would take the blame for a bad checksum
            yield from blocks
            if file.read(1):  # which also makes gzip compare its checksum
                raise Error(f"{path} is longer than the {sizes(shape)} values that its header declares")

    return cached_array(path, path.name, whole(read_blocks(file, shape, dtype)), shape, dtype)

"""Reads samples to predict from. They need no labels."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from convgen.data import idx, numpy_files
from convgen.data.arranging import arranged_inputs, shaped
from convgen.data.arrays import blocks, check_finite
from convgen.data.images.decoding import streamed_images
from convgen.data.images.faults import past_bad_images
from convgen.data.images.framing import Framing, fits_images
from convgen.data.listing import files_in, images_under, is_image
from convgen.data.names import in_order, listed, part_of
from convgen.data.needs import Needs
from convgen.data.schema import Schema
from convgen.data.sources import reading
from convgen.data.tables import samples as tables
from convgen.data.tables.inputs import streamed_rows
from convgen.errors import Error
from convgen.runtime.engine import Array

Chunks: TypeAlias = Iterator[tuple[list[str], Array]]

_CHUNK = 1 << 21  # elements


def find_inputs(paths: Iterable[str | PathLike[str]]) -> list[Path]:
    """Files stay as they are. A folder gives the images under it or, if it has none, its arrays and tables."""
    found = []
    for path in (each if isinstance(each, Path) else Path(each) for each in paths):
        if path.is_file():
            found.append(path)
            continue
        with reading(path):
            if not path.exists():
                raise Error(f"there is no file or folder {path}")
            files = [path]
            if path.is_dir():
                files = [*map(Path, in_order(images_under(path)))]
                files = files or files_in(path, numpy_files.SUFFIXES + tables.SUFFIXES)
            if not files:
                raise Error(f"{path} holds no images, arrays or tables")
        found += files
    return found


def read_inputs(paths: Iterable[str | PathLike[str]], input_shape: tuple[int, ...], schema: Schema) -> Chunks:
    """Chunks of names and inputs.

    An image's name is its path. A row's is `FILE:ID` where a table has ids, and otherwise `FILE:NUMBER`, from 0.
    """
    outputs = len(schema.class_names) or 1
    needs = Needs(input_shape, (outputs,), resize=schema.resize, precision="float64", known=schema)
    for_each = (
        [_images([*map(str, group)], needs)] if are_images else [_rows(path, needs) for path in group]
        for are_images, group in groupby(find_inputs(paths), lambda path: is_image(path) or not _holds_rows(path))
    )
    yield from past_bad_images(chain.from_iterable(for_each))


def _rows(path: Path, needs: Needs) -> Chunks:
    with reading(path):
        if tables.is_table(path):
            yield from streamed_rows(path, needs, lambda images: _images(images, needs))
        else:
            yield from _array(path, needs.input_shape)


def _holds_rows(path: Path) -> bool:
    return tables.is_table(path) or path.suffix.lower() in numpy_files.SUFFIXES or idx.is_idx(path)


def _images(paths: list[str], needs: Needs) -> Chunks:
    if not is_image(paths[0]) and not fits_images(needs.input_shape):
        raise Error(f"cannot tell what {paths[0]} holds. Give a .csv, .npy or .npz file")
    return streamed_images(paths, Framing.of_inputs(needs, paths[0]))


def _array(path: Path, shape: tuple[int, ...]) -> Chunks:
    values = idx.read_file(path) if idx.is_idx(path) else _inputs_in(path).read()
    what = f"the inputs in {path}"
    if shaped(values[:1], shape, what) is None and (single := shaped(values[None], shape, what)) is not None:
        check_finite(single, what)
        yield [str(path)], single
        return
    start = 0
    for block in blocks(values, elements=_CHUNK):
        inputs = arranged_inputs(block, shape, str(path))
        check_finite(inputs, what, first_row=start)
        yield [f"{path}:{row}" for row in range(start, start + len(block))], inputs
        start += len(block)


def _inputs_in(path: Path) -> numpy_files.Stored:
    arrays = numpy_files.arrays_in(path)
    inputs = arrays if len(arrays) == 1 else [each for each in arrays if each.role == "inputs"]
    chosen = [each for each in inputs if part_of(each.name) == "test"] or inputs
    if len(chosen) != 1:
        names = listed([each.name for each in arrays]) or "no arrays"
        raise Error(f"{path} holds {names}. Name the array to predict from x or x_test")
    return chosen[0]

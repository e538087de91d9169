"""Reads samples to predict from. They need no labels."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TypeAlias, TypeVar

from convgen.data.arrays import blocks, check_finite
from convgen.data.listing import files_under, is_image
from convgen.data.names import counted, listed, natural_sorted
from convgen.data.readers import volumes
from convgen.data.readers.errors import past_bad_images
from convgen.data.readers.images.loader import streamed_images
from convgen.data.readers.images.transform import ImageTransform
from convgen.data.readers.numpy_files import ArrayFile
from convgen.data.readers.registry import SOUND_HINT, Reader, reader_of
from convgen.data.readers.volume_files import is_volume
from convgen.data.reshaping import check_channels_come_first, reshaped, reshaped_inputs
from convgen.data.roles import ANNOTATION_WORDS
from convgen.data.schema import ModelSpec
from convgen.data.sources import reading
from convgen.data.suffixes import SOUND_SUFFIXES
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import note
from convgen.util.system import relative_path, with_slashes

Samples: TypeAlias = tuple[list[str], Array]  # names and inputs
_Chunk = TypeVar("_Chunk")
_ReadImages: TypeAlias = Callable[[list[str]], Iterator[_Chunk]]

_CHUNK_ELEMENTS = 1 << 21
_TARGET_WORDS = "|".join(sorted(ANNOTATION_WORDS, key=len, reverse=True))
_TARGET_WORD = re.compile(rf"(?<![a-z])({_TARGET_WORDS})(s|class|object)?(?![a-z])", re.IGNORECASE)
_ROLE_WORD = re.compile(rf"({_TARGET_WORDS}|image|img)s?|[\W_]", re.IGNORECASE)


def find_inputs(
    paths: Iterable[Path], spec: ModelSpec, is_output: Callable[[str], bool] = lambda _: False
) -> list[Path]:
    """Files stay as they are. A folder gives the images under it or, if it has none, its arrays and tables.

    A folder's other files are named in a note, as are those that `is_output` knows for earlier predictions.
    """
    found = []
    for path in map(existing, paths):
        with reading(path):
            found += _inputs_under(path, spec, is_output) if path.is_dir() else [path]
    return found


def existing(path: Path) -> Path:
    with reading(path):
        if not path.exists():
            raise Error(f"there is no file or folder {path}")
    return path


def _inputs_under(folder: Path, spec: ModelSpec, is_output: Callable[[str], bool]) -> list[Path]:
    def usable_among(files: list[str]) -> list[str]:
        if found := [file for file in files if is_volume(file, spec)]:
            return found
        images = [*filter(spec.is_sample_file, files)]
        if images and (spec.takes_images or spec.rate):
            return images
        return [file for file in files if (path := Path(file)).parent == folder and reader_of(path)] or images

    def name_unused(left_out: set[str], why: str) -> None:
        if names := [relative_path(file, folder) for file in files if file in left_out]:
            note(f"left out {counted(len(names), 'file')} of {folder}, {why}: {listed(names)}")

    files = natural_sorted(files_under(folder))
    outputs = {*filter(is_output, files)}
    usable = usable_among([file for file in files if file not in outputs]) or usable_among(files)
    if not usable:
        raise Error(
            f"{folder} holds no {spec.file_kind}s, arrays or tables" + f". It has {listed(files)}" * bool(files)
        )
    kind = f"{spec.file_kind}s" if spec.is_sample_file(usable[0]) else "data files"
    targets = _targets_among(usable, folder, spec)
    name_unused(outputs.difference(usable), "as earlier predictions")
    name_unused({*files}.difference(usable, outputs), f"beside its {kind}")
    name_unused(targets, "as the targets of others")
    return [Path(file) for file in usable if file not in targets]


def _targets_among(files: Sequence[str], folder: Path, spec: ModelSpec) -> set[str]:
    """Such as a_mask.png beside a.jpg, masks/a.png beside images/a.jpg, or y_test.npy beside x_test.npy."""
    if not (is_image(files[0]) or is_volume(files[0], spec)):
        labels = {file for file in files if file.endswith(".npy") and ArrayFile(Path(file)).role == "targets"}
        return labels if len(labels) < len(files) else set()
    start, inputs, targets = len(with_slashes(folder).rstrip("/")) + 1, set(), {}
    for file in files:
        place, _, name = file[start:].rpartition("/")
        stem = name.rpartition(".")[0]
        # To a classifier, a folder such as with_mask is a class, so only a file in the same folder can be a target.
        key = "" if spec.gives_map else place, _ROLE_WORD.sub("", stem).lower()
        if _TARGET_WORD.search(f"{place}/{stem}" if spec.gives_map else stem):
            targets[file] = key
        else:
            inputs.add(key)
    return {file for file, key in targets.items() if key in inputs}


def read_inputs(files: Iterable[Path], spec: ModelSpec) -> Iterator[Samples]:
    """An image's name is its path. A row's is `FILE:ID` where a table has ids, and otherwise `FILE:NUMBER`, from 0."""
    return past_bad_images(chunks for _, chunks in input_streams(files, spec, partial(read_images, spec=spec)))


def read_images(paths: list[str], spec: ModelSpec) -> Iterator[Samples]:
    if spec.rate:
        from convgen.data.readers.recordings import streamed_windows

        return streamed_windows(paths, spec)
    if spec.takes_volumes:
        return volumes.inputs(paths, spec)
    return streamed_images(paths, ImageTransform.of_inputs(spec, paths[0]))


def input_streams(
    files: Iterable[Path], spec: ModelSpec, images: _ReadImages[_Chunk]
) -> Iterator[tuple[Path | None, Iterator[Samples | _Chunk]]]:
    """The chunks of each array or table, with its path, and those of consecutive image files."""
    for reader, group in groupby(
        files, lambda path: None if spec.is_sample_file(path) or is_volume(path, spec) else reader_of(path)
    ):
        if reader:
            yield from ((path, _chunks(path, reader, spec, images)) for path in group)
            continue
        paths = [*map(str, group)]
        if not all(is_volume(path, spec) for path in paths) and spec.takes_volumes:
            raise Error("the model takes volumes. Give NIfTI files, TIFF stacks, or .npy or .npz files")
        if not spec.rate and paths[0].lower().endswith(SOUND_SUFFIXES):
            raise Error(f"{paths[0]} is a recording, but the model takes no sound. {SOUND_HINT}")
        if not (is_image(paths[0]) or spec.takes_images or spec.takes_volumes or spec.rate):
            raise Error(f"cannot tell what {paths[0]} holds. Give a .csv or another table, or a .npy or .npz file")
        yield None, images(paths)


def _chunks(path: Path, reader: Reader, spec: ModelSpec, images: _ReadImages[_Chunk]) -> Iterator[Samples | _Chunk]:
    chunk = None
    with reading(path):
        inputs = reader.read_inputs(path, spec)
        for chunk in inputs if isinstance(inputs, Iterator) else _array_chunks(inputs, path, spec):
            yield from images(chunk) if isinstance(chunk, list) else [chunk]
    if chunk is None:
        raise Error(f"{path} holds no samples")


def _array_chunks(values: Array, path: Path, spec: ModelSpec) -> Iterator[Samples]:
    shape, axis, what = spec.input_shape, spec.channel_axis, f"the inputs in {path}"
    is_single = reshaped(values[:1], shape, what) is None and reshaped(values[None], shape, what) is not None
    values = values[None] if is_single else values
    if not axis and spec.schema.version > 1:
        check_channels_come_first(values, shape, str(path))
    start = 0
    for block in blocks(values, elements=_CHUNK_ELEMENTS):
        inputs = reshaped_inputs(block, shape, str(path), axis)
        check_finite(inputs, what, first_row=start)
        yield [str(path)] if is_single else [f"{path}:{row}" for row in range(start, start + len(block))], inputs
        start += len(block)

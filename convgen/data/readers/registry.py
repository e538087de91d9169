"""The list of readers. To add a format, write a `find` function (`cifar.py` is the smallest), and list it here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from convgen.data.listing import Folder
from convgen.data.model_spec import ModelSpec
from convgen.data.names import Parts
from convgen.data.readers import cifar, idx, numpy_files
from convgen.data.readers.downloads import NAMES
from convgen.data.readers.folders import reader as folders
from convgen.data.readers.images.transform import fits_images
from convgen.data.readers.tabular import reader as tabular
from convgen.data.readers.tabular.formats import is_table
from convgen.errors import Error
from convgen.runtime.engine import Array

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")


@dataclass(frozen=True)
class Reader:
    """`find` takes a file or a folder. It gives a function that reads each part, or nothing for another format."""

    find: Callable[[Folder, ModelSpec], Parts]
    description: str = ""  # for the error when no reader fits
    applies: Callable[[ModelSpec], bool] = lambda _: True
    # For `predict`: which files it takes, and their inputs, as one array or in chunks.
    takes_file: Callable[[Path], bool] = lambda _: False
    read_inputs: Callable[[Path, ModelSpec], Array | Iterator[tabular.InputChunk]] = lambda *_: iter(())


def _find(folder: Folder, spec: ModelSpec) -> Parts:
    return next(filter(None, (reader.find(folder, spec) for reader in READERS if reader.applies(spec))), {})


READERS = (  # the first that finds a part is used
    Reader(idx.find, "IDX files, named like t10k-images-idx3-ubyte.gz", takes_file=idx.is_idx, read_inputs=idx.inputs),
    Reader(tabular.find, applies=lambda spec: bool(spec.label or spec.schema.columns)),
    Reader(cifar.find, "CIFAR's binary files"),
    Reader(folders.find_masks, "folders `images` and `masks` or `targets`"),
    Reader(lambda folder, spec: folders.find_in_parts(folder, spec, _find)),
    Reader(folders.find_classes, "a folder of images for each class", lambda spec: fits_images(spec.input_shape)),
    Reader(numpy_files.find, "a .npz or .npy file", takes_file=numpy_files.is_numpy, read_inputs=numpy_files.inputs),
    Reader(tabular.find, "a CSV file or another table", takes_file=is_table, read_inputs=tabular.inputs),
    Reader(folders.find_classes, applies=lambda spec: not fits_images(spec.input_shape)),
    Reader(lambda folder, spec: folders.find_in_only_folder(folder, spec, _find)),
)


def find_parts(top: Folder, spec: ModelSpec) -> Parts:
    if parts := _find(top, spec) or folders.find_unlabelled(top, spec):
        return parts
    raise _not_found(top)


def reader_of(file: Path) -> Reader | None:
    """The one that gives this file's inputs to `predict`. Images have none."""
    return next((reader for reader in READERS if reader.takes_file(file)), None)


def _not_found(folder: Folder) -> Error:
    path = Path(folder.path)
    if not path.exists():
        hint = "".join(f". Did you mean {name}?" for name in get_close_matches(path.name.lower(), NAMES, 1))
        if "*" in folder.path:
            hint = f'. For a pattern, write images="{path}"'
        return Error(f"there is no data at {path}. Give a path, or one of these names: {', '.join(NAMES)}{hint}")
    if path.name.lower().endswith(_ARCHIVES):
        return Error(f"{path} is an archive. Unpack it, and give its folder")
    if error := folder.unreadable_error():
        return error
    formats = "; ".join(reader.description for reader in reversed(READERS) if reader.description)
    hint = "".join(f". Try {near}" for near in idx.folders_near(path)[:1])
    return Error(f"cannot find a data set in {path}. It must be one of: {formats}{hint}")

"""Finds the reader for a data set's name or path."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from convgen.data import idx
from convgen.data.arrays import as_numbers
from convgen.data.dataset import Dataset, Split
from convgen.errors import Error

Source: TypeAlias = str | PathLike[str] | tuple[Any, Any]

# Each gives the folder or file that holds a data set.
NAMED: dict[str, Callable[[], Path]] = {"mnist_sample": lambda: Path(__file__).with_name("mnist_sample")}
# Each gives None for a path that is not in its format.
READERS: dict[str, Callable[[Path], Dataset | None]] = {
    "a folder of IDX files, named like train-images-idx3-ubyte.gz": idx.read_folder,
}


def is_arrays(source: object) -> bool:
    return not isinstance(source, str | PathLike)


def settled(place: object) -> str:
    """A data set's name, or a path that leads to the same place from any working directory."""
    if isinstance(place, str) and place in NAMED:
        return place
    if not isinstance(place, str | PathLike):
        raise Error(f"the data setting takes a name or a path, not {type(place).__name__}. Pass arrays to fit")
    if not fspath(place):
        raise Error("the data setting is empty. Give a name or a path")
    return str(Path(expanduser(place)).absolute())  # noqa: PTH111 (Path's own fails on a name like ~$data)


def open_dataset(source: Source, input_shape: tuple[int, ...], origin: str = "the arrays") -> Dataset:
    """Samples from files are arranged as the model's input where their shape tells how. Arrays stay as given."""
    if not isinstance(source, str | PathLike):
        if not isinstance(source, tuple | list) or len(source) != 2:
            raise Error(f"data must be a pair of arrays (x, y), a path or a name, not {type(source).__name__}")
        inputs, targets = as_numbers(source[0], "the inputs"), as_numbers(source[1], "the labels")
        return Dataset(Split(inputs, targets, origin), None)
    place = settled(source)
    path = NAMED[place]() if place in NAMED else Path(place)
    try:
        for read in READERS.values():
            if dataset := read(path):
                return Dataset(_arranged(dataset.train, input_shape), _arranged(dataset.test, input_shape))
        if not path.exists():
            raise Error(f"there is no data at {path}. Give a path, or one of these names: {', '.join(NAMED)}")
        hint = "".join(f". Try {folder}" for folder in idx.folders_near(path)[:1])
    except (OSError, MemoryError) as error:
        raise Error(f"cannot read the data at {path}: {error}") from error
    raise Error(f"cannot find a data set in {path}. It must be {'; or '.join(READERS)}{hint}")


def _arranged(split: Split | None, shape: tuple[int, ...]) -> Split | None:
    if split is None:
        return None
    inputs = split.inputs
    found = inputs.shape[1:]
    if found == shape or (1, *found) == shape or (prod(found),) == shape:
        inputs = inputs.reshape(-1, *shape)
    elif found == (*shape[1:], shape[0]):
        inputs = np.moveaxis(inputs, -1, 1)
    else:
        sizes = ["x".join(map(str, each)) for each in (found, shape)]
        raise Error(f"the samples of {split.origin} are {sizes[0]}, but the model's input is {sizes[1]}")
    return replace(split, inputs=as_numbers(inputs, "the inputs"), targets=as_numbers(split.targets, "the labels"))

"""Reads samples that have no labels, to predict from."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

import numpy as np

from convgen.data.arrays import as_inputs
from convgen.data.images import Framing, read_images
from convgen.data.schema import Schema
from convgen.runtime.engine import Array


def read_inputs(
    paths: Iterable[str | PathLike[str]], input_shape: tuple[int, ...], schema: Schema
) -> Iterator[tuple[list[str], Array]]:
    """Chunks of names and inputs. An image's name is its path, and a row's is `FILE:NUMBER`."""
    for path in map(Path, paths):
        if path.suffix == ".npy":
            inputs = as_inputs(np.load(path), input_shape)
            yield [f"{path}:{row}" for row in range(len(inputs))], inputs
        else:
            names = sorted(str(each) for each in path.rglob("*.*")) if path.is_dir() else [str(path)]
            yield names, read_images(names, Framing(input_shape, schema.resize, input_shape[1:]))[0]

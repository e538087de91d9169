"""Rows of a table to predict from. They need no labels."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from convgen.data.finding import images_named_in
from convgen.data.needs import Needs
from convgen.data.tables.columns import id_column, layout_of
from convgen.data.tables.table import Table
from convgen.runtime.engine import Array

_ImageChunk = TypeVar("_ImageChunk")


def streamed_rows(
    path: Path, needs: Needs, read_images: Callable[[list[str]], Iterator[_ImageChunk]]
) -> Iterator[tuple[list[str], Array] | _ImageChunk]:
    """Chunks of names and inputs. Where the rows name images, `read_images` gets their paths and gives the chunks."""
    table = Table(path, needs.schema.columns)
    layout, ids, start = layout_of(table, needs, labelled=False), id_column(table), 0
    if layout.files:
        yield from read_images(images_named_in(table, layout.features[0]))
        return
    for chunk in table.chunks():
        inputs = table.parse(chunk, layout.features, needs.precision, layout.packed).reshape(-1, *needs.input_shape)
        rows = range(start, start + len(inputs)) if ids is None or ids in layout.features else table.cells(chunk, ids)
        yield [f"{path}:{row}" for row in rows], inputs
        start += len(inputs)

"""Rows of a table to predict from. They need no labels."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from convgen.data.model_spec import ModelSpec
from convgen.data.readers.tabular.chunks import cells_in
from convgen.data.readers.tabular.column_roles import Layout, layout_of
from convgen.data.readers.tabular.image_paths import images_named_in
from convgen.data.readers.tabular.numbers import Numbers
from convgen.data.readers.tabular.selection import stated_sheets
from convgen.data.readers.tabular.table import Table
from convgen.data.reshaping import arranged_inputs
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import note

_ImageChunk = TypeVar("_ImageChunk")


def streamed_rows(
    path: Path, spec: ModelSpec, read_images: Callable[[list[str]], Iterator[_ImageChunk]]
) -> Iterator[tuple[list[str], Array] | _ImageChunk]:
    """Chunks of names and inputs. Where the rows name images, `read_images` gets their paths and gives the chunks."""
    for table, layout in _fitting_tables(path, spec):
        if layout.files:
            yield from read_images(images_named_in(table, layout.features[0], prefer_train=spec.schema.version == 1))
        else:
            yield from _values(table, layout, spec)


def _fitting_tables(path: Path, spec: ModelSpec) -> list[tuple[Table, Layout]]:
    """A workbook gives each sheet that fits the model."""
    sources, every = stated_sheets(path, spec)
    found, errors = [], {}
    for source in sources:
        try:
            found.append((table := Table([source], spec), layout_of(table, spec, labelled=False)))
        except Error as error:
            errors[source] = error
    if not found:
        raise errors[sources[0]]
    for source in every:
        if source in errors or source not in sources:
            note(f"left out the sheet {source.sheet} of {path}: {errors.get(source, 'the model reads another')}")
    return found


def _values(table: Table, layout: Layout, spec: ModelSpec) -> Iterator[tuple[list[str], Array]]:
    numbers, start = Numbers(table, [] if layout.packed else layout.features, spec), 0
    axis = (spec.channel_axis or spec.schema.channel_axis) if layout.packed else None
    for chunk in table.chunks():
        values = numbers.parse(chunk, layout.features, layout.packed)
        rows = range(start, start + len(values)) if layout.ids is None else cells_in(chunk, layout.ids)
        yield [f"{table.origin}:{row}" for row in rows], arranged_inputs(values, spec.input_shape, table.origin, axis)
        start += len(values)

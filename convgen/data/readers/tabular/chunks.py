"""Cuts a table's text into chunks of checked rows."""

import csv
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from convgen.data.cache import Contents, Entry, cached, stamps_of
from convgen.data.readers.tabular.encoding import Encoding
from convgen.data.readers.tabular.formats import Source
from convgen.errors import Error
from convgen.runtime.engine import Array

INNER = "\x1f"  # stands for a delimiter inside a quoted cell
_CHUNK_LETTERS = 1 << 19
_CACHED_FROM = 1 << 17  # bytes
_LONGEST_CELL = 1 << 26
_SUMS = ("total", "totals", "grand total", "sum", "average", "mean")


@dataclass(frozen=True)
class Chunk:
    """Whole rows with no quotes, each as wide as the table."""

    source: Source
    delimiter: str
    width: int
    lines: list[str]
    numbers: list[int]  # of the lines in the file
    is_last: bool = False

    def place(self, row: int) -> str:
        return f"{self.source}:{self.numbers[row]}"


def split(lines: Iterator[str], delimiter: str) -> Any:
    """A `csv.reader`."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))  # one cell may hold a whole image
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def chunks_of(source: Source, encoding: Encoding, delimiter: str, width: int, skip: int) -> Iterator[Chunk]:
    first, gaps = skip + source.first_line, width - 1
    blank, letters = f"{delimiter} \t\n\x1a\0", 0
    numbered = enumerate(source.lines(encoding), source.first_line)
    chunk = Chunk(source, delimiter, width, [], [])
    for number, line in numbered:
        if number < first or (line[0] in blank and not line.strip(blank)):
            continue
        if delimiter == " ":
            line = " ".join(line.split())
        if '"' in line or line.count(delimiter) != gaps:
            line = _unquoted(chain([line], (more for _, more in numbered)), chunk, number)
            if not line.strip(blank):
                continue
        if letters > _CHUNK_LETTERS:
            yield chunk
            chunk, letters = Chunk(source, delimiter, width, [], []), 0
        chunk.lines.append(line)
        chunk.numbers.append(number)
        letters += len(line)
    if chunk.lines:
        yield replace(chunk, is_last=True)


def _unquoted(lines: Iterator[str], chunk: Chunk, number: int) -> str:
    delimiter, width, place = chunk.delimiter, chunk.width, f"{chunk.source}:{number}"
    reader = split(lines, delimiter)
    try:
        row = next(reader)
    except csv.Error as error:
        raise Error(f"{place}: cannot read this row: {error}") from error
    if (len(row) < width and any(row)) or any(cell.strip() for cell in row[width:]):
        hint = ". Is a quote left open?" if reader.line_num > 1 else ""
        raise Error(f"{place}: this row has {len(row)} values, but the table has {width} columns{hint}")
    plain = delimiter.join(row[:width])
    if plain.count(delimiter) >= width:
        plain = delimiter.join(cell.replace(delimiter, INNER) for cell in row[:width])
    return plain.replace("\n", " ")


def check_for_totals(last: Chunk, first_cells: list[str]) -> None:
    """A spreadsheet's sums would pass for a sample. A class may have such a name, but then it comes again."""
    cell, *others = reversed(cells_in(last, 0))
    if cell.casefold().rstrip(":") in _SUMS and cell not in others and first_cells.count(cell) < 2:
        raise Error(f"{last.place(-1)}: the row {cell!r} seems to sum up the others. Remove it")


def cells_in(chunk: Chunk, column: int) -> list[str]:
    delimiter, after = chunk.delimiter, chunk.width - column
    if column < after:
        cells = (line.split(delimiter, column + 1)[column] for line in chunk.lines)
    else:
        cells = (line.rsplit(delimiter, after)[-after] for line in chunk.lines)
    return [cell.replace(INNER, delimiter).strip() for cell in cells]


def columns_in(chunk: Chunk, columns: Collection[int]) -> dict[int, Sequence[str]]:
    """Like `cells_in` for each, in time that does not grow with their number. Cells may keep their blanks."""
    if len(columns) <= 4:
        return {at: cells_in(chunk, at) for at in columns}
    every = [*zip(*(line.split(chunk.delimiter) for line in chunk.lines), strict=True)]
    return {at: every[at] for at in columns}


def cached_if_large(sources: Sequence[Source], variant: object, contents: Callable[[], Contents]) -> Entry:
    stamps = stamps_of([str(source.path) for source in sources])
    if stamps[:, 1].sum() >= _CACHED_FROM:
        return cached(sources[0].path, ([each.sheet for each in sources], variant), stamps, lambda _: contents())
    pieces: dict[str, list[Array]] = {}
    for name, piece in contents():
        pieces.setdefault(name, []).append(piece)
    return {name: np.concatenate(each) for name, each in pieces.items()}

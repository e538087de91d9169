"""Cuts a table's text into chunks of checked rows."""

import csv
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from convgen.data.cache import Contents, Entry, cached, file_signatures
from convgen.data.names import group_by
from convgen.data.readers.tabular.formats import Encoding, TableSource
from convgen.errors import Error
from convgen.runtime.engine import Array

Key: TypeAlias = tuple[Sequence[TableSource], object]  # a result's sources, and all else that decides it
INNER = "\x1f"  # stands for a delimiter inside a quoted cell
_CHUNK_LETTERS = 1 << 19
_CHUNK_LINES = 1 << 12
_FIRST_LINES = 16  # and how many times longer a chunk may be than the one before
_CACHED_FROM = 1 << 17  # bytes
_LONGEST_CELL = 1 << 26


@dataclass(frozen=True)
class Chunk:
    """Whole rows with no quotes, each as wide as the table."""

    source: TableSource
    delimiter: str
    width: int
    lines: list[str]
    numbers: list[int]  # of the lines in the file
    is_last: bool = False

    def place(self, row: int) -> str:
        return f"{self.source}:{self.numbers[row]}"

    def hashes(self) -> Array:
        """A hash of each row's text, so that a row is recognised whichever of its columns are the inputs."""
        texts = map(str.replace, map(str.strip, self.lines), repeat(self.delimiter), repeat(","))
        return np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), np.uint64)

    def cells(self, column: int) -> list[str]:
        delimiter, after = self.delimiter, self.width - column
        if column < after:
            cells = [line.split(delimiter, column + 1)[column].strip() for line in self.lines]
        else:
            cells = [line.rsplit(delimiter, after)[-after].strip() for line in self.lines]
        return [cell.replace(INNER, delimiter) for cell in cells] if INNER in "".join(cells) else cells

    def columns(self, columns: Collection[int]) -> dict[int, Sequence[str]]:
        """Like `cells` for each, in time that does not grow with their number. Cells may keep their blanks."""
        if len(columns) <= 4:
            return {at: self.cells(at) for at in columns}
        every = [*zip(*(line.split(self.delimiter) for line in self.lines), strict=True)]
        return {at: every[at] for at in columns}


def csv_reader(lines: Iterator[str], delimiter: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))  # one cell may hold a whole image
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def chunks_of(source: TableSource, encoding: Encoding, delimiter: str, width: int, skip: int) -> Iterator[Chunk]:
    lines: Iterator[str] = islice(source.lines(encoding), skip, None)
    if delimiter == " ":
        lines = (" ".join(line.split()) or "\n" for line in lines)
    number, count, previous = skip + source.first_line, _FIRST_LINES, None
    while batch := [*islice(lines, count)]:
        count = min(_FIRST_LINES * count, _CHUNK_LINES, _CHUNK_LETTERS * len(batch) // sum(map(len, batch)) + 1)
        chunk = Chunk(source, delimiter, width, [], [])
        number = _fill(chunk, batch, lines, number)
        if chunk.lines:
            yield from [previous] if previous else ()
            previous = chunk
    if previous:
        yield replace(previous, is_last=True)


def _fill(chunk: Chunk, batch: list[str], more: Iterator[str], number: int) -> int:
    """Adds the rows that start in `batch`, at line `number`, and gives the number of the line after them."""
    delimiter, gaps, end = chunk.delimiter, chunk.width - 1, number + len(batch)
    blank, lines = f"{delimiter} \t\n\x1a\0", chain(batch, more)
    if _are_plain(batch, delimiter, gaps) and {*map(itemgetter(0), batch)}.isdisjoint(blank):
        chunk.lines.extend(batch)
        chunk.numbers.extend(range(number, end))
        return end
    while number < end:
        line, length = next(lines), 1
        if ('"' in line or line.count(delimiter) != gaps) and line.strip(blank):
            line, length = _unquoted(chain([line], lines), chunk, number)
        if line.strip(blank):
            chunk.lines.append(line)
            chunk.numbers.append(number)
        number += length
    return number


def _are_plain(lines: list[str], delimiter: str, gaps: int) -> bool:
    """Whether none has a quote, and each has so many delimiters. NumPy counts several times as fast as `str`."""
    if '"' in (text := "".join(lines)):
        return False
    letters = np.frombuffer(text.encode(), np.uint8) if text.isascii() else np.array([text]).view(np.uint32)
    lengths = np.fromiter(map(len, lines), np.intp)
    return bool((np.add.reduceat(letters == ord(delimiter), lengths.cumsum() - lengths, dtype=np.int32) == gaps).all())


def _unquoted(lines: Iterator[str], chunk: Chunk, number: int) -> tuple[str, int]:
    """The row that starts the lines, and how many of them it spans."""
    delimiter, width, place = chunk.delimiter, chunk.width, f"{chunk.source}:{number}"
    reader = csv_reader(lines, delimiter)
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
    return plain.replace("\n", " "), reader.line_num


def cached_arrays(key: Key, contents: Callable[[], Contents]) -> Entry:
    sources, variant = key
    signatures = file_signatures([str(source.path) for source in sources])
    if signatures[:, 1].sum() >= _CACHED_FROM:
        return cached(sources[0].path, ([each.sheet for each in sources], variant), signatures, lambda _: contents())
    pieces = group_by(contents(), itemgetter(0))
    return {name: np.concatenate([piece for _, piece in each]) for name, each in pieces.items()}


def cached_json(key: Key, make: Callable[[], object]) -> Any:
    return json.loads(cached_arrays(key, lambda: [("json", json_bytes(make()))])["json"].tobytes())


def json_bytes(value: object) -> Array:
    """A dataclass becomes a dictionary."""
    return np.frombuffer(json.dumps(value, default=vars).encode(), np.uint8)

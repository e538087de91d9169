"""Columns of a CSV file of any size, as numbers or as text. What comes from a large file is cached."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from convgen.data.cache import Contents, Entry, cached, stamps_of
from convgen.data.names import tidy
from convgen.data.tables.dialect import as_number, dialect_of, is_numeral, opened, split
from convgen.errors import Error
from convgen.progress import bar
from convgen.runtime.engine import Array

_CHUNK_LETTERS = 1 << 19
_CACHED_FROM = 1 << 17  # bytes
_SUMS = ("total", "totals", "grand total", "sum", "average", "mean")
_INNER = "\x1f"  # stands for a delimiter inside a quoted cell


@dataclass(frozen=True)
class Chunk:
    """Whole rows with no quotes, each as wide as the table."""

    lines: list[str]
    numbers: list[int]  # of the lines in the file


class _NotBytes(Exception):
    pass


class Table:
    def __init__(self, path: Path, known_names: tuple[str, ...] = ()) -> None:
        self.path = path
        self.dialect = dialect_of(path, known_names)
        self.names = self.dialect.names
        if not self.dialect.head:
            list(self.chunks())  # it names the row that does not fit
        self._texts: dict[int, tuple[list[str], Array]] = {}

    def sample(self, column: int) -> list[str]:
        """The first cells that are not empty."""
        return [cell for row in self.dialect.head if (cell := row[column].strip())]

    def is_numeric(self, column: int) -> bool:
        """Mostly so, in the first rows: a missing value does not make a column text."""
        cells = self.sample(column)[:9]
        return 2 * sum(as_number(cell, "either") is not None or is_numeral(cell) for cell in cells) >= len(cells)

    def line_name(self, row: int) -> str:
        return f"{self.path}:{self._line_numbers[row]}"

    @cached_property
    def _line_numbers(self) -> Array:
        return self._kept("lines", lambda: (("lines", np.array(chunk.numbers)) for chunk in self.chunks()))["lines"]

    def chunks(self) -> Iterator[Chunk]:
        delimiter, gaps, skip = self.dialect.delimiter, len(self.names) - 1, self.dialect.skip
        blank = f"{delimiter} \t\n\x1a\0"
        size = None if self.path.suffix.lower() == ".gz" else self.path.stat().st_size
        with opened(self.path) as text, bar(f"reading {self.path.name}", size, "B") as progress:
            numbered = enumerate(text, 1)
            chunk, letters = Chunk([], []), 0
            for number, line in numbered:
                if number <= skip or (line[0] in blank and not line.strip(blank)):
                    continue
                if delimiter == " ":
                    line = " ".join(line.split())
                if '"' in line or line.count(delimiter) != gaps:
                    line = self._plain(chain([line], (more for _, more in numbered)), number)
                    if not line.strip(blank):
                        continue
                if letters > _CHUNK_LETTERS:
                    yield chunk
                    progress.update(letters)
                    chunk, letters = Chunk([], []), 0
                chunk.lines.append(line)
                chunk.numbers.append(number)
                letters += len(line)
            if chunk.lines:
                self._check_last_row(chunk)
                yield chunk

    def _check_last_row(self, chunk: Chunk) -> None:
        """A spreadsheet's sums would pass for a sample. A class may have such a name, but then it comes again."""
        first, *others = reversed(self.cells(chunk, 0))
        if first.casefold().rstrip(":") in _SUMS and first not in others and self.sample(0).count(first) < 2:
            raise Error(f"{self.path}:{chunk.numbers[-1]}: the row {first!r} seems to sum up the others. Remove it")

    def _plain(self, lines: Iterator[str], number: int) -> str:
        delimiter, width = self.dialect.delimiter, len(self.names)
        reader = split(lines, delimiter)
        try:
            row = next(reader)
        except Exception as error:
            raise Error(f"{self.path}:{number}: cannot read this row: {error}") from error
        if (len(row) < width and any(row)) or any(cell.strip() for cell in row[width:]):
            hint = ". Is a quote left open?" if reader.line_num > 1 else ""
            raise Error(
                f"{self.path}:{number}: this row has {len(row)} values, but the table has {width} columns{hint}"
            )
        plain = delimiter.join(row[:width])
        if plain.count(delimiter) >= width:
            plain = delimiter.join(cell.replace(delimiter, _INNER) for cell in row[:width])
        return plain.replace("\n", " ")

    def cells(self, chunk: Chunk, column: int) -> list[str]:
        delimiter, after = self.dialect.delimiter, len(self.names) - column
        if column < after:
            cells = (line.split(delimiter, column + 1)[column] for line in chunk.lines)
        else:
            cells = (line.rsplit(delimiter, after)[-after] for line in chunk.lines)
        return [cell.replace(_INNER, delimiter).strip() for cell in cells]

    def texts(self, column: int) -> tuple[list[str], Array]:
        """A column's different texts, and each row's place among them."""

        def contents() -> Contents:
            places: dict[str, int] = {}
            for chunk in self.chunks():
                yield "places", np.array([places.setdefault(cell, len(places)) for cell in self.cells(chunk, column)])
            yield "texts", np.frombuffer(json.dumps([*map(tidy, places)]).encode(), np.uint8)

        if column not in self._texts:
            entry = self._kept(("texts", column), contents)
            self._texts[column] = json.loads(entry["texts"].tobytes()), entry["places"]
        return self._texts[column]

    def numbers(self, columns: Sequence[int], dtype: str, packed: int = 0, *, pixels: bool = False) -> Array:
        """See `parse`. With `pixels`, they are bytes if they all can be."""

        def contents(dtype: str) -> Contents:
            return (("numbers", self.parse(chunk, columns, dtype, packed)) for chunk in self.chunks())

        def narrowest() -> Contents:
            try:
                yield from contents("uint8")
            except _NotBytes:
                yield from (("wide numbers", values) for _, values in contents(dtype))

        entry = self._kept((tuple(columns), dtype, packed, pixels), narrowest if pixels else lambda: contents(dtype))
        return entry["wide numbers" if "wide numbers" in entry else "numbers"]

    def parse(self, chunk: Chunk, columns: Sequence[int], dtype: str, packed: int = 0) -> Array:
        """A row of finite numbers for each line. If `packed`, the one column holds so many, with spaces between."""
        delimiter, decimal = self.dialect.delimiter, self.dialect.decimal
        lines = [unpacked(cell) for cell in self.cells(chunk, columns[0])] if packed else chunk.lines
        if decimal != "." and not packed:
            comma = _INNER if delimiter == "," else ","
            lines = [(line.replace(".", "!") if decimal == "," else line).replace(comma, ".") for line in lines]
        values = None
        for attempt in ("uint8", "float64") if dtype == "uint8" else ("float64",):
            if values is None and all(lines):
                values = _loaded(lines, attempt, None if packed else delimiter, None if packed else columns)
        if values is None or values.shape[1] != (packed or len(columns)) or not _are_finite(values):
            values = np.array([self._row(chunk, row, columns, packed) for row in range(len(lines))])
        if dtype == "uint8" and values.dtype != np.uint8 and (values != values.clip(0, 255).round()).any():
            raise _NotBytes
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False)

    def _row(self, chunk: Chunk, row: int, columns: Sequence[int], packed: int) -> list[float]:
        """The slow way, which knows more spellings and says what is wrong."""
        delimiter, decimal, place = self.dialect.delimiter, self.dialect.decimal, f"{self.path}:{chunk.numbers[row]}"
        every = chunk.lines[row].split(delimiter)
        cells = [(column, every[column].replace(_INNER, delimiter).strip()) for column in columns]
        if packed:
            cells, decimal = [(columns[0], cell) for cell in unpacked(cells[0][1]).split()], "."
            if len(cells) != packed:
                raise Error(f"{place}: column {self.names[columns[0]]} holds {len(cells)} numbers, not {packed}")
        values = []
        for column, cell in cells:
            if (value := as_number(cell, decimal)) is None or not np.isfinite(value):
                found = f"holds {cell[:40]!r}, which is no finite number" if cell else "is empty"
                hint = f"Mend it, remove the row, or train without the column, by `drop {self.written(column)}`"
                if is_numeral(cell):
                    hint = "Write all numbers with the same decimal mark, and none between thousands"
                raise Error(f"{place}: column {self.names[column]} {found}. {hint}")
            values.append(value)
        return values

    def written(self, *columns: int) -> str:
        """As a model file names them."""
        names = [self.names[each] for each in columns]
        plain = self.dialect.has_header and all(name and '"' not in name for name in names)
        return " ".join(f'"{name}"' for name in names) if plain else " ".join(map(str, columns))

    def _kept(self, what: object, contents: Callable[[], Contents]) -> Entry:
        stamps, dialect = stamps_of([str(self.path)]), self.dialect
        if stamps[0, 1] >= _CACHED_FROM:
            return cached(self.path, (what, dialect.skip), stamps, lambda _: contents())
        pieces: dict[str, list[Array]] = {}
        for name, piece in contents():
            pieces.setdefault(name, []).append(piece)
        return {name: np.concatenate(each) for name, each in pieces.items()}


def unpacked(cell: str) -> str:
    """A cell's numbers, whether written `1 2` or `[1, 2]`."""
    return cell.replace(",", " ").strip("[] ")


def _loaded(lines: list[str], dtype: str, delimiter: str | None, columns: Sequence[int] | None) -> Array | None:
    try:
        return np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, usecols=columns, ndmin=2)
    except (ValueError, OverflowError):
        return None


def _are_finite(values: Array) -> bool:
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())

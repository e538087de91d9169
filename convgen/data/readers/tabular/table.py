"""A table of any size, from one source or from several with the same columns. What comes from a large one is cached."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from convgen.data.cache import Contents
from convgen.data.names import listed, name_key, part_of, tidy
from convgen.data.readers.tabular.cells import PLAIN_NUMBER, column_key, is_missing, is_numeral, loose_number
from convgen.data.readers.tabular.chunks import INNER, Chunk, Key, cached_arrays, cached_json, chunks_of, json_bytes
from convgen.data.readers.tabular.dialect import MANY_ROWS, Dialect, dialect_of
from convgen.data.readers.tabular.formats import TableSource, sources_in
from convgen.data.schema import ModelSpec
from convgen.errors import Error
from convgen.runtime.engine import Array
from convgen.util.progress import bar

_HEAD_ROWS = 100
_SUMS = ("total", "totals", "grand total", "sum", "average", "mean")
_PART_NAMES = ("split", "usage", "set", "subset", "dataset", "data set", "partition")
_ANY_MODEL = ModelSpec((1,), (1,))


class ColumnIndex:
    """Finds a column by its number, or by its name as it is written or else in another letter case."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact, self._width = {name: at for at, name in enumerate(names)}, len(names)

    @cached_property
    def _loose(self) -> dict[str, int]:
        return {column_key(name): at for name, at in reversed(self._exact.items())}

    def of(self, name: str | int | None) -> int | None:
        if isinstance(name, str):
            return self._exact[name] if name in self._exact else self._loose.get(column_key(name))
        return name % self._width if name is not None and -self._width <= name < self._width else None

    def among(self, names: Iterable[str | int]) -> list[int]:
        """The columns of those names that are there."""
        return [at for at in map(self.of, names) if at is not None]


class Table:
    def __init__(self, sources: Path | Sequence[TableSource], spec: ModelSpec = _ANY_MODEL) -> None:
        """A path stands for the file's first table."""
        sources = sources_in(sources)[:1] if isinstance(sources, Path) else sources
        self.sources, self.path, self.spec = sources, sources[0].path, spec
        self.where = str(sources[0]) + f" and {len(sources) - 1:,} more" * (len(sources) > 1)
        first = dialect_of(sources[0], spec)
        like_first = replace(spec, known=spec.known or replace(spec.schema, columns=first.names))
        self.dialects = [first, *(dialect_of(source, like_first) for source in sources[1:])]
        self.names, self.has_header = first.names, first.has_header
        self._orders = [*map(self._order, sources, self.dialects)]
        heads = zip(self.dialects, self._orders, strict=True)
        rows = ([row[at] for at in order] if order else row for dialect, order in heads for row in dialect.head)
        self._head = [*islice(rows, _HEAD_ROWS)]
        if not self._head:
            list(self.chunks())  # it names the row that does not fit
        self._texts: dict[int, tuple[list[str], Array]] = {}

    def _order(self, source: TableSource, dialect: Dialect) -> list[int] | None:
        """Where a source has each of the first one's columns, if not in the same place."""
        if len(dialect.names) == len(self.names):
            if dialect.names == self.names or not (dialect.has_header and self.has_header):
                return None
            order = ColumnIndex(dialect.names).among(self.names)
            if len({*order}) == len(self.names):
                return order
        shared = {*self.names} & {*dialect.names}  # these come last, where a long list is cut
        own, first = (listed(sorted(names, key=shared.__contains__)) for names in (dialect.names, self.names))
        one = "Name one sheet with `table sheet=`" if source.is_one_of_several else "Give the path of one table"
        raise Error(
            f"{source} has the columns {own}, but {self.sources[0]} has {first}. {one}, or give all the same columns"
        )

    def head(self, column: int) -> list[str]:
        """The first cells that are not empty."""
        return [cell for row in self._head if (cell := row[column].strip())]

    def is_numeric(self, column: int) -> bool:
        """Whether most of the first cells are numbers. Reading the column then checks each cell."""
        if column in self._plain_numbers:
            return True
        cells = [*islice((cell for cell in self.head(column) if not is_missing(cell)), 9)]
        return 2 * sum(is_numeral(cell) or loose_number(cell) is not None for cell in cells) >= len(cells)

    @cached_property
    def _plain_numbers(self) -> set[int]:
        """The columns that start with five numbers. Wide tables need this quick test."""
        rows = zip(*(map(PLAIN_NUMBER.fullmatch, row) for row in self._head[:5]), strict=True)
        return {at for at, matches in enumerate(rows) if len(matches) == 5 and all(matches)}

    @cached_property
    def part_column(self) -> int | None:
        """The column that says which rows are for training and which for testing."""
        named = (at for at, name in enumerate(self.names) if name_key(name) in _PART_NAMES)
        return next((at for at in named if (cells := self.head(at)) and all(map(part_of, cells))), None)

    def is_empty(self, column: int, is_blank: Callable[[str], bool] = lambda cell: not cell) -> bool:
        return all(map(is_blank, self.head(column))) and all(map(is_blank, self.factorize(column)[0]))

    def counts_rows(self, column: int, least_rows: int) -> bool:
        """Whether it holds whole numbers that rise by one from each row to the next."""

        def counts(cells: Iterable[str]) -> bool:
            return all(a is not None and a.is_integer() and a + 1 == b for a, b in pairwise(map(loose_number, cells)))

        def all_count() -> bool:
            each = (self.chunks(at) for at in range(len(self.sources)))  # a shard may start again
            return all(counts(cell for chunk in chunks for cell in chunk.cells(column)) for chunks in each)

        head = self.head(column)[:least_rows]
        return len(head) >= least_rows and counts(head) and bool(cached_json(self.key(("counts", column)), all_count))

    def rises(self, column: int) -> bool:
        """Whether each of its first numbers is above the one before, as a clock's or a counter's is."""
        values = [loose_number(row[column]) for row in self.dialects[0].head]
        return len(values) >= MANY_ROWS and all(a is not None and b is not None and a < b for a, b in pairwise(values))

    def distinct_texts(self, columns: Sequence[int], most: int) -> dict[int, list[str]]:
        """The different texts of each of these columns that has no more than `most`, in one pass."""

        def survey() -> list[tuple[int, list[str]]]:
            found: dict[int, set[str]] = {at: set() for at in columns}
            for chunk in self.chunks() if columns else ():
                every = chunk.columns(found)
                for at, texts in found.items():
                    texts.update(map(str.strip, {*every[at]}))
                found = {at: texts for at, texts in found.items() if len(texts) <= most}
            return [(at, sorted(texts)) for at, texts in found.items()]

        if len(columns) == 1:  # as labels, it is read anyway
            return {at: texts for at in columns if len(texts := self.factorize(at)[0]) <= most}
        return dict(cached_json(self.key(("few", columns, most)), survey))

    def factorize(self, column: int) -> tuple[list[str], Array]:
        """A column's distinct texts and each row's index into them, as in pandas."""

        def contents() -> Contents:
            codes: dict[str, int] = {}
            for chunk in self.chunks():
                yield "codes", np.array([codes.setdefault(cell, len(codes)) for cell in chunk.cells(column)])
            yield "texts", json_bytes([*map(tidy, codes)])

        if column not in self._texts:
            entry = cached_arrays(self.key(("codes", column)), contents)
            self._texts[column] = json.loads(entry["texts"].tobytes()), entry["codes"]
        return self._texts[column]

    def cells(self, column: int) -> list[str]:
        texts, codes = self.factorize(column)
        return [texts[at] for at in codes.tolist()]

    def first_line_with(self, column: int, texts: Collection[str]) -> str:
        return self.line_name(next(row for row, cell in enumerate(self.cells(column)) if cell in texts))

    def line_name(self, row: int) -> str:
        source, number = self.locations[row]
        return f"{self.sources[source]}:{number}"

    @cached_property
    def locations(self) -> Array:
        """For each row, the number of its source and that of its line."""
        numbers = {source: at for at, source in enumerate(self.sources)}

        def contents() -> Contents:
            for chunk in self.chunks():
                yield "locations", np.column_stack([np.full(len(chunk.lines), numbers[chunk.source]), chunk.numbers])

        return cached_arrays(self.key("locations"), contents)["locations"]

    def chunks(self, only: int | None = None) -> Iterator[Chunk]:
        """The chunks of all sources, or of source number `only`."""
        which = range(len(self.sources)) if only is None else [only]
        sizes = [self.sources[at].path.stat().st_size for at in which]
        is_plain = self.sources[0].is_text and self.path.suffix.lower() != ".gz"
        with bar(f"reading {self.path.name}", sum(sizes) if is_plain else None, "B") as progress:
            for at in which:
                for chunk in self._chunks_of(at):
                    yield chunk
                    progress.update(sum(map(len, chunk.lines)))

    def _chunks_of(self, at: int) -> Iterator[Chunk]:
        dialect, order = self.dialects[at], self._orders[at]
        for chunk in chunks_of(self.sources[at], dialect.encoding, dialect.delimiter, len(self.names), dialect.skip):
            if chunk.is_last:
                _check_for_totals(chunk, [row[0].strip() for row in dialect.head])
            if order:
                rows = (line.rstrip("\n").split(chunk.delimiter) for line in chunk.lines)
                chunk = replace(chunk, lines=[chunk.delimiter.join([row[at] for at in order]) for row in rows])
            yield chunk

    def quoted(self, *columns: int) -> str:
        """The columns as a model file's line names them."""
        names = [self.names[each] for each in columns]
        plain = self.has_header and all(name and '"' not in name and INNER not in name for name in names)
        return " ".join(f'"{name}"' for name in names) if plain else " ".join(map(str, columns))

    def listed(self, columns: Sequence[int]) -> str:
        return listed([self.names[at] or str(at) for at in columns])

    def key(self, what: object, only: int | None = None) -> Key:
        """For caching a result that depends on all sources, or on source number `only`."""
        which = slice(None) if only is None else slice(only, only + 1)
        dialects = [(each.encoding, each.delimiter, each.skip) for each in self.dialects[which]]
        return self.sources[which], (what, dialects, self._orders[which])


def _check_for_totals(last: Chunk, first_cells: list[str]) -> None:
    """A spreadsheet's sums would pass for a sample. A class may have such a name, but then it comes again."""
    cell, *others = reversed(last.cells(0))
    if cell.casefold().rstrip(":") in _SUMS and cell not in others and first_cells.count(cell) < 2:
        raise Error(f"{last.place(-1)}: the row {cell!r} seems to sum up the others. Remove it")

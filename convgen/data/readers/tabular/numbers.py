"""Reads a table's columns as numbers, in a type that holds them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from convgen.data.cache import Contents
from convgen.data.model_spec import ModelSpec
from convgen.data.readers.tabular.cells import as_number, is_numeral, unpacked
from convgen.data.readers.tabular.chunks import INNER, Chunk, cells_in
from convgen.data.readers.tabular.decimals import decimal_of
from convgen.data.readers.tabular.options import Decimal
from convgen.data.readers.tabular.table import Table
from convgen.errors import Error
from convgen.runtime.engine import Array

_EXACT_INTEGERS = 2**24  # in float32
_LARGEST_ERROR = 2.0**-16  # of a column's range


class _TooNarrow(Exception):
    pass


class Numbers:
    """`columns` are all that will be read: they settle the decimal mark together."""

    def __init__(self, table: Table, columns: Sequence[int], spec: ModelSpec) -> None:
        self._table, self._spec = table, spec
        numeric = [at for at in sorted(columns) if table.is_numeric(at)]
        marks = [decimal_of(table, at, numeric, spec) if numeric else None for at in range(len(table.sources))]
        self._decimals: dict[object, Decimal] = {s: m or "point" for s, m in zip(table.sources, marks, strict=True)}
        self.decimal = next(filter(None, marks), None)

    def read(self, columns: Sequence[int], packed: int = 0, *, pixels: bool = False) -> tuple[Array, Array]:
        """The values, as from `parse`, and each row's hash.

        The values are float64 if float32 would round some away, and with `pixels`, bytes if they can be.
        """
        spec = self._spec
        dtypes = ["uint8"] * pixels + [spec.precision]
        if spec.precision != "float64" and spec.schema.version > 1:
            dtypes.append("float64")

        def blocks(dtype: str, hashes: list[Array]) -> Iterator[Array]:
            for chunk in self._table.chunks():
                hashes.append(chunk.hashes())
                yield self.parse(chunk, columns, packed, dtype == "uint8")

        def contents() -> Contents:
            for dtype in dtypes:
                with suppress(_TooNarrow):
                    hashes: list[Array] = []
                    narrow = _narrowed(blocks(dtype, hashes), dtype, check=dtype != dtypes[-1])
                    yield from ((dtype, block) for block in narrow)
                    yield from (("hashes", each) for each in hashes)
                    return

        entry = self._table.cached(("values", tuple(columns), dtypes, packed, [*self._decimals.values()]), contents)
        return next(entry[dtype] for dtype in reversed(dtypes) if dtype in entry), entry["hashes"]

    def parse(self, chunk: Chunk, columns: Sequence[int], packed: int = 0, try_bytes: bool = False) -> Array:
        """A row of finite numbers for each line. If `packed`, the one column holds so many, with spaces between."""
        lines = [unpacked(cell) for cell in cells_in(chunk, columns[0])] if packed else chunk.lines
        if self._decimals[chunk.source] == "comma" and not packed:
            comma = INNER if chunk.delimiter == "," else ","
            lines = [line.replace(".", "!").replace(comma, ".") for line in lines]
        values = None
        for dtype in ["uint8"] * try_bytes + ["float64"]:
            if values is None and all(lines):
                values = _loaded(lines, dtype, None if packed else chunk.delimiter, None if packed else columns)
        if values is None or values.shape[1] != (packed or len(columns)) or not _are_finite(values):
            values = np.array([self._row(chunk, row, columns, packed) for row in range(len(lines))])
        return values

    def _row(self, chunk: Chunk, row: int, columns: Sequence[int], packed: int) -> list[float]:
        """The slow way, which knows more spellings and says what is wrong."""
        table, decimal, every = self._table, self._decimals[chunk.source], chunk.lines[row].split(chunk.delimiter)
        cells = [(column, every[column].replace(INNER, chunk.delimiter).strip()) for column in columns]
        if packed:
            cells, decimal = [(columns[0], cell) for cell in unpacked(cells[0][1]).split()], "point"
            if len(cells) != packed:
                name = table.names[columns[0]]
                raise Error(f"{chunk.place(row)}: column {name} holds {len(cells)} numbers, not {packed}")
        values = []
        for column, cell in cells:
            if (value := as_number(cell, decimal)) is None or not np.isfinite(value):
                found = f"holds {cell[:40]!r}, which is no finite number" if cell else "is empty"
                hint = f"Mend it, remove the row, or train without the column, by `drop {table.written(column)}`"
                if is_numeral(cell):
                    hint = f"Write all numbers with the same decimal mark, which here is a {decimal}"
                raise Error(f"{chunk.place(row)}: column {table.names[column]} {found}. {hint}")
            values.append(value)
        return values


def _narrowed(blocks: Iterator[Array], dtype: str, *, check: bool) -> Iterator[Array]:
    """With `check`, raises _TooNarrow, perhaps only after the last block, if the type does not hold the values."""
    least, most, error, rounds_integers = np.inf, -np.inf, 0.0, False
    for block in blocks:
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = block.astype(dtype, copy=False)
        if check and narrow is not block:
            columns = np.ascontiguousarray(block.T)  # NumPy is slow to reduce over the rows of a narrow table
            errors = np.abs(narrow.T - columns).max(axis=1)
            if dtype == "uint8" and errors.any():
                raise _TooNarrow
            low, high = columns.min(axis=1), columns.max(axis=1)
            least, most, error = np.minimum(least, low), np.maximum(most, high), np.maximum(error, errors)
            rounds_integers |= bool((errors[np.maximum(-low, high) > _EXACT_INTEGERS] >= 1).any())
        yield narrow
    is_coarse = np.any(error > _LARGEST_ERROR * np.where(most > least, most - least, 1))
    if (is_coarse or rounds_integers) and np.isfinite(error).all():  # a value past float32's range is refused later
        raise _TooNarrow


def _loaded(lines: list[str], dtype: str, delimiter: str | None, columns: Sequence[int] | None) -> Array | None:
    try:
        return np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, usecols=columns, ndmin=2)
    except (ValueError, OverflowError):
        return None


def _are_finite(values: Array) -> bool:
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())

"""Reads a table's columns as numbers, in a type that holds them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from convgen.data.cache import Contents
from convgen.data.holdout import NO_HASHES
from convgen.data.readers.tabular.cells import as_number, is_missing, is_numeral, space_separated
from convgen.data.readers.tabular.chunks import INNER, Chunk, cached_arrays, cached_json
from convgen.data.readers.tabular.table import Table
from convgen.data.schema import Decimal, ModelSpec
from convgen.errors import Error
from convgen.runtime.engine import Array

_EXACT_INTEGERS = 2**24  # in float32
_LARGEST_ERROR = 2.0**-16  # of a column's range
_SIGN = r"[+\-\N{MINUS SIGN}]?"
_MARKS: dict[str, Decimal] = {".": "point", ",": "comma"}


def _cell(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"^ *{_SIGN}(?:{pattern}) *$", re.MULTILINE)


_AMBIGUOUS = _cell(r"[1-9]\d{0,2}([.,])\d{3}")
_PADDED = _cell(r"[1-9]\d{0,2}([.,])\d\d0")
_WHOLE = _cell(r"\d+")
_UNAMBIGUOUS = {  # a fraction that is not ambiguous, or the other mark twice
    decimal: _cell(
        rf"(?![1-9]\d{{0,2}}[.,]\d{{3}} *$)"
        rf"(?:(?:\d*|\d{{1,3}}(?:[^\d{mark}\n]\d{{3}})+)[{mark}]\d+(?:[eE][+-]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+)"
    )
    for mark, other, decimal in ((".", ",", _MARKS["."]), (",", ".", _MARKS[","]))
}


class _TooNarrow(Exception):
    """The type that was tried does not hold the values."""


class Numbers:
    """`columns` are all that will be read: they settle the decimal mark together. Missing values may be NaN."""

    def __init__(self, table: Table, columns: Sequence[int], *, allows_missing: bool = False) -> None:
        self._table, self.allows_missing = table, allows_missing
        numeric = [at for at in sorted(columns) if table.is_numeric(at)]
        marks = [_decimal_of(table, at, numeric, table.spec) if numeric else None for at in range(len(table.sources))]
        self._decimals: dict[object, Decimal] = {s: m or "point" for s, m in zip(table.sources, marks, strict=True)}
        self.decimal = next(filter(None, marks), None)

    def read(self, columns: Sequence[int], packed: int = 0, *, pixels: bool = False) -> tuple[Array, Array]:
        """The values, as from `parse`, and each row's hash. A log's rows are no samples, and have none.

        The values are float64 if float32 would round some away, and with `pixels`, bytes if they can be.
        """
        spec = self._table.spec
        dtypes = ["uint8"] * pixels + [spec.precision]
        if spec.precision != "float64" and spec.schema.version > 1:
            dtypes.append("float64")

        def blocks(dtype: str, hashes: list[Array]) -> Iterator[Array]:
            for chunk in self._table.chunks():
                hashes.append(NO_HASHES if spec.window else chunk.hashes())
                yield self.parse(chunk, columns, packed, dtype == "uint8")

        def contents() -> Contents:
            for dtype in dtypes:
                with suppress(_TooNarrow):
                    hashes: list[Array] = []
                    narrow = _narrowed(blocks(dtype, hashes), dtype, check=dtype != dtypes[-1])
                    yield from ((dtype, block) for block in narrow)
                    yield from (("hashes", each) for each in hashes)
                    return

        what = "values", tuple(columns), dtypes, packed, [*self._decimals.values()], self.allows_missing
        entry = cached_arrays(self._table.key((what, not spec.window)), contents)
        return next(entry[dtype] for dtype in reversed(dtypes) if dtype in entry), entry["hashes"]

    def parse(self, chunk: Chunk, columns: Sequence[int], packed: int = 0, try_bytes: bool = False) -> Array:
        """A row of finite numbers for each line. If `packed`, the one column holds so many, with spaces between."""
        lines = [space_separated(cell) for cell in chunk.cells(columns[0])] if packed else chunk.lines
        if self._decimals[chunk.source] == "comma" and not packed:
            comma = INNER if chunk.delimiter == "," else ","
            lines = [line.replace(".", "!").replace(comma, ".") for line in lines]
        delimiter, used = (None, None) if packed else (chunk.delimiter, columns)
        for dtype in ["uint8"] * try_bytes + ["float64"] if all(lines) else ():
            with suppress(ValueError, OverflowError):
                values = np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, usecols=used, ndmin=2)
                if values.shape[1] == (packed or len(columns)) and (dtype == "uint8" or np.isfinite(values).all()):
                    return values
        return np.array([self._row(chunk, row, columns, packed) for row in range(len(lines))])

    def _row(self, chunk: Chunk, row: int, columns: Sequence[int], packed: int) -> list[float]:
        """The slow path, which knows more spellings and says what is wrong."""
        table, decimal, every = self._table, self._decimals[chunk.source], chunk.lines[row].split(chunk.delimiter)
        cells = [(column, every[column].replace(INNER, chunk.delimiter).strip()) for column in columns]
        if packed:
            cells, decimal = [(columns[0], cell) for cell in space_separated(cells[0][1]).split()], "point"
            if len(cells) != packed:
                name = table.names[columns[0]]
                raise Error(f"{chunk.place(row)}: column {name} holds {len(cells)} numbers, not {packed}")
        values: list[Any] = []
        for column, cell in cells:
            if self.allows_missing and is_missing(cell):
                value: float | None = np.nan
            elif (value := as_number(cell, decimal)) is None or not np.isfinite(value):
                found = f"holds {cell[:40]!r}, which is no finite number" if cell else "is empty"
                hint = f"Mend it, remove the row, or train without the column, by `drop {table.quoted(column)}`"
                if is_numeral(cell):
                    hint = f"Write all numbers with the same decimal mark, which here is a {decimal}"
                raise Error(f"{chunk.place(row)}: column {table.names[column]} {found}. {hint}")
            values.append(value)
        return values


def _decimal_of(table: Table, source: int, columns: Sequence[int], spec: ModelSpec) -> Decimal | None:
    """The decimal mark of these columns, in one of the table's sources. None if nothing depends on it.

    `12.500` alone does not tell, so the whole table is searched for a number that does.
    """
    is_typed = table.sources[source].delimiter is not None  # the format's numbers are written with points
    if spec.table.decimal and not is_typed:
        return spec.table.decimal
    delimiter, known = table.dialects[source].delimiter, spec.schema
    proven, unclear = cached_json(table.key(("decimal", columns), source), lambda: _scan(table, source, columns))
    usual = "comma" if delimiter == ";" else "point"
    trained = known.table.decimal if known.table.delimiter == delimiter else None
    decimal: Decimal | None = proven or spec.table.decimal or trained
    for column, cell, mark, seems_grouped in unclear:
        meant = _MARKS[mark]
        is_settled = bool(decimal) and not (proven == meant and seems_grouped and delimiter == ";")
        is_usual = not decimal and meant == usual and not (seems_grouped and delimiter != ",")
        if not (is_settled or is_usual or known.version == 1):
            raise Error(
                f"{cell} in column {table.names[column]} of {table.sources[source]} may be {cell.replace(mark, '')}, "
                f"or a fraction. Write `table decimal={'comma' if mark == '.' else 'point'}` in the train section for "
                f"the first, or `table decimal={meant}` for the second"
            )
    return decimal or (_MARKS[unclear[0][2]] if unclear else None)


def _may_have_marks(table: Table, source: int) -> bool:
    """A quick look. Between commas, a point is the decimal mark unless some cell is quoted."""
    dialect = table.dialects[source]
    marks = '"' if dialect.delimiter == "," else ".,"
    lines = islice(table.sources[source].lines(dialect.encoding), dialect.skip, None)
    return any(mark in text for text in iter(lambda: "".join(islice(lines, 64)), "") for mark in marks)


def _scan(table: Table, source: int, columns: Sequence[int]) -> tuple[Decimal | None, list[list[object]]]:
    """The mark that some cell proves, and an ambiguous cell of each column that proves none.

    A column seems grouped if it has both 987 and 12.500: as a fraction, one would be 987.000 or the other 12.5.
    """
    pending, proven = {*columns}, None
    ambiguous, padded, whole = dict[tuple[int, str], str](), set[int](), set[int]()
    for chunk in table.chunks(source) if _may_have_marks(table, source) else ():
        comma = INNER if chunk.delimiter == "," else ","
        if not any("." in line or comma in line for line in chunk.lines):
            whole |= pending
            continue
        every = chunk.columns(pending)
        for at in sorted(pending):
            text = "\n".join(every[at]).replace(INNER, chunk.delimiter)
            has_marks = "." in text or "," in text
            if has_marks and (shown := [decimal for decimal, proof in _UNAMBIGUOUS.items() if proof.search(text)]):
                proven = proven or shown[0]
                pending.remove(at)
                continue
            if _WHOLE.search(text):
                whole.add(at)
            if has_marks and (match := _PADDED.search(text) or _AMBIGUOUS.search(text)):
                ambiguous.setdefault((at, match[1]), match[0].strip())
                padded |= {at} if match.re is _PADDED else set()
        if not pending or (proven and chunk.delimiter != ";"):
            break
    seem_grouped = padded & whole
    return proven, [[at, cell, mark, at in seem_grouped] for (at, mark), cell in ambiguous.items() if at in pending]


def _narrowed(blocks: Iterator[Array], dtype: str, *, check: bool) -> Iterator[Array]:
    """With `check`, raises _TooNarrow, perhaps only after the last block, if the type does not hold the values."""
    least, most, error, rounds_integers = np.inf, -np.inf, 0.0, False
    for block in blocks:
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = block.astype(dtype, copy=False)
        if check and narrow is not block:
            # NumPy reduces fast only if the longer axis is contiguous.
            columns = np.ascontiguousarray(block.T) if len(block) > block.shape[1] else block.T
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

"""A log's column of times: numbers in any unit, or ISO dates and times, which become seconds."""

import re
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np

from convgen.data.cache import Contents
from convgen.data.names import listed, words
from convgen.data.readers.tabular.cells import as_number
from convgen.data.readers.tabular.chunks import Chunk, cached_arrays
from convgen.data.readers.tabular.numbers import Numbers
from convgen.data.readers.tabular.table import ColumnIndex, Table
from convgen.data.schema import ModelSpec
from convgen.errors import Error
from convgen.runtime.engine import Array

_UNITS = "s|sec|secs|seconds|ms|millis|us|ns|utc"
_NAME = re.compile(rf"(time|time ?stamp|date|date ?time|elapsed)( ({_UNITS}))?|t ({_UNITS})|seconds|millis")
_LONGEST = 40  # letters


def time_column(table: Table, spec: ModelSpec) -> int | None:
    """The stated one, or else the only one that is named for time or has dates. A trained model does without."""
    assert spec.window
    index, stated = ColumnIndex(table.names), spec.window.time
    if (found := index.of(stated)) is not None:
        return found
    if stated is not None and not spec.known:
        columns = listed(table.names, 12)
        raise Error(f"`time=` names the column {stated}, which {table.where} does not have. Its columns are {columns}")
    taken = index.among((*spec.drop, *spec.label, *(spec.features or spec.schema.feature_columns)))
    taken += index.among([] if spec.group is None else [spec.group])
    named = [at for at, name in enumerate(table.names) if _NAME.fullmatch(" ".join(words(name))) and at not in taken]
    named = named or [at for at in range(len(table.names)) if at not in taken and _holds_dates(table, at)]
    if len(named) > 1:
        raise Error(
            f"{table.where} has several columns of times: {table.listed(named)}. Name the one that orders the "
            f"readings, as in `window time={table.quoted(named[-1])}`, and write `drop {table.quoted(*named[:-1])}`"
        )
    return named[0] if named else None


def _holds_dates(table: Table, column: int) -> bool:
    cells = table.head(column)[:5]
    return not table.is_numeric(column) and len({*cells}) > 1 and None not in map(_seconds, cells)


def read_times(table: Table, column: int) -> Array:
    """As float64."""
    decimal = Numbers(table, [column]).decimal or "point"
    is_numeric = table.is_numeric(column)
    parse = (lambda cell: as_number(cell, decimal)) if is_numeric else _seconds

    def contents() -> Contents:
        for chunk in table.chunks():
            try:
                times = np.array(
                    [*map(float if is_numeric and decimal == "point" else parse, chunk.cells(column))], float
                )
            except ValueError:
                times = np.array([*map(parse, chunk.cells(column))], float)
            if not np.isfinite(times).all():
                raise _unreadable(chunk, int(np.isfinite(times).argmin()), column, table.names[column])
            yield "times", times

    return cached_arrays(table.key(("times", column, decimal)), contents)["times"]


def time_texts(table: Table, column: int) -> Callable[[Array], list[str]]:
    """A function that gives the times of some rows as they are written."""

    def contents() -> Contents:
        for chunk in table.chunks():
            yield "texts", np.array([*map(str.encode, chunk.cells(column))], f"S{_LONGEST}")

    texts = cached_arrays(table.key(("time texts", column)), contents)["texts"]
    return lambda rows: [each.decode(errors="replace") for each in texts[rows].tolist()]


def _seconds(cell: str) -> float | None:
    """A time with no zone counts as UTC, so that no change of the clocks makes a gap."""
    try:
        moment = datetime.fromisoformat(f"1970-01-01T{cell}" if cell[2:3] == ":" else cell.replace("/", "-"))
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _unreadable(chunk: Chunk, row: int, column: int, name: str) -> Error:
    cell = chunk.cells(column)[row]
    found = f"holds {cell[:_LONGEST]!r}" if cell else "is empty"
    return Error(
        f"{chunk.place(row)}: column {name} {found}. Times must all be numbers, or all be ISO dates such as "
        "2025-03-01 12:00:00.5"
    )

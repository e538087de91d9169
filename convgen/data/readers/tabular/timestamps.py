"""A log's columns of times: numbers in any unit, or dates and times of day, which become seconds."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.cache import Contents
from convgen.data.names import listed, words
from convgen.data.readers.tabular.cells import as_number
from convgen.data.readers.tabular.chunks import cached_arrays
from convgen.data.readers.tabular.dates import DAY, ends_in_year, is_date, is_moment, is_time_of_day, seconds_of
from convgen.data.readers.tabular.numbers import Numbers
from convgen.data.readers.tabular.table import ColumnIndex, Table
from convgen.data.schema import ModelSpec
from convgen.errors import Error
from convgen.runtime.engine import Array

_UNITS = "s|sec|secs|seconds|ms|millis|us|ns|utc"
_NAME = re.compile(
    rf"(time|time ?stamps?|date|date ?time|elapsed)( ({_UNITS}))?|t ({_UNITS})|seconds( elapsed)?|millis"
)
# These name times only in a column that rises, as `flight time` and `ms` may be readings.
_LOOSE_NAME = re.compile(r".*\b(time|times|timestamps?|elapsed|epoch?|uptime|millis|micros)\b.*|t|ts|ms|secs?")
_LONGEST = 40  # letters


def time_columns(table: Table, spec: ModelSpec) -> list[int]:
    """First the one that orders the readings: as stated, or else the finest. A trained model does without."""
    assert spec.window
    index, stated = ColumnIndex(table.names), spec.window.time
    if stated is not None and index.of(stated) is None and not spec.known:
        columns = listed(table.names, 12)
        raise Error(f"`time=` names the column {stated}, which {table.where} does not have. Its columns are {columns}")
    taken = index.among((*spec.drop, *spec.label, *(spec.features or spec.schema.feature_columns)))
    taken += index.among([] if spec.group is None else [spec.group])
    found = [at for at in range(len(table.names)) if at not in taken and _holds_times(table, at)]
    found.sort(key=lambda at: (not _is_readable(table, at), -len({*_first_texts(table, at)})))
    return [*dict.fromkeys(index.among([] if stated is None else [stated]) + found)]


def _holds_times(table: Table, column: int) -> bool:
    name = " ".join(words(table.names[column]))
    if _NAME.fullmatch(name):
        return True
    if table.is_numeric(column):
        return table.names[column] != "T" and bool(_LOOSE_NAME.fullmatch(name)) and table.rises(column)
    return _is_readable(table, column)


def _is_readable(table: Table, column: int) -> bool:
    return table.is_numeric(column) or all(map(is_moment, table.head(column)[:5]))


def _with_dates(table: Table, column: int) -> list[int]:
    """A column of times of day comes behind that of their dates, if there is one."""
    if not any(map(is_time_of_day, table.head(column)[:1])):
        return [column]
    return [*[at for at in range(len(table.names)) if any(map(is_date, table.head(at)[:1]))][:1], column]


def _first_texts(table: Table, column: int) -> list[str]:
    return [*map(" ".join, zip(*map(table.head, _with_dates(table, column)), strict=False))]


def read_times(table: Table, column: int) -> Array:
    """As float64."""
    if table.is_numeric(column):
        decimal = Numbers(table, [column]).decimal or "point"
        return _parsed(table, [column], partial(as_number, decimal=decimal), decimal)
    columns, first = _with_dates(table, column), _first_texts(table, column)[0]
    readings, errors = [], []
    for day_first in (True, False) if ends_in_year(first) else (False,):
        parse, variant = partial(seconds_of, day_first=day_first), f"dates {day_first=}"
        try:
            readings.append(_parsed(table, columns, parse, variant, wraps=is_time_of_day(first)))
        except _Unreadable as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.row)
    return min(readings, key=_longest_step)  # with days taken for months, time leaps at midnight or at New Year


def _longest_step(times: Array) -> float:
    pairs = zip(blocks(times[:-1]), blocks(times[1:]), strict=True)
    return max((float(np.abs(after - before).max(initial=0)) for before, after in pairs), default=0)


class _Unreadable(Error):
    row = 0


def _parsed(
    table: Table, columns: Sequence[int], parse: Callable[[str], float | None], variant: str, *, wraps: bool = False
) -> Array:
    """`variant` names `parse`. With `wraps`, a time that falls by over half a day is one of the next day."""

    def contents() -> Contents:
        done, latest = 0, 0.0
        for chunk in table.chunks():
            cells = [*map(" ".join, zip(*map(chunk.cells, columns), strict=True))]
            try:
                times = np.array([*map(float if variant == "point" else parse, cells)], float)
            except ValueError:
                times = np.array([*map(parse, cells)], float)
            if not np.isfinite(times).all():
                row = int(np.isfinite(times).argmin())
                found = f"holds {cells[row][:_LONGEST]!r}" if cells[row].strip() else "is empty"
                error = _Unreadable(
                    f"{chunk.place(row)}: column {table.listed(columns)} {found}. Times must all be numbers, or all "
                    "be dates such as 2025-03-01 12:00:00.5"
                )
                error.row = done + row
                raise error
            if wraps:
                times %= DAY
                times += DAY * (latest // DAY + np.cumsum(np.diff(times, prepend=latest % DAY) < -DAY / 2))
            done, latest = done + len(times), times[-1]
            yield "times", times

    return cached_arrays(table.key(("times", columns, variant)), contents)["times"]


def time_texts(table: Table, column: int) -> Callable[[Array], list[str]]:
    """A function that gives the times of some rows as they are written."""
    columns = _with_dates(table, column)

    def contents() -> Contents:
        for chunk in table.chunks():
            cells = map(" ".join, zip(*map(chunk.cells, columns), strict=True))
            yield "texts", np.array([*map(str.encode, cells)], f"S{_LONGEST}")

    texts = cached_arrays(table.key(("time texts", columns)), contents)["texts"]
    return lambda rows: [each.decode(errors="replace") for each in texts[rows].tolist()]

"""How a table was saved: its encoding, delimiter, titles and header."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice, pairwise, takewhile
from typing import TypeAlias

from convgen.data.listing import is_sample_file
from convgen.data.names import name_key, tidy
from convgen.data.readers.tabular.cells import (
    LABEL_NAMES,
    MISSING,
    column_key,
    is_missing,
    is_numeral,
    is_packed,
    is_unit,
    loose_number,
)
from convgen.data.readers.tabular.chunks import cached_json, chunks_of, csv_reader
from convgen.data.readers.tabular.formats import Encoding, TableSource, encoding_of
from convgen.data.schema import ModelSpec, Schema, is_named
from convgen.errors import Error

_DELIMITERS = ",;\t|"
_BLANK = "\x1a\0 " + _DELIMITERS
_HEAD_LINES = 100
_HEAD_LETTERS = 1 << 16
Row: TypeAlias = list[str]
_Counts: TypeAlias = Callable[[int], dict[str, int]]  # how often each text stands in a column of the whole table

_HEADER_WORDS = {*LABEL_NAMES, "id", "filename", "file", "path", "file name", "image", "image id", "image name", "img"}
_MOST_ROWS_OF_UNITS = 3
_LONG_AXIS = 6  # numbers: one sample in 360 has so many in order by chance
MANY_ROWS = 10  # fewer may show a pattern by chance


@dataclass(frozen=True)
class Dialect:
    encoding: Encoding
    delimiter: str  # a space stands for any run of blanks
    skip: int  # lines in front of the samples
    names: tuple[str, ...]  # with no header, the columns' numbers
    has_header: bool
    titles: list[str]  # with the rows of units under the header
    head: list[Row]  # the first samples


def dialect_of(source: TableSource, spec: ModelSpec) -> Dialect:
    fields = cached_json(([source], (spec.table, spec.known, _stated_names(spec))), lambda: _detected(source, spec))
    name, errors, rivals = fields["encoding"].values()
    return Dialect(**fields | {"encoding": Encoding(name, errors, tuple(rivals)), "names": tuple(fields["names"])})


def _stated_names(spec: ModelSpec) -> list[str]:
    return [name for name in (*spec.label, *spec.drop, *spec.features) if isinstance(name, str)]


def _detected(source: TableSource, spec: ModelSpec) -> Dialect:
    stated, known = spec.table, spec.schema
    encoding = Encoding(stated.encoding or "utf-8")
    if source.is_text and not stated.encoding:
        encoding = encoding_of(source.path, known.table.encoding, version=known.version)
    lines = _first_lines(source, encoding)
    delimiter = source.delimiter or stated.delimiter or _delimiter(source, lines, known.table.delimiter)
    reader = csv_reader((" ".join(line.split()) if delimiter == " " else line for line in lines), delimiter)
    rows = [(reader.line_num, row) for row in reader if "".join(row).strip(_BLANK)]  # each with its last line
    if not rows:
        raise Error(f"{source} holds no samples")
    width, expected = _width([row for _, row in rows]), [*known.columns, *_stated_names(spec)]
    words = _HEADER_WORDS | {name_key(name) for name in expected if name and not is_numeral(name)}
    start = 0 if source.header else _title_rows([row for _, row in rows], width, words)
    if start and width > 2 and len(rows[start - 1][1]) == width - 1 and _is_from_r(rows[start - 1 : start + 1], lines):
        start -= 1
        rows[start][1].insert(0, "")
    may_have_units = not source.header and stated.header is not False
    units = _unit_rows([row for _, row in rows[start:]], width, words) if may_have_units else 0
    below = [row[:width] for _, row in rows[start + 1 + units :] if len(row) >= width]
    first, line, skip = rows[start][1][:width], rows[start + units][0], rows[start - 1][0] if start else 0

    def counts_in(column: int) -> dict[str, int]:
        chunks = chunks_of(source, encoding, delimiter, width, skip)
        return Counter(tidy(cell) for chunk in chunks for cell in chunk.cells(column))

    has_header = source.header or stated.header
    if has_header is None:
        has_header = _is_header(first, below, known, words, counts_in)
    if has_header is None and (has_header := known.table.header) is None:
        raise Error(
            f"cannot tell whether line {line} of {source} is a header or a sample: {delimiter.join(first)[:60]!r}. "
            "Write `table header=true` or `table header=false` in the train section"
        )
    titles = [" ".join(filter(None, row)) for _, row in rows[:start] + rows[start + 1 : start + 1 + units]]
    names = tuple(map(str, range(width)))
    if not has_header:
        return Dialect(encoding, delimiter, skip, names, False, titles, [first] * (len(first) == width) + below)
    if len(rows) == start + 1:
        raise Error(f"{source} has a header, but no samples")
    names = _unique([tidy(first[0].lstrip("#")), *map(tidy, first[1:])]) + names[len(first) :]
    return Dialect(encoding, delimiter, line, names, True, titles, below)


def _first_lines(source: TableSource, encoding: Encoding) -> list[str]:
    lines, filled, letters = [], 0, 0
    for line in source.lines(encoding):
        lines.append(line)
        filled, letters = filled + bool(line.strip(_BLANK + "\n")), letters + len(line)
        if filled >= _HEAD_LINES or (letters > _HEAD_LETTERS and filled >= 12):
            break
    start = "".join(lines[:8]).lstrip()
    if start.startswith("PK\x03\x04") or "\0" in start.rstrip("\0"):
        raise Error(f"{source} is not text. Unpack an archive first, and give a workbook its own extension")
    if start.lower().startswith(("<!doctype", "<html")):
        raise Error(f"{source} is a web page, not a table: its download went wrong")
    return lines


def _delimiter(source: TableSource, lines: list[str], usual: str | None) -> str:
    lines = [line for line in lines if line.strip(_BLANK + "\n")]
    marks, last = {*_DELIMITERS, *(usual or "").strip()}, lines[-1] if lines else ""
    if not marks & {*last} and 2 * sum(map(is_numeral, last.split())) >= len(last.split()):
        marks.add(" ")  # only between numbers: names hold spaces too
        lines = [" ".join(line.split()) + "\n" for line in lines]
    present: list[str] = [mark for mark in marks if any(mark in line for line in lines)]
    if len(present) == 1 and all(present[0] in line for line in lines):
        return present[0]  # there is nothing to choose from, and the detector takes 0.1 s to import
    from clevercsv import Detector

    lines = lines[-max(3, _HEAD_LETTERS // (len(last) + 1)) :]
    text = "".join(lines).replace("\0", "")  # the detector fails on a NUL
    found = Detector().detect(text, sorted(marks), method="consistency") if lines else None
    if lines and found is None and not usual:
        raise Error(f"cannot tell what separates the columns of {source}. Name it, as in `table delimiter=semicolon`")
    return (found.delimiter if found else usual) or ","


def _width(rows: list[Row]) -> int:
    counts = Counter(map(len, rows))
    width = max(counts, key=lambda width: (counts[width], width))
    filled = (next((at for at in range(min(width, len(row)), 0, -1) if row[at - 1].strip()), 1) for row in rows)
    return max(filled)  # each line may end in a delimiter


def _unique(names: list[str]) -> tuple[str, ...]:
    repeats: dict[str, Iterator[int]] = defaultdict(count)
    return tuple(f"{name}.{number}" if (number := next(repeats[name])) else name for name in names)


def _title_rows(rows: list[Row], width: int, words: set[str]) -> int:
    """How many rows lie above the header or the first sample. A short row of numbers is no title, but a mistake."""
    start = 0
    while start < len(rows) - 1:
        row, filled = rows[start], [cell for cell in rows[start] if cell.strip()]
        alone = len(filled) == 1 < width and bool(row[0].strip())
        if len(row) >= width >= len(filled) and not alone:
            break
        if is_numeral(filled[0]) or is_sample_file(filled[0]) or 2 * sum(map(is_numeral, filled)) > len(filled):
            break
        start += 1
    # A title may have as many cells as the table, as a spreadsheet pads `Rate,100` to that. A header then follows it.
    for at in range(start + 1, len(rows) - 1):
        title, row = rows[at - 1], rows[at]
        is_note = _are_words(title[:1]) and sum(bool(cell.strip()) for cell in title) <= min(width - 1, width // 2 + 1)
        if _unit_rows(rows[at - 1 :], width, words):
            return at - 1
        if not (is_note or (_are_words(title) and words.isdisjoint(map(name_key, title)))):
            break
        below, telling = [each for each in rows[at + 1 :] if len(each) >= width], words if at == start + 1 else set()
        if len(row) >= width and _are_words(row) and _has_names(row[:width], below, telling):
            start = at
    return start


def _unit_rows(rows: list[Row], width: int, words: set[str]) -> int:
    """How many rows lie between a header, which comes first, and the samples: a logger's units, and what follows."""
    last = [row for row in rows[2:][-3:] if len(row) >= width]
    if not last or len(rows[0]) < width or not _are_words(rows[0]):
        return 0
    numeric = [at for at in range(width) if all(is_numeral(row[at]) for row in last)]

    def cells_of(row: Row) -> list[str]:
        return [cell for at in numeric if at < len(row) and (cell := row[at].strip()) not in ("", "-", "1")]

    names, units = cells_of(rows[0]), cells_of(rows[1])
    if 2 * len(names) <= len(numeric) or len({*names}) < len(names) or not _are_words(units):
        return 0
    if {*map(name_key, units)} <= words:  # a header that the model knows, or dashes for no units
        return int({*map(str.strip, rows[1])} - {""} == {"-"})
    is_header_or_sample = {*map(name_key, rows[1])} & (words | {*map(name_key, rows[2]), *MISSING}) - {""}
    is_repeated = len({*units}) < len(units) and not is_header_or_sample
    if not is_repeated and 2 * sum(map(is_unit, units)) <= len(units):
        return 0
    further = takewhile(lambda cells: _are_words(cells) and not all(map(is_missing, cells)), map(cells_of, rows[2:]))
    return 1 + len([*islice(further, _MOST_ROWS_OF_UNITS - 1)])


def _is_from_r(rows: list[tuple[int, Row]], lines: list[str]) -> bool:
    """Of a header and a sample. R starts each sample with its name in quotes, and has no cell for it in the header."""
    (_, names), (_, sample) = rows
    return _are_words(names) and not _are_words(sample) and all(lines[line - 1].startswith('"') for line, _ in rows)


def _is_header(first: Row, below: list[Row], known: Schema, words: set[str], counts_in: _Counts) -> bool | None:
    """Whether `first` is a header, or None if it may as well be a sample."""
    if len(first) > 1 and is_named(known.columns):
        cells = {*map(column_key, first)}
        trained, needed = ({*map(column_key, each)} for each in (known.columns, known.feature_columns or known.columns))
        if cells <= trained or needed <= cells:
            return True
    if _has_names(first, below, words):
        return True
    return known.version > 1 and len(below) > 1 and _is_numbered_header(first, below, known, counts_in)


def _are_words(cells: Row) -> bool:
    return not any(is_numeral(cell) or is_sample_file(cell) or is_packed(cell) for cell in cells)


def _has_names(first: Row, below: list[Row], words: set[str]) -> bool:
    if named := [at for at, cell in enumerate(first) if name_key(cell) in words]:
        return not any(row[at] == first[at] for at in named for row in below)  # a class may be called `target`
    if len(first) > 2 and [cell.strip() for cell in first if cell.strip()] == [*map(str, range(sum(map(bool, first))))]:
        return not below or not first[0] or len(first) > 4 or any("." in cell for cell in below[0])  # pandas' own
    votes = 0
    for at, cell in enumerate(first):
        cells = [row[at] for row in below[:3] if len(row) > at]
        for kind in (is_numeral, is_sample_file, is_packed):
            if cells and all(map(kind, cells)):
                votes += -1 if kind(cell) else 1
    return votes > 0 if below else _are_words(first)


def _is_numbered_header(first: Row, below: list[Row], known: Schema, counts_in: _Counts) -> bool | None:
    """A header such as `species,400,402` has words that come nowhere else, and numbers that form an axis."""
    numbered = [at for at, cell in enumerate(first) if is_numeral(cell)]
    worded = [at for at, cell in enumerate(first) if not is_numeral(cell) and not is_missing(cell)]
    classes = {*map(name_key, known.class_names)}
    for at in worded:
        cell = first[at]
        is_value = (
            is_sample_file(cell) or is_packed(cell) or loose_number(cell) is not None or name_key(cell) in classes
        )
        if is_value or any(row[at] == cell for row in below):
            return False
    rows = [[loose_number(row[at]) or 0.0 for at in numbered] for row in (first, *below)]
    is_axis = _is_axis(rows[0], rows[1:])
    if not worded:
        return is_axis and (len(numbered) < len(first) or None)  # with a blank corner, or else a sample may be a ramp
    if all(is_numeral(row[at]) for at in worded for row in below):
        return is_axis  # or else it is a sample with a bad cell, which reading it names
    counts = [counts_in(at) for at in worded]
    if any(each.get(tidy(first[at]), 0) > 1 for at, each in zip(worded, counts, strict=True)):
        return False
    is_only_single = any(sum(each.values()) > MANY_ROWS and [*each.values()].count(1) == 1 for each in counts)
    return is_axis or (None if is_only_single else False)


def _is_axis(values: list[float], samples: list[list[float]]) -> bool:
    """Numbers in order, where those of the samples seldom are, or lie elsewhere."""
    if not _is_monotonic(values):
        return False
    is_long, is_even = len(values) >= _LONG_AXIS, _is_even(values) and not any(map(_is_even, samples))
    if is_long and (is_even or sum(map(_is_monotonic, samples)) <= len(samples) // 10):
        return True
    return (is_even or len(samples) >= MANY_ROWS) and all(map(_stands_out, zip(values, *samples, strict=True)))


def _is_monotonic(values: list[float]) -> bool:
    return len(values) > 1 and (all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values)))


def _is_even(values: list[float]) -> bool:
    return len(values) > 2 and _is_monotonic(values) and len({round(b - a, 9) for a, b in pairwise(values)}) == 1


def _stands_out(column: tuple[float, ...]) -> bool:
    """Whether the first value lies further from the others than they spread."""
    least, most = min(column[1:]), max(column[1:])
    return not 2 * least - most <= column[0] <= 2 * most - least

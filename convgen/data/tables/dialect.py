"""How a table was saved: its encoding, delimiter, decimal mark, title and header, all told from its first lines."""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

from isal import igzip, igzip_lib

from convgen.data.listing import is_image
from convgen.data.names import loosely, tidy
from convgen.errors import Error

Row: TypeAlias = list[str]
Decimal: TypeAlias = Literal[".", ",", "either"]

LABEL_NAMES = ("label", "labels", "class", "classes", "target", "targets", "category", "tags", "class name")
_HEADER_WORDS = {*LABEL_NAMES, "id", "filename", "file", "path", "file name", "image", "image id", "image name", "img"}
# Each with what breaks a tie: beside tabs or semicolons, commas are decimal marks. csv.Sniffer is of no
# use here, as those, a title or a ragged row mislead it.
_DELIMITERS = {"\t": 0.003, ";": 0.002, ",": 0.001, "|": 0.0}
_BLANK = "\x1a\0 " + "".join(_DELIMITERS)
_HEAD_LINES = 100
_HEAD_LETTERS = 1 << 16
_LONGEST_LINE = 1 << 26
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_COMMA_NUMBER = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_NUMERAL = re.compile(r"[+\-\N{MINUS SIGN}]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")


def _as_windows_text(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Excel's plain CSV is Windows-1252. A detector sees only a file's start, which is often all digits, and tells nothing.
codecs.register_error("convgen-windows", _as_windows_text)


@contextmanager
def opened(path: Path) -> Iterator[TextIOWrapper]:
    try:
        with (igzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            stream: Any = file
            yield TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "convgen-windows")
    except (OSError, EOFError, igzip_lib.IsalError) as error:  # type: ignore[misc]
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def as_number(cell: str, decimal: Decimal) -> float | None:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if "_" in text or (decimal == "," and "." in text):
        return None
    try:
        return float(text if decimal == "." else text.replace(",", "."))
    except ValueError:
        return _TRUTHS.get(text.lower())


def is_numeral(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell.strip()))


def split(lines: IO[str] | Iterator[str], delimiter: str) -> Any:
    """A `csv.reader`."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))  # one cell may hold a whole image
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # a space stands for any run of blanks
    decimal: Decimal
    skip: int  # lines in front of the samples
    names: tuple[str, ...]  # with no header, the columns' numbers
    has_header: bool
    head: tuple[Row, ...]  # the first samples


def dialect_of(path: Path, known_names: tuple[str, ...] = ()) -> Dialect:
    lines = _first_lines(path)
    delimiter, rows = _best_split(lines)
    if not rows:
        raise Error(f"{path} holds no samples")
    width = _usual_width(rows)
    while width > 1 and not any(cell.strip() for _, row in rows for cell in row[width - 1 : width]):
        width -= 1  # each line ends in a delimiter
    known = _HEADER_WORDS | {loosely(name) for name in known_names if name and not is_numeral(name)}
    start = _past_title([row for _, row in rows], width, known)
    (line, first), below = rows[start], [row[:width] for _, row in rows[start + 1 :] if len(row) >= width]
    is_known = width > 1 and is_named(known_names) and {*map(tidy, first[:width])} <= {*known_names}  # as numbers, too
    if has_header := is_known or _is_header(first[:width], below, known):
        if len(rows) == start + 1:
            raise Error(f"{path} has a header, but no samples")
        names = _unique([tidy(first[0].lstrip("#")), *map(tidy, first[1:width])])
        names += tuple(map(str, range(len(names), width)))
        skip, head = line, below
    else:
        names, skip, head = tuple(map(str, range(width))), rows[start - 1][0] if start else 0, [first[:width], *below]
    return Dialect(
        delimiter, _decimal(head, delimiter), skip, names, has_header, tuple(r for r in head if len(r) == width)
    )


def is_named(columns: tuple[str, ...]) -> bool:
    """Whether these are a header's names, and not the numbers that stand in for one."""
    return columns != tuple(map(str, range(len(columns))))


def _first_lines(path: Path) -> list[str]:
    lines, letters = [], 0
    with opened(path) as text:
        for line in islice(iter(lambda: text.readline(_LONGEST_LINE), ""), _HEAD_LINES):
            lines.append(line)
            if (letters := letters + len(line)) > _HEAD_LETTERS and len(lines) >= 8:
                break
    start = "".join(lines[:8]).lstrip()
    if start.startswith("PK\x03\x04") or "\0" in start.rstrip("\0"):
        raise Error(f"{path} is not text. Unpack an archive first, and save a workbook as CSV")
    if start.lower().startswith(("<!doctype", "<html")):
        raise Error(f"{path} is a web page, not a table: its download went wrong")
    return lines


def _usual_width(rows: list[tuple[int, Row]]) -> int:
    counts = Counter(len(row) for _, row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _best_split(lines: list[str]) -> tuple[str, list[tuple[int, Row]]]:
    """The delimiter that gives most rows one width, and the rows that are not empty, each with its last line."""

    def rows_by(delimiter: str) -> list[tuple[int, Row]]:
        reader = split((" ".join(line.split()) if delimiter == " " else line for line in lines), delimiter)
        return [(reader.line_num, row) for row in reader if "".join(row).strip(_BLANK)]

    def agreement(rows: list[tuple[int, Row]]) -> float:
        width = _usual_width(rows) if rows else 0
        return sum(len(row) == width for _, row in rows) / len(rows) if width > 1 else 0

    splits = {each: rows_by(each) for each in _DELIMITERS if any(each in line for line in lines)}
    if scores := {each: share + _DELIMITERS[each] for each in splits if (share := agreement(splits[each]))}:
        best = max(scores, key=scores.__getitem__)
        return best, splits[best]
    spaced = rows_by(" ")
    if agreement(spaced) and 2 * sum(map(is_numeral, spaced[-1][1])) >= len(spaced[-1][1]):
        return " ", spaced
    return ",", rows_by(",")


def _past_title(rows: list[Row], width: int, known: set[str]) -> int:
    """The place of the header or the first sample. A short row of numbers is no title, but a mistake."""
    start = 0
    while start < len(rows) - 1:
        row, filled = rows[start], [cell for cell in rows[start] if cell.strip()]
        alone = len(filled) == 1 < width and bool(row[0].strip())
        if len(row) >= width >= len(filled) and not alone:
            break
        if is_numeral(filled[0]) or is_image(filled[0]) or 2 * sum(map(is_numeral, filled)) > len(filled):
            break
        start += 1
    # A title may have as many cells as the table. A header then follows it.
    while start + 2 < len(rows) and len(rows[start + 1]) >= width and _are_words(rows[start] + rows[start + 1]):
        below = [row for row in rows[start + 2 :] if len(row) >= width]
        if known & {*map(loosely, rows[start])} or not _is_header(rows[start + 1][:width], below, known):
            break
        start += 1
    return start


def _are_words(cells: Row) -> bool:
    return not any(is_numeral(cell) or is_image(cell) or _is_packed(cell) for cell in cells)


def _is_header(first: Row, below: list[Row], known: set[str]) -> bool:
    if any(loosely(cell) in known for cell in first):
        # A class may be called `target`, and then it comes again.
        return not any(row[at] == cell for at, cell in enumerate(first) if loosely(cell) in known for row in below)
    if len(first) > 2 and [cell.strip() for cell in first if cell.strip()] == [*map(str, range(sum(map(bool, first))))]:
        return not below or not first[0] or len(first) > 4 or any("." in cell for cell in below[0])  # pandas' own
    votes = 0
    for at, cell in enumerate(first):
        cells = [row[at] for row in below[:3] if len(row) > at]
        for kind in (is_numeral, is_image, _is_packed):
            if cells and all(map(kind, cells)):
                votes += -1 if kind(cell) else 1
    return votes > 0 if below else _are_words(first)


def _is_packed(cell: str) -> bool:
    pieces = cell[:100].strip("[] ").split()
    return len(pieces) > 1 and is_numeral(pieces[0]) and is_numeral(pieces[1])


def _unique(names: list[str]) -> tuple[str, ...]:
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        unique.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return tuple(unique)


def _decimal(head: list[Row], delimiter: str) -> Decimal:
    """1,234 alone tells nothing, unless semicolons show that the comma is taken."""
    cells = {cell.strip() for row in head for cell in row if ("," in cell or "." in cell) and len(cell) < 40}
    commas = [cell for cell in cells if _COMMA_NUMBER.fullmatch(cell)]
    points = any("," not in cell and is_numeral(cell) for cell in cells)
    if any(not _THOUSANDS.fullmatch(cell) for cell in commas) or (commas and delimiter == ";" and not points):
        return ","
    return "either" if delimiter == ";" and not points else "."

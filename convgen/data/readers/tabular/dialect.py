"""How a table was saved: its encoding, delimiter, titles and header."""

from collections import Counter
from dataclasses import dataclass

from convgen.data.model_spec import ModelSpec
from convgen.data.names import tidy
from convgen.data.readers.tabular.cells import is_numeral
from convgen.data.readers.tabular.chunks import cached_json, chunks_of, csv_reader
from convgen.data.readers.tabular.encoding import Encoding, encoding_of
from convgen.data.readers.tabular.formats import TableSource
from convgen.data.readers.tabular.header import Row, header_words, is_header, title_rows
from convgen.errors import Error

_DELIMITERS = ",;\t|"
_BLANK = "\x1a\0 " + _DELIMITERS
_HEAD_LINES = 100
_HEAD_LETTERS = 1 << 16


@dataclass(frozen=True)
class Dialect:
    encoding: Encoding
    delimiter: str  # a space stands for any run of blanks
    skip: int  # lines in front of the samples
    names: tuple[str, ...]  # with no header, the columns' numbers
    has_header: bool
    titles: list[str]
    head: list[Row]  # the first samples


def dialect_of(source: TableSource, spec: ModelSpec) -> Dialect:
    fields = cached_json([source], (spec.table, spec.known, _stated_names(spec)), lambda: _detected(source, spec))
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
    width, words = _width([row for _, row in rows]), header_words([*known.columns, *_stated_names(spec)])
    start = 0 if source.header else title_rows([row for _, row in rows], width, words)
    (line, first), below = rows[start], [row[:width] for _, row in rows[start + 1 :] if len(row) >= width]
    first, skip = first[:width], rows[start - 1][0] if start else 0

    def count(column: int) -> dict[str, int]:
        chunks = chunks_of(source, encoding, delimiter, width, skip)
        return Counter(tidy(cell) for chunk in chunks for cell in chunk.cells(column))

    has_header = source.header or stated.header
    if has_header is None:
        has_header = is_header(first, below, known, words, count)
    if has_header is None and (has_header := known.table.header) is None:
        raise Error(
            f"cannot tell whether line {line} of {source} is a header or a sample: {delimiter.join(first)[:60]!r}. "
            "Write `table header=true` or `table header=false` in the train section"
        )
    titles = [" ".join(filter(None, row)) for _, row in rows[:start]]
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
    found = Detector().detect("".join(lines), sorted(marks), method="consistency") if lines else None
    if lines and found is None and not usual:
        raise Error(f"cannot tell what separates the columns of {source}. Name it, as in `table delimiter=semicolon`")
    return (found.delimiter if found else usual) or ","


def _width(rows: list[Row]) -> int:
    counts = Counter(map(len, rows))
    width = max(counts, key=lambda width: (counts[width], width))
    filled = (next((at for at in range(min(width, len(row)), 0, -1) if row[at - 1].strip()), 1) for row in rows)
    return max(filled)  # each line may end in a delimiter


def _unique(names: list[str]) -> tuple[str, ...]:
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        unique.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return tuple(unique)

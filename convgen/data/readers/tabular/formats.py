"""The files that hold tables. Each gives its table as lines of text, so that all formats are read by the same rules."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from io import TextIOWrapper
from itertools import filterfalse
from pathlib import Path
from typing import Any

from isal import igzip, igzip_lib

from convgen.data.names import listed
from convgen.data.readers.errors import import_extra
from convgen.errors import Error, as_error, reported_as

# Windows' code pages, which spreadsheets save in.
_CODE_PAGES = (*(f"cp{number}" for number in (1252, 1250, 1251, *range(1253, 1258), 874, 932, 949, 950)), "gb18030")
_GZIP_ERROR: Any = igzip_lib.IsalError  # its stub declares an instance
_BLOCK = 1 << 16
_CELL_END = re.compile(rb'[\r\n\t,;"]')
_MANY_WORDS = 10  # with fewer, the detector's first choice needs a wider lead over the next
_LEAST_LEAD = 0.8  # the next reading's confidence as a share of the first's
CSV_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*CSV_SUFFIXES, ".parquet", ".ts", *WORKBOOK_SUFFIXES)  # of one table in several formats, the first is read
OTHER_SUFFIXES = (".txt", ".data", ".dat", ".tab")  # tables only where they are named
_BATCH_CELLS = 1 << 18


def _as_windows_text(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("convgen-version-1", _as_windows_text)


@dataclass(frozen=True)
class Encoding:
    name: str
    errors: str = "strict"
    rivals: tuple[str, ...] = ()  # where the bytes do not tell: encodings that fit, each with a word as it reads it

    def check(self, path: object) -> None:
        """Refuses an unclear encoding. Call it only where the text matters, as class names do."""
        if self.rivals:
            raise Error(
                f"cannot tell the encoding of {path}: {', '.join(self.rivals)}. Save it as UTF-8, or write the right "
                f"one in the train section, as in `table encoding={self.rivals[0].split()[0]}`"
            )


@contextmanager
def _binary(path: Path) -> Iterator[Any]:
    open_file: Any = igzip.open if path.suffix.lower() == ".gz" else open
    with reported_as(f"cannot read {path}", EOFError, _GZIP_ERROR), open_file(path, "rb") as file:
        yield file


@contextmanager
def opened(path: Path, encoding: Encoding | None = None) -> Iterator[TextIOWrapper]:
    if encoding is None:
        (encoding := encoding_of(path)).check(path)
    hint = "Save it as UTF-8, or name its encoding, as in `table encoding=cp1252`"
    with _binary(path) as file, as_error(lambda _: f"{path} is not all {encoding.name} text. {hint}", UnicodeError):
        yield TextIOWrapper(file, "utf-8-sig" if encoding.name == "utf-8" else encoding.name, encoding.errors)


def encoding_of(path: Path, usual: str | None = None, *, version: int = 2) -> Encoding:
    """`usual` is that of the training data."""
    sample = _non_ascii_cells(path)
    is_wide = b"\0" in sample
    if version == 1 and not is_wide:
        return Encoding("utf-8", "convgen-version-1")
    if is_wide and (line := sample.partition(b"\0")[0].count(b"\n")) > 2:  # UTF-16 and binary files have one sooner
        raise Error(f"{path}:{line + 1}: this line has a zero byte, as a logger leaves when it loses power. Remove it")
    for name in () if is_wide else ("utf-8", usual if usual and not usual.startswith("utf") else "utf-8"):
        if _decoded(sample, name) is not None:  # no other text is valid UTF-8 by chance
            return Encoding(name)
    from chardet import detect_all

    allowed = None if is_wide else _CODE_PAGES
    found = detect_all(sample, True, include_encodings=allowed, compat_names=False, no_match_encoding=None)
    scores = {codecs.lookup(each["encoding"]).name: each["confidence"] for each in found if each["encoding"]}
    if is_wide and scores:
        return Encoding(next(iter(scores)))
    scores = scores or dict.fromkeys(allowed or (), 0)
    least = max(scores.values(), default=0) * min(_LEAST_LEAD, len(sample.split()) / _MANY_WORDS)
    texts = {name: text for name, score in scores.items() if score >= least and (text := _decoded(sample, name))}
    if not texts:
        raise Error(f"{path} is not text. Unpack an archive first, and give a workbook its own extension")
    if len({*texts.values()}) == 1:
        return Encoding("cp1252" if "cp1252" in texts else next(iter(texts)))
    rivals = tuple(f"{name} gives {text.splitlines()[0][:30]!r}" for name, text in texts.items())
    return Encoding(next(iter(texts)), rivals=rivals)


def _decoded(content: bytes, encoding: str) -> str | None:
    with suppress(UnicodeError):
        return content.decode(encoding)
    return None


def _non_ascii_cells(path: Path) -> bytes:
    """A sample to detect the encoding from. It spans the file, whose start is often digits alone."""
    cells: dict[bytes, None] = {}
    with _binary(path) as file:
        block = file.read(_BLOCK)
        if b"\0" in block.rstrip(b"\0"):  # UTF-16 cannot be cut at a byte
            return bytes(block)
        while block and sum(map(len, cells)) < _BLOCK:
            block += file.readline(_BLOCK << 4)
            if not block.isascii():
                cells |= dict.fromkeys(filterfalse(bytes.isascii, _CELL_END.split(block.replace(b"\0", b""))))
            block = file.read(_BLOCK)
    return b"\n".join(cells)


@dataclass(frozen=True)
class TableSource:
    """A file, or one sheet of a workbook."""

    path: Path
    lines: Callable[[Encoding], Iterator[str]]
    is_text: bool = True  # it has an encoding
    delimiter: str | None = None  # these two where the format settles them
    header: bool | None = None
    sheet: str | None = None
    is_one_of_several: bool = False  # sheets in its workbook
    first_line: int = 1  # its number in messages

    def __str__(self) -> str:
        return f"{self.path}[{self.sheet}]" if self.is_one_of_several else str(self.path)


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES + OTHER_SUFFIXES)


def table_name(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def sources_in(path: Path) -> list[TableSource]:
    """A workbook gives its sheets that are not empty."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return [TableSource(path, partial(_parquet_lines, path), False, ",", True, first_line=0)]
    if suffix == ".ts":
        return [TableSource(path, partial(_series_lines, path), True, ",", True)]
    if suffix not in WORKBOOK_SUFFIXES:
        return [TableSource(path, partial(_text_lines, path))]
    with _library("python_calamine", path) as calamine, calamine.load_workbook(path) as book:
        names = [each.name for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        sheets = [each for name in names if (each := book.get_sheet_by_name(name, load_merged_cells=False)).height]
    if not sheets:
        raise Error(f"{path} holds no samples")
    return [TableSource(path, _sheet_reader(each), False, "\t", None, each.name, len(sheets) > 1) for each in sheets]


@contextmanager
def _library(name: str, path: Path) -> Iterator[Any]:
    module = import_extra(name, "tables", f"reading {path}")
    with reported_as(f"cannot read {path}", Exception):  # each library has errors of its own for a damaged file
        yield module


def _text_lines(path: Path, encoding: Encoding) -> Iterator[str]:
    with opened(path, encoding) as text:
        yield from text


def _sheet_reader(sheet: Any) -> Callable[[Encoding], Iterator[str]]:
    rows = cache(lambda: sheet.to_python(skip_empty_area=False))
    return lambda _: _written(([*map(_cell_text, row)] for row in rows()), "\t")


def _cell_text(value: object) -> str:
    if not isinstance(value, float):
        return str(value).replace("\n", " ")
    text = repr(value).removesuffix(".0")
    return f"{text}0" if text[-4:-3] == "." and text[-3:].isdigit() else text  # 1.125 could pass for thousands


def _written(rows: Iterable[list[str]], delimiter: str) -> Iterator[str]:
    for row in rows:
        csv.writer(line := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerow(row)
        yield line.getvalue()


def _parquet_lines(path: Path, _: Encoding) -> Iterator[str]:
    with _library("pyarrow.parquet", path) as parquet, parquet.ParquetFile(path) as file:
        arrow, writer = import_module("pyarrow"), import_module("pyarrow.csv")
        names = file.schema_arrow.names
        yield from _written([names], ",")
        for batch in file.iter_batches(max(1, min(1024, _BATCH_CELLS // len(names))), use_threads=False):
            plain = arrow.table([_writable(arrow, column) for column in batch.columns], names)
            writer.write_csv(plain, text := io.BytesIO(), writer.WriteOptions(include_header=False))
            yield from io.StringIO(text.getvalue().decode(), newline=None)


def _writable(arrow: Any, column: Any) -> Any:
    """A list becomes one cell. What has no text, such as a picture's bytes, gives its type."""
    kind, types = column.type, arrow.types
    if not (types.is_nested(kind) or types.is_binary(kind) or types.is_large_binary(kind)):
        return column
    item = getattr(kind, "value_type", None)
    if item is None or types.is_nested(item):
        return arrow.repeat(f"<{kind}>", len(column))
    separator = " " if types.is_integer(item) or types.is_floating(item) else "|"
    return import_module("pyarrow.compute").binary_join(column.cast(arrow.list_(arrow.string())), separator)


def _series_lines(path: Path, encoding: Encoding) -> Iterator[str]:
    """The .ts format of the UEA and UCR archives: `@` tags, then `1,2,3:4,5,6:label` for each sample."""
    lines, label, lengths = enumerate(_text_lines(path, encoding), 1), [], None
    for _, line in lines:
        tag = line.lower().split()[:2]
        if tag == ["@data"]:
            break
        if tag == ["@timestamps", "true"]:
            raise Error(f"{path} has time stamps. Resample its series to even steps")
        if tag in (["@classlabel", "true"], ["@targetlabel", "true"]):
            label = [tag[0][1:].removesuffix("label")]
        yield "\n"
    else:
        raise Error(f"{path} has no @data line, so it is no file of time series")
    for number, line in lines:
        if not line.strip() or line.startswith(("#", "%")):
            yield "\n"
            continue
        channels = line.strip().split(":")
        found = [channel.count(",") + 1 for channel in channels[: len(channels) - len(label)]]
        if lengths is None:
            lengths = found[:1] * len(found)
            steps = [f"dim{channel}_t{step}" for channel, length in enumerate(lengths) for step in range(length)]
            yield ",".join(steps + label) + "\n"  # in the place of the @data line
        if found != lengths or not found:
            raise Error(
                f"{path}:{number}: this sample's series have {listed([*map(str, found)])} steps, and the first has "
                f"{listed([*map(str, lengths)])}. Pad or resample them to one length"
            )
        yield ",".join(channels) + "\n"

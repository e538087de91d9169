"""Turns a file's bytes into text."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import TextIOWrapper
from itertools import filterfalse
from pathlib import Path
from typing import Any

from isal import igzip, igzip_lib

from convgen.errors import Error

# Windows' code pages, which spreadsheets save in.
_CODE_PAGES = (*(f"cp{number}" for number in (1252, 1250, 1251, *range(1253, 1258), 874, 932, 949, 950)), "gb18030")
_BLOCK = 1 << 16
_CELL_END = re.compile(rb'[\r\n\t,;"]')
_MANY_WORDS = 10  # with fewer, the detector's first choice needs a wider lead over the next
_LEAST_LEAD = 0.8  # the next reading's confidence as a share of the first's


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
    try:
        with (igzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, igzip_lib.IsalError) as error:  # type: ignore[misc]
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def opened(path: Path, encoding: Encoding | None = None) -> Iterator[TextIOWrapper]:
    if encoding is None:
        (encoding := encoding_of(path)).check(path)
    with _binary(path) as file:
        try:
            yield TextIOWrapper(file, "utf-8-sig" if encoding.name == "utf-8" else encoding.name, encoding.errors)
        except UnicodeError as error:
            hint = "Save it as UTF-8, or name its encoding, as in `table encoding=cp1252`"
            raise Error(f"{path} is not all {encoding.name} text. {hint}") from error


def encoding_of(path: Path, usual: str | None = None, *, version: int = 2) -> Encoding:
    """`usual` is that of the training data."""
    sample = _non_ascii_cells(path)
    is_wide = b"\0" in sample
    if version == 1 and not is_wide:
        return Encoding("utf-8", "convgen-version-1")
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
    """From all of the file: its start is often digits alone, which tell nothing."""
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

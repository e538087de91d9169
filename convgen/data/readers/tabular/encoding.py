"""Turns a file's bytes into text."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from isal import igzip, igzip_lib

from convgen.errors import Error

# What spreadsheets save in: Unicode, and Windows' code pages.
_UNICODE = ("utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be")
_CODE_PAGES = (*(f"cp{number}" for number in (1252, 1250, 1251, *range(1253, 1258), 874, 932, 949, 950)), "gb18030")
_BLOCK = 1 << 16
_CELL_END = re.compile(rb'[\r\n\t,;"]')
_MARGIN = 0.1  # of the detector's measure of disorder
# What Western text does not have: a symbol in front of a letter, or a run of characters that are not ASCII.
_MANGLED = re.compile(r"(?m)[£-©¬-¯±-³¶¸¹¼-¾][^\W\d_]|Ã[\xa0-¿]|[^\0-~]{3}|^[^\0-~]{2}$")  # noqa: RUF001


def _as_windows_text(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("convgen-version-1", _as_windows_text)


@dataclass(frozen=True)
class Encoding:
    name: str
    errors: str = "strict"
    rivals: tuple[str, ...] = ()  # where the bytes do not tell: encodings that fit, each with a word as it reads it

    def check(self, path: object) -> None:
        """For when the text matters, as class names do and a column that is left out does not."""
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
    from charset_normalizer import from_bytes

    sample = _telling_bytes(path)
    is_wide = b"\0" in sample
    if version == 1 and not is_wide:
        return Encoding("utf-8", "convgen-version-1")
    usual = None if usual and usual.startswith("utf") else usual
    names = [*_UNICODE] if is_wide else ["utf_8", *([usual] if usual else []), *_CODE_PAGES]
    matches = from_bytes(sample, cp_isolation=names, threshold=100, preemptive_behaviour=False, enable_fallback=False)
    fits = {codecs.lookup(name).name: match for match in matches for name in match.could_be_from_charset}
    if not fits:
        raise Error(f"{path} is not text. Unpack an archive first, and give a workbook its own extension")
    if is_wide:
        return Encoding(codecs.lookup(matches[0].encoding).name)
    if certain := [name for name in ("utf-8", usual) if name in fits]:  # no other text is valid UTF-8 by chance
        return Encoding(certain[0])
    # On a few words the detector often errs, so its choice stands only where no other reading comes near it.
    if "cp1252" in fits and not _MANGLED.search(str(fits["cp1252"])):
        return Encoding("cp1252")
    near = [name for name in _CODE_PAGES if name in fits and fits[name].chaos <= matches[0].chaos + _MARGIN]
    words = {name: str(fits[name]).splitlines()[0][:30] for name in sorted(near, key=lambda name: fits[name].chaos)}
    rivals = tuple(f"{name} gives {word!r}" for name, word in words.items())
    is_clear = len({str(fits[name]) for name in near}) == 1 and "cp1252" not in near
    return Encoding(next(iter(words)), rivals=() if is_clear else rivals)


def _telling_bytes(path: Path) -> bytes:
    """The cells that are not ASCII, from all of the file: its start is often digits alone, which tell nothing."""
    cells: dict[bytes, None] = {}
    with _binary(path) as file:
        block = file.read(_BLOCK)
        if b"\0" in block.rstrip(b"\0"):  # UTF-16 cannot be cut at a byte
            return bytes(block)
        while block and sum(map(len, cells)) < _BLOCK:
            block += file.readline(_BLOCK << 4)
            if not block.isascii():
                cells |= dict.fromkeys(
                    cell for cell in _CELL_END.split(block.replace(b"\0", b"")) if not cell.isascii()
                )
            block = file.read(_BLOCK)
    return b"\n".join(cells)

"""Replaces generated files without losing edits, which checksums reveal.

A build folder's manifest records its files' checksums. An exported file travels alone, so it embeds its own.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

from convgen.errors import Error
from convgen.util.files import set_aside, write_atomically

_MARK, _DIGITS = b"convgen digest: ", 32
BLANK_CHECKSUM = _MARK.decode() + "0" * _DIGITS


def checksum(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def has_checksum(recorded: str | None, content: bytes) -> bool:
    return checksum(content) == recorded


def replace_generated(path: Path, content: bytes, is_generated: Callable[[bytes], bool]) -> Path | None:
    """An edited file at `path` is first renamed, and its new path returned."""
    try:
        old = path.read_bytes() if path.is_file() else b""
        if old == content:
            return None  # so `make` has nothing to do
        backup = set_aside(path) if old and not is_generated(old) else None
    except OSError as error:
        raise Error(f"cannot replace {path}: {error.strerror}") from error
    try:
        write_atomically(path, content)
    finally:
        if backup and not path.exists():
            backup.rename(path)
    return backup


def write_with_checksum(path: Path, content: bytes) -> Path | None:
    """`replace_generated` for content that has a `BLANK_CHECKSUM`, which is filled in."""
    return replace_generated(path, _filled_in(content), is_unedited)


def is_unedited(content: bytes) -> bool:
    """Whether it is what `write_with_checksum` wrote."""
    return _MARK in content and content == _filled_in(content)


def _filled_in(content: bytes) -> bytes:
    """The checksum covers all bytes but its own."""
    start = content.rindex(_MARK) + len(_MARK)
    before, after = memoryview(content)[:start], content[start + _DIGITS :]
    return b"".join([before, checksum(before, after)[:_DIGITS].encode(), after])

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


def replace_generated(path: Path, content: bytes | bytearray, is_generated: Callable[[bytes], bool]) -> Path | None:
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


def write_with_checksum(path: Path, *parts: bytes) -> Path | None:
    """`replace_generated` for the joined parts. They have a `BLANK_CHECKSUM`, which is filled in."""
    content = bytearray().join(parts)
    place, digits = _own_checksum(content)
    content[place] = digits
    return replace_generated(path, content, is_unedited)


def is_unedited(content: bytes) -> bool:
    """Whether it is what `write_with_checksum` wrote."""
    if _MARK not in content:
        return False
    place, digits = _own_checksum(content)
    return content[place] == digits


def _own_checksum(content: bytes | bytearray) -> tuple[slice, bytes]:
    """Where it belongs, and its digits. It covers all bytes but its own."""
    start, view = content.rindex(_MARK) + len(_MARK), memoryview(content)
    return slice(start, start + _DIGITS), checksum(view[:start], view[start + _DIGITS :])[:_DIGITS].encode()

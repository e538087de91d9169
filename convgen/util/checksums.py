"""Exported files carry a digest of themselves, so that a later export can tell which of them the user has changed."""

import hashlib
from pathlib import Path

from convgen.errors import Error
from convgen.util.files import set_aside, write_atomically

_MARK, _DIGITS = b"convgen digest: ", 32
BLANK_CHECKSUM = _MARK.decode() + "0" * _DIGITS


def write_with_checksum(path: Path, content: bytes) -> Path | None:
    """Fills in the content's `BLANK_CHECKSUM`. A file in the way is kept unless its seal holds: gives its new name."""
    content, backup = _sealed(content), None
    try:
        old = path.read_bytes() if path.is_file() else b""
        if old == content:
            return None  # so `make` has nothing to do
        if old and not (_MARK in old and old == _sealed(old)):
            backup = set_aside(path)
    except OSError as error:
        raise Error(f"cannot replace {path}: {error.strerror}") from error
    try:
        write_atomically(path, content)
    finally:
        if backup and not path.exists():
            backup.rename(path)
    return backup


def _sealed(content: bytes) -> bytes:
    """The digest is of all bytes but its own."""
    start = content.rindex(_MARK) + len(_MARK)
    before, after = memoryview(content)[:start], content[start + _DIGITS :]
    digest = hashlib.sha256(before)
    digest.update(after)
    return b"".join([before, digest.hexdigest()[:_DIGITS].encode(), after])

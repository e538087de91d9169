"""Writes files wholly or not at all, and reads the fields that convgen has stored."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from convgen.errors import Error


@contextmanager
def scratch_folder(parent: Path, prefix: str = "tmp") -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not removed when a child that another thread forked exits."""
    folder = Path(mkdtemp(dir=parent, prefix=prefix))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """A file to write, which then becomes `path`. After a crash or with a full disk, `path` has its old content."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise Error(f"cannot write {path}: it is a device or a pipe. Give a file's name")
        path.parent.mkdir(parents=True, exist_ok=True)
        target = path.resolve()
        with scratch_folder(target.parent, ".writing-") as scratch:
            draft = Path(scratch, "draft")
            yield draft
            with draft.open("ab") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_output(path) as draft:
        draft.write_bytes(content)


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Without `wait`, a folder that is in use raises `TimeoutError`. However the process ends, the lock is freed."""
    from filelock import FileLock

    path = folder / ".lock"
    with FileLock(path, blocking=wait):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)  # while it is held: filelock passes over a file that has been removed


def numbered(parent: Path, name: str) -> Iterator[Path]:
    """NAME, NAME-2, NAME-3 and so on."""
    return (parent / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))


def set_aside(path: Path) -> Path:
    """Renames it to the first free one of NAME.1.bak, NAME.2.bak and so on."""
    backups = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    return path.rename(next(backup for backup in backups if not os.path.lexists(backup)))


@contextmanager
def stored_fields(note: str | bytes | None, path: Path, newest: int) -> Iterator[dict[str, Any]]:
    """A note's JSON object. A field that is then found missing, or of the wrong type, makes it damaged."""
    try:
        fields = json.loads(note or "")
        if fields["version"] > newest:
            raise Error(f"{path} has format version {fields['version']}, from a newer convgen. Upgrade to read it")
        yield fields
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"the description in {path} is damaged") from error

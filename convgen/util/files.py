"""Atomic writes, folder locks and backups."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from convgen.errors import Error
from convgen.util.system import replace_file, sync_file

DRAFT_PREFIX = ".writing-"


@contextmanager
def scratch_folder(parent: Path, prefix: str = "tmp") -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not removed when a child that another thread forked exits."""
    folder = Path(mkdtemp(dir=parent, prefix=prefix))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """A temporary path to write, which then replaces `path`. After a crash or a full disk, `path` has its old content.

    A process that is killed leaves a folder beside it, named `DRAFT_PREFIX`, then the start of the file's name.
    """
    with scratch_folder(path.parent, DRAFT_PREFIX + path.name[:32]) as scratch:
        yield (draft := scratch / "draft")
        with draft.open("ab") as file:
            sync_file(file.fileno())
        replace_file(draft, path)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """`atomic_file` for a path that the user gave: it makes folders, follows links, and reports failure as `Error`."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise Error(f"cannot write {path}: it is a device or a pipe. Give a file's name")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path.resolve()) as draft:
            yield draft
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error


def write_atomically(path: Path, content: bytes | bytearray) -> None:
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
            with suppress(PermissionError):  # on Windows, where filelock removes it after the release
                path.unlink(missing_ok=True)  # safe while locked: filelock retries on a removed file


def numbered(parent: Path, name: str) -> Iterator[Path]:
    """NAME, NAME-2, NAME-3 and so on."""
    return (parent / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))


def set_aside(path: Path) -> Path:
    """Renames it to the first free one of NAME.1.bak, NAME.2.bak and so on."""
    backups = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    return path.rename(next(backup for backup in backups if not os.path.lexists(backup)))

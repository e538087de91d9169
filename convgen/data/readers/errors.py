"""Errors that readers share: for images that cannot be used, damaged files, and a library that is not installed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from convgen.errors import Error, as_error

Item = TypeVar("Item")

_MAX_SHOWN = 50
_MOST_COMPRESSION = 1032  # the deflate format's own bound


class BadImages(Error):
    """An error whose arguments are a message for each image."""

    plural = "images"

    def __str__(self) -> str:
        lines = [*dict.fromkeys(self.args)]  # parts may share their images
        if len(lines) == 1:
            return str(lines[0])
        rest = [f"... and {len(lines) - _MAX_SHOWN:,} more"] if len(lines) > _MAX_SHOWN else []
        return "\n  ".join([f"{len(lines):,} {self.plural} cannot be used:", *lines[:_MAX_SHOWN], *rest])


class BadRecordings(BadImages):
    plural = "recordings"


@contextmanager
def collect_bad_images(errors: list[str]) -> Iterator[None]:
    """Catches BadImages and adds its messages to the list, for the caller to raise them all later."""
    try:
        yield
    except BadImages as error:
        errors += error.args


def past_bad_images(streams: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """Chains the streams. The bad images of them all are raised at the end."""
    errors: list[BadImages] = []
    for stream in streams:
        try:
            yield from stream
        except BadImages as error:
            errors.append(error)
    if errors:
        raise type(errors[0])(*(message for error in errors for message in error.args))


def cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).strip() or type(error).__name__


def check_room(path: Path, size: int, *, compressed: bool) -> None:
    """Refuses a header that states more bytes than its file can hold, before they are allocated."""
    if size > path.stat().st_size * (_MOST_COMPRESSION if compressed else 1):
        raise Error(f"{path} is cut short. Download or copy it again")


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    with as_error(lambda _: f"{needed_by} needs the extra `{extra}`: pip install 'convgen[{extra}]'", ImportError):
        return import_module(module)

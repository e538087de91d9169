"""Lets one run name all the images that are at fault."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from convgen.errors import Error

Item = TypeVar("Item")

_MOST_SHOWN = 50


class BadImages(Error):
    """Its arguments are a line for each."""

    def __str__(self) -> str:
        lines = [*dict.fromkeys(self.args)]  # parts may share their images
        if len(lines) == 1:
            return str(lines[0])
        rest = [f"... and {len(lines) - _MOST_SHOWN:,} more"] if len(lines) > _MOST_SHOWN else []
        return "\n  ".join([f"{len(lines):,} images cannot be used:", *lines[:_MOST_SHOWN], *rest])


@contextmanager
def collect_bad_images(faults: list[str]) -> Iterator[None]:
    """Bad images end the block, but not its caller, who raises them all later."""
    try:
        yield
    except BadImages as error:
        faults += error.args


def past_bad_images(streams: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """Chains the streams. The bad images of them all are raised at the end."""
    faults: list[str] = []
    for stream in streams:
        with collect_bad_images(faults):
            yield from stream
    if faults:
        raise BadImages(*faults)

"""Data whose layout is said outright: `images="a/*.jpg" targets="b/*.png"`."""

import shlex
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path

from convgen.errors import Error


@dataclass(frozen=True)
class Globs:
    """Its text, which `parse` reads, serves wherever a path to data does."""

    images: str
    targets: str | None = None

    @staticmethod
    def parse(text: str) -> "Globs | None":
        """None for a plain path."""
        if not text.startswith(("images=", "targets=")):
            return None
        try:
            return Globs(**dict(word.split("=", 1) for word in shlex.split(text)))
        except (ValueError, TypeError) as error:
            raise Error(f"write the data as images='a/*.jpg' targets='b/*.png', not as {text}") from error

    def under(self, folder: Path) -> "Globs":
        """With relative patterns leading from `folder`."""
        return Globs(**{name: str(folder / expanduser(each)) for name, each in vars(self).items() if each})  # noqa: PTH111

    def __str__(self) -> str:
        return " ".join(f"{name}={shlex.quote(pattern)}" for name, pattern in vars(self).items() if pattern)

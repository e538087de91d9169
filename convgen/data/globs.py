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

    @property
    def roots(self) -> tuple[Path, ...]:
        """The fixed leading folders of the patterns, without those that lie in another."""
        folders = {
            fixed for pattern in vars(self).values() if pattern and (fixed := split_pattern(pattern)[0]).is_dir()
        }
        return tuple(sorted(folder for folder in folders if folders.isdisjoint(folder.parents)))

    def __str__(self) -> str:
        return " ".join(f"{name}={shlex.quote(pattern)}" for name, pattern in vars(self).items() if pattern)


def split_pattern(pattern: str) -> tuple[Path, tuple[str, ...]]:
    """Its fixed start and its other components. A name that exists as written, like `scans [2020]`, is fixed."""
    fixed, components = Path(), Path(pattern).parts
    for at, name in enumerate(components):
        if any(sign in name for sign in "*?[") and not (fixed / name).exists():
            return fixed, components[at:]
        fixed /= name
    return fixed, ()

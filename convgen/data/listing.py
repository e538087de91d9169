"""Finds files in folders, past what operating systems and notebooks leave there. Paths are text, for speed."""

import os
from collections.abc import Iterator
from pathlib import Path

from convgen.data.names import in_order

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
_LITTER = (".", "~$", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")


def is_image(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(IMAGE_SUFFIXES)


def _entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith(_LITTER))


def subfolders(path: Path) -> list[Path]:
    names = [entry.name for entry in _entries(path) if entry.is_dir()] if path.is_dir() else []
    return [path / name for name in in_order(names)]


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    names = [name for name in os.listdir(folder) if name.lower().endswith(suffixes)]  # noqa: PTH208
    return [folder / name for name in in_order(names) if not name.startswith(_LITTER) and not (folder / name).is_dir()]


def files_under(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """At any depth, in no order. It follows links, but not in circles."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in _entries(folder):
            if entry.is_dir():
                yield from files_under(entry.path, (*above, real))
            else:
                yield entry.path


def has_images(folder: Path) -> bool:
    return any(map(is_image, files_under(folder)))


def images_under(folder: Path) -> list[str]:
    return sorted(filter(is_image, files_under(folder)))

"""A cache of built files, named by what they were built from."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeVar, cast

from platformdirs import user_cache_path

from convgen.errors import Error
from convgen.util.files import scratch_folder
from convgen.util.resources import PACKAGE, TEMPLATES
from convgen.util.system import replace_file

Value = TypeVar("Value")


class _Unusable(Error):
    """The cache cannot be read or written."""


def cache_folder() -> Path:
    return Path(os.environ.get("CONVGEN_CACHE") or user_cache_path("convgen")).absolute()


def cached(ingredients: tuple[object, ...], suffix: str, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes from `ingredients`, whose `repr` must say all that decides its content.

    The file's name is a digest of its content, so a damaged one is noticed and built again. It appears
    in one rename, so builds that run at once do no harm. `build` may use the folder of its path freely.
    """
    folder = cache_folder() / _digest(repr((ingredients, suffix)).encode())
    try:
        for path in sorted(folder.glob(f"*{suffix}")):
            if _is_intact(path):
                return path
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder) as scratch:
            built = Path(scratch, f"built{suffix}")
            build(built)
            path = folder / (_digest(built.read_bytes()) + suffix)
            # Another build may have come first, and Windows cannot replace a library that is loaded.
            return path if _is_intact(path) else replace_file(built, path)
    except OSError as error:
        raise _Unusable(f"cannot use the build cache: {error}. CONVGEN_CACHE names another folder.") from error


def cached_value(ingredients: tuple[object, ...], compute: Callable[[], Value]) -> Value:
    """Like `cached`, for a Python value. The cache is trusted anyway: the libraries in it are run."""
    path = cached(ingredients, ".pickle", lambda path: path.write_bytes(pickle.dumps(compute())))
    return cast(Value, pickle.loads(path.read_bytes()))


def cached_if_possible(ingredients: tuple[object, ...], compute: Callable[[], Value]) -> Value:
    """`cached_value` for work that builds nothing, and so must go on where there is no cache to write to."""
    try:
        return cached_value(ingredients, compute)
    except _Unusable:
        return compute()


@cache
def compiler_fingerprint() -> str:
    """Changes whenever convgen's own code or templates do."""
    digest = hashlib.sha256()
    for path in sorted({*_files(PACKAGE, (".py", ".lark")), *_files(TEMPLATES)}):
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            digest.update(file.read() + b"\0")
    return digest.hexdigest()


def _files(root: Path, suffixes: str | tuple[str, ...] = "") -> Iterator[str]:
    """Paths as strings: every start reads these files, which takes nearly twice as long through `pathlib`."""
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        yield from (f"{folder}/{name}" for name in names if name.endswith(suffixes))


def _is_intact(path: Path) -> bool:
    return path.is_file() and path.name.startswith(_digest(path.read_bytes()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]

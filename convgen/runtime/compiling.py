"""Runs a compiler on all cores, with a progress bar."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Source = TypeVar("Source")
Built = TypeVar("Built")

_BAR_STYLE: dict[str, Any] = {
    "desc": "compiling",
    "bar_format": "{l_bar}{bar}| {elapsed}",
    "delay": 0.5,
    "miniters": 0,
    "leave": False,
    "disable": None,  # unless on a terminal
}
_TICK_SECONDS = 0.25


def compile_all(build: Callable[[Source], Built], sources: Sequence[Source]) -> list[Built]:
    """`build` must let other threads run. The bar's clock goes on while it does."""
    from concurrent.futures import ThreadPoolExecutor, wait

    from loky import cpu_count  # type: ignore[import-untyped]
    from tqdm import tqdm

    pool = ThreadPoolExecutor(cpu_count())
    try:
        builds = [pool.submit(build, source) for source in sources]
        with tqdm(total=len(builds), **_BAR_STYLE) as bar:
            while unfinished := wait(builds, _TICK_SECONDS).not_done:
                bar.update(len(builds) - len(unfinished) - bar.n)
        return [each.result() for each in builds]
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for those that have begun

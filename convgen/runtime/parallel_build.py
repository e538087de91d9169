"""Runs a compiler on all cores, with a progress bar."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from convgen.util.cores import usable_cores
from convgen.util.progress import stage_bar

Source = TypeVar("Source")
Built = TypeVar("Built")

_TICK_SECONDS = 0.25


def compile_all(build: Callable[[Source], Built], sources: Sequence[Source]) -> list[Built]:
    """`build` must let other threads run. The bar's clock goes on while it does."""
    from concurrent.futures import ThreadPoolExecutor, wait

    pool = ThreadPoolExecutor(usable_cores(physical=False))
    try:
        builds = [pool.submit(build, source) for source in sources]
        with stage_bar("compiling", len(builds)) as bar:
            while unfinished := wait(builds, _TICK_SECONDS).not_done:
                bar.update(len(builds) - len(unfinished) - bar.n)
        return [each.result() for each in builds]
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for those that have begun

"""Runs a compiler on all cores: at once with a progress bar, or in the background before its result is needed."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from convgen.util.cores import usable_cores
from convgen.util.progress import stage_bar

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

Source = TypeVar("Source")
Built = TypeVar("Built")
CompileAll: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]

_TICK_SECONDS = 0.25


def compile_all(build: Callable[[Source], Built], sources: Sequence[Source]) -> list[Built]:
    """`build` must let other threads run. The bar's clock goes on while it does."""
    pool = _pool(usable_cores(physical=False))
    try:
        builds = [pool.submit(build, source) for source in sources]
        _wait_for(builds)
        return [each.result() for each in builds]
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for those that have begun


class BackgroundBuilds:
    """Builds that fill the cache, one after another, while Python does other work.

    They show no bar and raise no error: whoever needs one waits for it, and then builds as usual.
    """

    def __init__(self) -> None:
        self._builder, self._compilers = _pool(1), _pool(usable_cores(physical=False))
        self._builds: list[tuple[object, Future[object]]] = []
        self._units: list[Future[Any]] = []

    def start(self, source: Source, build: Callable[[Source, CompileAll], object]) -> None:
        """`build` gets a function to use in place of `compile_all`."""
        if not self._build_of(source):
            self._builds.append((source, self._builder.submit(build, source, self._compile_all)))

    def wait_for(self, source: object) -> None:
        """If another source is needed than those that were started, they were the wrong ones, and are given up."""
        if not (build := self._build_of(source)):
            self._give_up(wait=False)
        elif not build.done():
            _wait_for([*self._units, build])

    def close(self) -> None:
        """It waits only for the compilers that have begun."""
        self._give_up(wait=True)

    def _give_up(self, *, wait: bool) -> None:
        self._compilers.shutdown(wait, cancel_futures=True)
        self._builder.shutdown(wait, cancel_futures=True)
        self._builds.clear()

    def _build_of(self, source: object) -> "Future[object] | None":
        return next((build for each, build in self._builds if each == source), None)

    def _compile_all(self, build: Callable[[Source], Built], sources: Sequence[Source]) -> list[Built]:
        self._units = [self._compilers.submit(build, source) for source in sources]
        return [each.result() for each in self._units]


def _pool(threads: int) -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(threads)


def _wait_for(builds: Sequence["Future[Any]"]) -> None:
    from concurrent.futures import wait

    with stage_bar("compiling", len(builds)) as bar:
        while unfinished := wait(builds, _TICK_SECONDS).not_done:
            bar.update(len(builds) - len(unfinished) - bar.n)

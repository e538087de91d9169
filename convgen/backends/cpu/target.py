"""The CPU target's entry points. The planner is imported only when the cache cannot serve."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cpu.emit.files import c_files
from convgen.backends.cpu.emit.units import Source
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.runtime.cache import cached_value
from convgen.runtime.cpu_engine import CpuEngine, Library
from convgen.runtime.engine import Engine
from convgen.runtime.parallel_build import BackgroundBuilds

_BACKGROUND: ContextVar[BackgroundBuilds | None] = ContextVar("background", default=None)


@contextmanager
def building_what_is_printed() -> Iterator[None]:
    """Meanwhile, each library that `source_files` prints starts to compile in the background, for `load` to find."""
    with closing(BackgroundBuilds()) as background:
        token = _BACKGROUND.set(background)
        try:
            yield
        finally:
            _BACKGROUND.reset(token)


def source_files(request: BuildRequest, name: str) -> dict[str, Callable[[], str]]:
    def printed(library: Library) -> Source:
        source = _source(request, library)
        if background := _BACKGROUND.get():
            background.start(source, find_toolchain().build)
        return source

    libraries = (Library(request.interface.in_mode(training=training)) for training in (True, False))
    return c_files(name, *(partial(printed, library) for library in libraries))


def memory(request: BuildRequest) -> int:
    def compute() -> int:
        from convgen.backends.cpu.library import memory_sizes, plan_library

        training = Library(request.interface.in_mode(training=True))
        sizes = memory_sizes(request, plan_library(request, training, _setup(request)))
        return sizes["STATE_SIZE"] + sizes["WORKSPACE_SIZE"]

    return cached_value((request.key, _setup(request), "memory"), compute)


def load(request: BuildRequest) -> Engine:
    toolchain = find_toolchain()

    def build(library: Library) -> Path:
        source = _source(request, library)
        if background := _BACKGROUND.get():
            background.wait_for(source)
        return toolchain.build(source)

    return open_engine(request, build)


def open_engine(request: BuildRequest, build: Callable[[Library], Path]) -> Engine:
    toolchain, threads = find_toolchain(), request.options.threads
    count = f"{'up to ' * (threads > 2)}{threads} thread{'s' * (threads > 1)}"
    products = ", bfloat16 products" * _setup(request).allows_16_bits
    description = f"cpu ({count}, {toolchain.machine.name}, {toolchain.name}{products})"
    return CpuEngine(build, request.interface, SLACK * _setup(request).real_bytes, description)


def _source(request: BuildRequest, library: Library) -> Source:
    def compute() -> Source:
        from convgen.backends.cpu.library import library_source, plan_library

        return library_source(request, plan_library(request, library, _setup(request)))

    return cached_value((request.key, _setup(request), library), compute)


def _setup(request: BuildRequest) -> Setup:
    return Setup(find_toolchain().machine, request.options)

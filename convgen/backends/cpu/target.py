"""The CPU target's entry points. The planner is imported only when the cache cannot serve."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cpu.emit.files import c_files
from convgen.backends.cpu.emit.units import Source
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.runtime.cache import cached
from convgen.runtime.cpu_engine import CpuEngine, Library
from convgen.runtime.engine import Engine


def source_files(request: BuildRequest, name: str) -> dict[str, Callable[[], str]]:
    libraries = (Library(request.interface.in_mode(training=training)) for training in (True, False))
    return c_files(name, *(partial(_source, request, library) for library in libraries))


def memory(request: BuildRequest) -> int:
    setup = _setup(request)

    def write(path: Path) -> None:
        from convgen.backends.cpu.library import memory_sizes, plan_library

        training = Library(request.interface.in_mode(training=True))
        sizes = memory_sizes(request, plan_library(request, training, setup))
        path.write_text(str(sizes["STATE_SIZE"] + sizes["WORKSPACE_SIZE"]))

    return int(cached((request.key, setup, "memory"), ".txt", write).read_text())


def load(request: BuildRequest) -> Engine:
    toolchain = find_toolchain()
    return open_engine(request, lambda library: toolchain.build(_source(request, library)))


def open_engine(request: BuildRequest, build: Callable[[Library], Path]) -> Engine:
    toolchain, threads = find_toolchain(), request.options.threads
    description = f"cpu ({threads} thread{'s' * (threads > 1)}, {toolchain.machine.name}, {toolchain.name})"
    return CpuEngine(build, request.interface, SLACK * _setup(request).real_bytes, description)


def _source(request: BuildRequest, library: Library) -> Source:
    setup = _setup(request)

    def write(path: Path) -> None:
        from convgen.backends.cpu.library import library_source, plan_library

        path.write_text(library_source(request, plan_library(request, library, setup)).to_json())

    return Source.from_json(cached((request.key, setup, library), ".json", write).read_text())


def _setup(request: BuildRequest) -> Setup:
    return Setup(find_toolchain().machine, request.options)

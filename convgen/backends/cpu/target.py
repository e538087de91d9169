"""The CPU target's entry points. The planner is imported only when the cache cannot serve."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from convgen.backends.common.build_request import Recipe
from convgen.backends.cpu.emit.files import c_files
from convgen.backends.cpu.emit.units import Source
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.graph.programs import Program, Programs
from convgen.runtime.cache import cached
from convgen.runtime.cpu_engine import CpuEngine, Part
from convgen.runtime.engine import Engine

_WORTH_WAKING = 50_000  # cycles; a shorter prediction is over before other threads could help
_PROGRAMS: dict[Part, tuple[str, ...]] = {
    "training": ("gradients", "update"),
    "inference": ("predict", "evaluate"),
    "single": ("predict",),
}


def source_files(recipe: Recipe, name: str) -> dict[str, Callable[[], str]]:
    setup, recipe = Setup(find_toolchain().machine, recipe.options), replace(recipe, programs=cache(recipe.programs))
    return c_files(name, setup, lambda: _source(recipe, setup, "training"), lambda: _source(recipe, setup, "inference"))


def only(programs: Programs, part: Part) -> Programs:
    """With the others left empty."""
    empty: dict[str, Any] = {
        one.name: Program(one.name, (), {}) for one in programs.all if one.name not in _PROGRAMS[part]
    }
    return replace(programs, **empty)


def memory(recipe: Recipe) -> int:
    setup = Setup(find_toolchain().machine, recipe.options)

    def write(path: Path) -> None:
        from convgen.backends.cpu.library import plan_all
        from convgen.backends.cpu.schedule.memory import workspace_sizes

        plans = plan_all(only(recipe.programs(), "training"), setup)
        sizes = workspace_sizes([plan.memory for plan in plans], setup)
        path.write_text(str((recipe.layout.size + SLACK) * setup.real_bytes + sizes["WORKSPACE_SIZE"]))

    return int(cached((recipe.key, setup, "memory"), ".txt", write).read_text())


def load(recipe: Recipe) -> Engine:
    toolchain, recipe = find_toolchain(), replace(recipe, programs=cache(recipe.programs))
    setup = Setup(toolchain.machine, recipe.options)
    return open_engine(lambda part: toolchain.build(_source(recipe, setup, part)), recipe)


def open_engine(build: Callable[[Part], Path], recipe: Recipe) -> Engine:
    toolchain, options = find_toolchain(), recipe.options
    threads = f"{options.threads} thread{'s' if options.threads > 1 else ''}"
    description = f"cpu ({threads}, {toolchain.machine.name}, {toolchain.name})"
    return CpuEngine(build, options, recipe.layout.size + SLACK, recipe.output_size, description)


def _source(recipe: Recipe, setup: Setup, part: Part) -> Source:
    def write(path: Path) -> None:
        from convgen.backends.cpu.library import generate

        programs = only(recipe.programs(), part)
        source = generate(programs, _for_one_sample(programs.predict, setup) if part == "single" else setup)
        path.write_text(source.to_json())

    return Source.from_json(cached((recipe.key, setup, part), ".json", write).read_text())


def _for_one_sample(predict: Program, setup: Setup) -> Setup:
    """All threads work on it, if that pays."""
    from convgen.backends.cpu.schedule.regions import estimated_cycles, schedule

    together = replace(setup, options=replace(setup.options, batch=1), reuses_weights=True)
    alone = replace(together, options=replace(together.options, threads=1))
    jobs = [job for region in schedule(predict, alone).regions for job in region.jobs]
    return alone if sum(estimated_cycles(job, alone) for job in jobs) < _WORTH_WAKING else together

"""The CPU target's entry points. The planner is imported only when the cache cannot serve."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from convgen.codegen.recipe import Recipe
from convgen.cpu.machine import Setup
from convgen.cpu.toolchain import find_toolchain
from convgen.graph.programs import Program
from convgen.runtime.cache import cached
from convgen.runtime.cpu_engine import CpuEngine
from convgen.runtime.engine import Engine

_WORTH_WAKING = 50_000  # cycles; a shorter prediction is over before other threads could help


def source(recipe: Recipe) -> str:
    setup = Setup(find_toolchain().machine, recipe.options)

    def generated() -> str:
        from convgen.cpu.source import generate

        return generate(recipe.programs(), setup)

    return _cached_source((recipe.key, setup), generated)


def single_source(recipe: Recipe) -> str:
    """Only `predict`, planned so that all threads work on one sample."""
    setup = Setup(find_toolchain().machine, replace(recipe.options, batch=1), reuses_weights=True)

    def generated() -> str:
        from convgen.cpu.schedule import estimated_cycles, schedule
        from convgen.cpu.source import generate

        programs = recipe.programs()
        nothing = [Program(name, (), {}) for name in ("evaluate", "gradients", "update")]
        programs = replace(programs, evaluate=nothing[0], gradients=nothing[1], update=nothing[2])
        alone = replace(setup, options=replace(setup.options, threads=1))
        jobs = [job for phase in schedule(programs.predict, alone).phases for job in phase.jobs]
        is_short = sum(estimated_cycles(job, alone) for job in jobs) < _WORTH_WAKING
        return generate(programs, alone if is_short else setup)

    return _cached_source((recipe.key, setup), generated)


def memory(recipe: Recipe) -> int:
    from convgen.cpu.memory import SLACK, assign_memory, workspace_sizes
    from convgen.cpu.schedule import schedule_all

    setup = Setup(find_toolchain().machine, recipe.options)
    sizes = workspace_sizes([assign_memory(one, setup) for one in schedule_all(recipe.programs(), setup)], setup)
    return (recipe.layout.size + SLACK + sizes["WORKSPACE_SIZE"]) * setup.real_bytes


def load(recipe: Recipe) -> Engine:
    return open_engine(find_toolchain().build(source(recipe)), recipe)


def open_engine(library: Path, recipe: Recipe) -> Engine:
    toolchain, options = find_toolchain(), recipe.options
    threads = f"{options.threads} thread{'s' if options.threads > 1 else ''}"
    description = f"cpu ({threads}, {toolchain.machine.name}, {toolchain.name})"

    def build_single() -> Path:
        return toolchain.build(single_source(recipe))

    return CpuEngine(library, build_single, options, recipe.output_size, description)


def _cached_source(key: tuple[object, ...], generated: Callable[[], str]) -> str:
    return cached(key, ".c", lambda path: path.write_text(generated(), "utf-8")).read_text("utf-8")

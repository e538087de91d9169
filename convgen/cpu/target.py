"""The CPU target's entry points. The planner is imported only when the cache cannot serve."""

from convgen.codegen.recipe import Recipe
from convgen.cpu.machine import Setup
from convgen.cpu.toolchain import find_toolchain
from convgen.runtime.cache import cached
from convgen.runtime.cpu_engine import CpuEngine
from convgen.runtime.engine import Engine


def source(recipe: Recipe) -> str:
    setup = Setup(find_toolchain().machine, recipe.options)

    def generated() -> str:
        from convgen.cpu.source import generate

        return generate(recipe.programs(), setup)

    return cached((recipe.key, setup), ".c", lambda path: path.write_text(generated(), "utf-8")).read_text("utf-8")


def memory(recipe: Recipe) -> int:
    from convgen.cpu.schedule import SLACK, schedule, workspace_sizes

    setup = Setup(find_toolchain().machine, recipe.options)
    sizes = workspace_sizes([schedule(program, setup) for program in recipe.programs().all], setup)
    return (recipe.layout.size + SLACK + sizes["WORKSPACE_SIZE"]) * setup.real_bytes


def load(recipe: Recipe) -> Engine:
    toolchain, options = find_toolchain(), recipe.options
    threads = f"{options.threads} thread{'s' if options.threads > 1 else ''}"
    description = f"cpu ({threads}, {toolchain.machine.name}, {toolchain.name})"
    return CpuEngine(toolchain.build(source(recipe)), options, recipe.output_size, description)

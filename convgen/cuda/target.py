"""What the pipeline asks of the CUDA target. Every start imports this, so the planner is imported when used."""

import numpy as np

from convgen.codegen.recipe import Recipe
from convgen.runtime import cuda_device
from convgen.runtime.cache import cached
from convgen.runtime.cuda_engine import CudaEngine
from convgen.runtime.cuda_module import Module
from convgen.runtime.engine import Engine


def why_unusable() -> str | None:
    return cuda_device.why_unusable()


def source(recipe: Recipe) -> str:
    return _module(recipe).source


def memory(recipe: Recipe) -> int:
    from convgen.cuda.schedule import schedule

    elements = recipe.layout.size + schedule(recipe.programs(), recipe.options).arena_size
    return elements * np.dtype(recipe.options.precision).itemsize


def load(recipe: Recipe) -> Engine:
    return CudaEngine(_module(recipe))


def _module(recipe: Recipe) -> Module:
    def generate() -> Module:
        from convgen.cuda.render import render_module
        from convgen.cuda.schedule import schedule

        return render_module(schedule(recipe.programs(), recipe.options))

    path = cached(("cuda", recipe.key), ".json", lambda path: path.write_text(generate().to_json()))
    return Module.from_json(path.read_text())

"""What the pipeline asks of the CUDA target. Every start imports this, so the planner is imported when used."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from convgen.codegen.recipe import Recipe
from convgen.runtime import cuda_device
from convgen.runtime.cache import cached
from convgen.runtime.cuda_engine import CudaEngine
from convgen.runtime.cuda_module import Module
from convgen.runtime.engine import Engine

if TYPE_CHECKING:
    from convgen.cuda.schedule import Schedule

_FIRST_WITH_TF32 = 80
_USUAL_ARCHITECTURE = 90  # where there is no card to ask


def why_unusable() -> str | None:
    return cuda_device.why_unusable()


def source(recipe: Recipe, architecture: int | None = None) -> str:
    return _module(recipe, architecture or _likely_architecture()).source


def memory(recipe: Recipe) -> int:
    elements = recipe.layout.size + _schedule(recipe, _likely_architecture()).arena_size
    return elements * np.dtype(recipe.options.precision).itemsize


def load(recipe: Recipe) -> Engine:
    return CudaEngine(_module(recipe, cuda_device.architecture()))


def _likely_architecture() -> int:
    return _USUAL_ARCHITECTURE if why_unusable() else cuda_device.architecture()


def _schedule(recipe: Recipe, architecture: int) -> "Schedule":
    from convgen.cuda.plan import CudaOptions
    from convgen.cuda.schedule import schedule

    options = CudaOptions(**asdict(recipe.options), architecture=architecture)
    if architecture < _FIRST_WITH_TF32 or options.precision == "float64":
        options = replace(options, products="exact")
    return schedule(recipe.programs(), options)


def _module(recipe: Recipe, architecture: int) -> Module:
    def generate() -> Module:
        from convgen.cuda.render import render_module

        return render_module(_schedule(recipe, architecture))

    path = cached(("cuda", recipe.key, architecture), ".json", lambda path: path.write_text(generate().to_json()))
    return Module.from_json(path.read_text())

"""What the pipeline asks of the CUDA target. Every start imports this, so the planner is imported when used."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from convgen.backends.common.build_request import Recipe
from convgen.errors import Error
from convgen.runtime.cache import cached
from convgen.runtime.cuda import device as cuda_device
from convgen.runtime.cuda.engine import CudaEngine
from convgen.runtime.cuda.module import Module
from convgen.runtime.engine import Engine

if TYPE_CHECKING:
    from convgen.backends.cuda.schedule.programs import Schedule

FIRST_WITH_TENSOR_CORES = 80  # those of sm_75 take neither tf32 nor bfloat16
_USUAL_ARCHITECTURE = 90  # where there is no card to ask


def take_gpu(local_rank: int | None = None) -> str | None:
    """Makes the GPU current if it has passed its self-check, or else says why it cannot be used."""
    if obstacle := cuda_device.why_unusable():
        return obstacle
    from convgen.backends.cuda import verdict

    try:
        card = cuda_device.card(local_rank)
        if card.architecture < (least := cuda_device.OLDEST_ARCHITECTURE):
            return f"{card} has compute capability {card.architecture / 10}, and {least / 10} is the least"
        verdict.require_pass(card)  # before this process has a context, as a GPU in exclusive mode allows only one
        cuda_device.claim(card)
    except Error as error:
        return str(error)
    return None


def source(recipe: Recipe, architecture: int | None = None) -> str:
    return _module(recipe, architecture or _likely_architecture()).source


def memory(recipe: Recipe) -> int:
    return recipe.layout.size * recipe.layout.itemsize + _schedule(recipe, _likely_architecture()).arena_size


def load(recipe: Recipe) -> Engine:
    return CudaEngine(_module(recipe, cuda_device.card().architecture))


def _likely_architecture() -> int:
    found = 0 if cuda_device.why_unusable() else cuda_device.card().architecture
    return found if found >= cuda_device.OLDEST_ARCHITECTURE else _USUAL_ARCHITECTURE


def _schedule(recipe: Recipe, architecture: int) -> "Schedule":
    from convgen.backends.cuda.kernels.plan import CudaOptions
    from convgen.backends.cuda.schedule.programs import schedule

    options = CudaOptions(**asdict(recipe.options), architecture=architecture)
    if architecture < FIRST_WITH_TENSOR_CORES or options.precision == "float64":
        options = replace(options, products="exact")
    return schedule(sorted(recipe.programs().all, key=lambda one: one.name not in ("gradients", "update")), options)


def _module(recipe: Recipe, architecture: int) -> Module:
    def generate() -> Module:
        from convgen.backends.cuda.module import render_module

        programs = recipe.programs()
        return render_module(programs, _schedule(replace(recipe, programs=lambda: programs), architecture))

    path = cached(("cuda", recipe.key, architecture), ".json", lambda path: path.write_text(generate().to_json()))
    return Module.from_json(path.read_text())

"""The CUDA target's entry points. Every start imports this, so the planner and the engine are imported when used."""

import re
from collections.abc import Callable
from functools import cache

from convgen.backends.common.build_request import BuildRequest
from convgen.errors import Error
from convgen.runtime.cache import cached_value
from convgen.runtime.cuda import device as cuda_device
from convgen.runtime.cuda.module import CudaModule
from convgen.runtime.engine import Engine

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


def source_files(request: BuildRequest, name: str) -> dict[str, Callable[[], str]]:
    """A function that prints each file, by its name."""
    header = re.sub(r"[^\w.-]", "_", name) + ".cuh"  # `#include` has no escapes
    module = cache(lambda: compiled_module(request, _likely_architecture()))
    return {f"{name}.cu": lambda: f'#include "{header}"\n\n{module().source}', header: lambda: module().header}


def memory(request: BuildRequest) -> int:
    from convgen.backends.cuda.module import schedule_module

    return request.interface.state_bytes + schedule_module(request, _likely_architecture()).arena_size


def load(request: BuildRequest) -> Engine:
    from convgen.runtime.cuda.engine import CudaEngine

    return CudaEngine(compiled_module(request, cuda_device.card().architecture), request.interface)


def compiled_module(request: BuildRequest, architecture: int) -> CudaModule:
    def compute() -> CudaModule:
        from convgen.backends.cuda.module import render_module, schedule_module

        return render_module(request, schedule_module(request, architecture))

    return cached_value(("cuda", request.key, architecture), compute)


def _likely_architecture() -> int:
    found = 0 if cuda_device.why_unusable() else cuda_device.card().architecture
    return found if found >= cuda_device.OLDEST_ARCHITECTURE else _USUAL_ARCHITECTURE

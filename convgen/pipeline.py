"""Chooses a target, and asks its back end for source code or for a running engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, TypeAlias

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cpu import target as cpu
from convgen.backends.cuda import target as cuda
from convgen.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from convgen.errors import Error
from convgen.runtime.cuda import device as cuda_device
from convgen.runtime.engine import Engine

Target: TypeAlias = Literal["cpu", "cuda"]


def likely_target(wanted: str) -> Target:
    """`choose_target` without the self-check, for what runs nothing."""
    if wanted not in ("auto", "cpu", "cuda"):
        raise Error(f"unknown target {wanted!r}: use auto, cpu or cuda")
    return "cpu" if wanted == "cpu" else _resolve(wanted, cuda_device.why_unusable())


def choose_target(wanted: str, world: ProcessGroup = SINGLE_PROCESS) -> Target:
    """Resolves `auto`, and refuses a GPU that is absent or fails its self-check. All ranks get the same target."""
    if wanted not in ("auto", "cuda"):
        return likely_target(wanted)
    own = cuda.take_gpu(world.local_rank if world.size > 1 else None)
    obstacles = world.allgather(own)
    obstacle = own or next((f"on rank {rank}, {each}" for rank, each in enumerate(obstacles) if each), None)
    if obstacle and wanted == "auto" and not cuda_device.why_absent():
        world.note(f"using the CPU, because {obstacle}")
    return _resolve(wanted, obstacle)


def _resolve(wanted: str, obstacle: str | None) -> Target:
    if obstacle and wanted == "cuda":
        raise Error(f"cannot use the cuda target: {obstacle}")
    return "cpu" if obstacle else "cuda"


def source_files(request: BuildRequest, name: str) -> dict[str, Callable[[], str]]:
    """A function that prints each file of the C and CUDA that `load` would build, by the file's name."""
    return cpu.source_files(request.without_tf32(), name) | cuda.source_files(request, name)


def building_what_is_printed(target: Target) -> AbstractContextManager[None]:
    """For a caller that will `load` what it gets from `source_files`. A GPU's code is compiled only by `load`."""
    return cpu.building_what_is_printed() if target == "cpu" else nullcontext()


def memory(request: BuildRequest, target: Target) -> int:
    """The bytes that an engine allocates to train: its state and all temporary tensors."""
    return cpu.memory(request) if target == "cpu" else cuda.memory(request)


def load(request: BuildRequest, target: Target) -> Engine:
    return cpu.load(request) if target == "cpu" else cuda.load(request)

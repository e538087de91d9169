"""From a network to source code, or to a running engine.

.net -> parse -> graph -> differentiate -> fuse -> schedule -> place -> render -> build -> run
        language/ layers/ graph/                   cpu/ or cuda/, over codegen/            runtime/
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

from convgen.backends.common.build_request import Recipe
from convgen.backends.cpu import target as cpu
from convgen.backends.cuda import target as cuda
from convgen.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from convgen.errors import Error
from convgen.graph.fingerprint import fingerprint
from convgen.graph.network import Network
from convgen.graph.programs import derive_programs
from convgen.graph.state import lay_out_state
from convgen.runtime.cache import compiler_fingerprint
from convgen.runtime.cuda import device as cuda_device
from convgen.runtime.engine import BuildOptions, Engine

Target: TypeAlias = Literal["cpu", "cuda"]
_TARGETS = {"cpu": cpu, "cuda": cuda}


def likely_target(wanted: str) -> Target:
    """`choose_target` without the self-check, for what runs nothing."""
    if wanted not in ("auto", "cpu", "cuda"):
        raise Error(f"unknown target {wanted!r}: use auto, cpu or cuda")
    return "cpu" if wanted == "cpu" else _settle(wanted, cuda_device.why_unusable())


def choose_target(wanted: str, world: ProcessGroup = SINGLE_PROCESS) -> Target:
    """Settles `auto`, and refuses a GPU that is absent or fails its self-check. All ranks get the same target."""
    if wanted not in ("auto", "cuda"):
        return likely_target(wanted)
    own = cuda.take_gpu(world.local_rank if world.size > 1 else None)
    obstacles = world.allgather(own)
    obstacle = own or next((f"on rank {rank}, {each}" for rank, each in enumerate(obstacles) if each), None)
    if obstacle and wanted == "auto" and not cuda_device.why_absent():
        world.note(f"using the CPU, because {obstacle}")
    return _settle(wanted, obstacle)


def _settle(wanted: str, obstacle: str | None) -> Target:
    if obstacle and wanted == "cuda":
        raise Error(f"cannot use the cuda target: {obstacle}")
    return "cpu" if obstacle else "cuda"


def recipe(network: Network, options: BuildOptions) -> Recipe:
    key = repr((fingerprint(network), options, compiler_fingerprint()))
    layout = lay_out_state(network, options.precision)
    return Recipe(key, options, layout, network.output.shape.size, lambda: derive_programs(network, options.precision))


def source_files(order: Recipe, name: str) -> dict[str, Callable[[], str]]:
    """A function that prints each file of the C and CUDA that `load` would build, by the file's name."""
    return {**cpu.source_files(order, name), f"{name}.cu": lambda: cuda.source(order)}


def memory(order: Recipe, target: Target) -> int:
    """The bytes that an engine allocates to train: its state and all temporary tensors."""
    size: int = _TARGETS[target].memory(order)
    return size


def load(order: Recipe, target: Target) -> Engine:
    engine: Engine = _TARGETS[target].load(order)
    return engine

"""Generated CUDA and the launches that run it."""

from dataclasses import dataclass
from typing import NamedTuple

from convgen.runtime.engine import Products
from convgen.util.arithmetic import ceil_div


class Argument(NamedTuple):
    """One of the engine's values, by name. In "state", "step_inputs" and "arena", `offset` counts bytes."""

    name: str
    offset: int = 0


ENDS_STEP = Argument("ends_step")  # 1 in the program that advances the feed


class Grid(NamedTuple):
    """Work is cut into tiles of `per_tile` items, and each tile gets `copies` consecutive blocks."""

    per_sample: int
    fixed: int  # items that are there for any number of samples
    per_tile: int = 1
    copies: int = 1

    def tiles(self, samples: int) -> int:
        return ceil_div(samples * self.per_sample + self.fixed, self.per_tile)

    def blocks(self, samples: int) -> int:
        return self.tiles(samples) * self.copies


class Launch(NamedTuple):
    function: str
    grids: tuple[Grid, ...]  # one for each kernel that shares the launch
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int

    def blocks(self, samples: int) -> int:
        return sum(grid.blocks(samples) for grid in self.grids)


class TranslationUnit(NamedTuple):
    """Some kernels and the functions that they call. After the module's header, it compiles on its own."""

    kernels: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class CudaModule:
    source: str  # the kernels and launches that follow the header, for the reader
    header: str
    units: tuple[TranslationUnit, ...]  # the largest first
    programs: dict[str, tuple[Launch, ...]]
    products: Products
    arena_bytes: int
    output_offsets: dict[str, dict[str, int]]  # where each program leaves a batch's per-sample outputs in the arena

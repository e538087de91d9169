"""What planning yields: the launches that compute a kernel, each ready for its template."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import gcd
from typing import TypeAlias, TypeVar

import numpy as np

from convgen.backends.common.names import Namer, local_name, tensor_name
from convgen.graph.geometry import Window
from convgen.graph.primitives import Conv, WeightGradient, storage
from convgen.graph.tensor import Shape, Tensor
from convgen.runtime.cuda.module import Argument, Grid
from convgen.runtime.engine import BuildOptions, Precision

# Plans are made for a nominal GPU, so that a model has the same source on all cards of one architecture.
WARP = 32
BLOCK = 256  # threads, unless there is too little work
MULTIPROCESSORS = 128
MEGAKERNEL_THREADS = 512  # of a block that carries one sample through many kernels
LAUNCH_CYCLES = 4000
MEMORY_CYCLES = 500  # the wait for one load from global memory
BUSY_BLOCKS = 4 * MULTIPROCESSORS  # enough to hide the wait for memory
VECTOR_BYTES = 16  # the widest load
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # for one block; other architectures have 99


@dataclass(frozen=True)
class CudaOptions(BuildOptions):
    """`architecture` is the card's compute capability: 90 for sm_90."""

    architecture: int = 90

    @property
    def real_bytes(self) -> int:
        return np.dtype(self.precision).itemsize

    @property
    def shared_bytes(self) -> int:
        """The most that a block may have, static and dynamic together."""
        return _SHARED_KIB.get(self.architecture, 99) * 1024


@dataclass(frozen=True, eq=False)
class Scratch:
    """Temporary memory that passes partial results from one launch to the next."""

    name: str
    size: int


Buffer: TypeAlias = Tensor | Scratch | Argument
Table = TypeVar("Table")
FEED = Argument("feed")
SAMPLES = Argument("samples")


@dataclass(frozen=True)
class Parameter:
    """Both the kernel's signature and its launch are printed from these."""

    type: str
    name: str
    buffer: Buffer

    @property
    def is_written(self) -> bool:
        return self.type.endswith("*") and not self.type.startswith("const ")

    @property
    def buffer_name(self) -> str:
        """Unlike `name`, it says which layer's this is."""
        if isinstance(self.buffer, Tensor):
            return tensor_name(self.buffer)
        return self.buffer.name if isinstance(self.buffer, Scratch) else self.name


@dataclass(frozen=True)
class Call:
    """One launch. `template` gets `values`, and gives the body of the function."""

    template: str
    values: Mapping[str, object]
    parameters: tuple[Parameter, ...]
    grid: Grid
    threads: int
    note: str = ""  # for the reader: how the work is shared out
    shared_bytes: int = 0  # for `dynamic_shared`
    min_blocks: int = 2  # blocks that must fit on a multiprocessor, which bounds the registers
    light: bool = False  # it needs few registers, so it does not slow other light calls in the same launch
    any_threads: bool = False  # any power of two from a warp up will do
    layer_names: tuple[str, ...] = ()  # in its text, which may differ between calls that share a function
    fused_grids: tuple[Grid, ...] = ()  # of calls that share this one, whose blocks follow those of `grid`


@dataclass(frozen=True)
class LaunchPlan:
    """One way to compute a kernel. The cost is an estimate in cycles, which only ranks the ways."""

    name: str
    cost: float
    calls: Callable[[], list[Call]]


@dataclass(eq=False)
class Job:
    """A call that has no launch yet.

    Those that `lead` take samples through the network, and go in order. The others wait for a launch with room.
    """

    name: str
    summary: list[str]
    call: Call
    is_root: bool = False
    in_megakernel: Shape | None = None  # its domain, if the call is for one sample in a megakernel
    prologue: Call | None = (
        None  # the same work for one block, if it is so small that each block of a megakernel may do it
    )
    needs: set["Job"] = field(default_factory=set)


@dataclass(frozen=True)
class Layer:
    """See `Convolution` in the generated header."""

    window: Window
    channels: int
    filters: int
    groups: int
    transposed: bool = False

    @staticmethod
    def of(op: Conv | WeightGradient, result: Shape) -> "Layer":
        if isinstance(op, WeightGradient):
            return Layer(op.window, op.image.shape.channels, op.windows.shape.channels, op.groups)
        sides = op.source.shape.channels, result.channels
        channels, filters = reversed(sides) if op.transposed else sides
        return Layer(op.window, channels, filters, op.groups, op.transposed)

    @property
    def is_dense(self) -> bool:
        return self.window == Window() and self.groups == 1


class Signature:
    """Collects a function's parameters, and hands out the names that are used inside it."""

    def __init__(self) -> None:
        self.namer = Namer()
        self._parameters: list[Parameter] = []

    def add(self, type_: str, name: str, buffer: Buffer | None = None) -> str:
        """With no buffer, the engine supplies the value that has this name."""
        buffer = storage(buffer) if isinstance(buffer, Tensor) else buffer or Argument(name)
        self._parameters.append(Parameter(type_, name, buffer))
        return name

    def tensor(self, type_: str, tensor: Tensor, prefix: str = "") -> str:
        return self.add(type_, self.namer.fresh(prefix + local_name(tensor)), tensor)

    def feed(self) -> None:
        """For the samples and controls of the current step."""
        if not any(parameter.buffer == FEED for parameter in self._parameters):
            self.add("const Feed*", "feed")

    def parameters(self) -> tuple[Parameter, ...]:
        """Results first."""
        ordered = sorted(self._parameters, key=lambda parameter: not parameter.is_written)
        return (*ordered, Parameter("int", "samples", SAMPLES))


def divide_up(amount: int, share: int) -> int:
    return -(-amount // share)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def vector_width(channels: int, precision: Precision) -> int:
    """The most neighbouring channels that one load can take, wherever the pixel."""
    return gcd(channels, VECTOR_BYTES // np.dtype(precision).itemsize)


def batch_total(shape: Shape, each: int, batch: int) -> int:
    """How many items a full batch has, at `each` to a sample."""
    return each * (batch if shape.batched else 1)


def buffer_size(buffer: Buffer, batch: int) -> int:
    """In elements."""
    if isinstance(buffer, Tensor):
        return batch_total(buffer.shape, buffer.shape.size, batch)
    return buffer.size if isinstance(buffer, Scratch) else 0


def grid_over(shape: Shape, each: int, per_tile: int, copies: int = 1) -> Grid:
    """A grid over `each` items for every sample of a tensor."""
    return Grid(each, 0, per_tile, copies) if shape.batched else Grid(0, each, per_tile, copies)


def times(*factors: tuple[str, int]) -> str:
    """The product of some named sizes, without those that are 1."""
    return " * ".join(name for name, size in factors if size != 1) or "1"


def count_text(shape: Shape, *factors: tuple[str, int]) -> str:
    """Like `batch_total`, for the `samples` that a kernel is given."""
    return times(("samples", 0 if shape.batched else 1), *factors)


def tiles_text(grid: Grid, factor: int) -> str:
    """Likewise for a grid's tiles, times a factor."""
    if not grid.per_sample:
        return str(grid.tiles(0) * factor)
    if grid.per_sample % grid.per_tile == 0:
        each = grid.tiles(1) * factor
        return times(("samples", 0), (str(each), each))
    items = times(("samples", 0), (f"Index({grid.per_sample})", grid.per_sample))
    return times((f"divide_up({items}, {grid.per_tile})", 0), (str(factor), factor))


def per_axis(name: str, rows: Table, columns: Table) -> tuple[dict[str, Table], list[str]]:
    """The tables that a kernel defines, and the name of each axis's. Like axes share one."""
    names = [name, name] if rows == columns else [f"row_{name}", f"column_{name}"]
    return dict(zip(names, (rows, columns), strict=True)), names

"""What the planner yields: for each kernel, the calls that compute it, each ready for its template."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import gcd
from typing import Any, TypeAlias, TypeVar

import numpy as np

from convgen.backends.common.names import Namer, local_name, tensor_name
from convgen.graph.geometry import Window
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, WeightGradient, storage
from convgen.graph.tensor import DType, Shape, Tensor
from convgen.runtime.cuda.module import Argument, Grid
from convgen.runtime.engine import BuildOptions, Precision

# Plans are made for a nominal GPU, so that a model has the same source on all cards of one architecture.
WARP = 32
BLOCK = 256  # threads, unless there is too little work
MULTIPROCESSORS = 128
MEGAKERNEL_THREADS = 512  # of a block that takes one sample through many kernels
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
class Partials:
    """Temporary memory, of `size` reals, in which a split reduction passes its partial results to their merge."""

    result: Tensor
    size: int


Buffer: TypeAlias = Tensor | Partials | Argument
Naming: TypeAlias = Callable[[Tensor], str]
Table = TypeVar("Table", bound=Hashable)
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

    def buffer_name(self, name_of: Naming = tensor_name) -> str:
        if isinstance(self.buffer, Partials):
            return f"{name_of(self.buffer.result)}_partials"
        return name_of(self.buffer) if isinstance(self.buffer, Tensor) else self.name


@dataclass(frozen=True)
class Call:
    """One kernel function and its grid. `template` gets `values`, and gives the function's body."""

    template: str
    values: Mapping[str, object]
    parameters: tuple[Parameter, ...]
    grid: Grid
    threads: int
    uses: frozenset[str] = frozenset()  # the variables and constants that its body needs, such as `block` or `PIXELS`
    note: str = ""  # for the reader: how the work is divided
    shared_bytes: int = 0  # for `dynamic_shared`
    min_blocks: int = 2  # that must fit on a multiprocessor, which bounds the registers
    light: bool = False  # it needs few registers, so it does not slow other light calls in the same launch
    any_threads: bool = False  # any power of two from a warp up will do
    callees: tuple["Job", ...] = ()  # the kernels of a megakernel or a horizontal fusion
    generic: "Call | None" = None  # for such a call: the same, with names that leave out which layers it serves
    fused_grids: tuple[Grid, ...] = ()  # of a horizontal fusion, whose blocks are those of each grid in turn


@dataclass(frozen=True)
class LaunchPlan:
    """One way to compute a kernel. The cost is an estimate in cycles, which only ranks the ways."""

    name: str
    cost: float
    calls: Callable[[], list[Call]]
    factor_type: DType = DType.REAL  # to which a convolution's operands must be cast


@dataclass(eq=False)
class Node:
    """A kernel with the scheduler's decisions. `original` names it."""

    original: Kernel
    kernel: Kernel
    in_megakernel: bool = False
    on_load: dict[Tensor, Kernel] = field(default_factory=dict)  # its head's sources that it computes as it loads


@dataclass(eq=False)
class Job:
    """A call that has no launch yet. Those on the critical path run in order; the others join launches with room."""

    name: str
    summary: list[str]
    call: Call
    operation: str = ""  # names its function if other layers share that
    is_critical: bool = False
    sample_shape: Shape | None = None  # its domain, if the call is for one sample in a megakernel
    prologue: Call | None = None  # the same work for one block, if each block of a megakernel can afford to repeat it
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
    """Collects a function's parameters and the names that its body uses, and hands out names for its variables."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.namer = Namer()
        self._parameters: list[Parameter] = []
        self._uses = {"block"}

    def add(self, type_: str, name: str, buffer: Buffer | None = None) -> str:
        """With no buffer, the engine supplies the value that has this name."""
        buffer = storage(buffer) if isinstance(buffer, Tensor) else buffer or Argument(name)
        self._parameters.append(Parameter(type_, name, buffer))
        return name

    def read(self, tensor: Tensor, name: str = "") -> str:
        return self.add(f"const {tensor.dtype.value}*", name or self.namer.fresh(local_name(tensor)), tensor)

    def write(self, tensor: Tensor, name: str = "") -> str:
        return self.add(f"{tensor.dtype.value}*", name or self.namer.fresh(local_name(tensor)), tensor)

    def feed(self) -> None:
        """For the samples and controls of the current step."""
        if not any(parameter.buffer == FEED for parameter in self._parameters):
            self.add("const Feed*", "feed")

    def use(self, *names: str, when: bool = True) -> None:
        self._uses.update(names if when else ())

    def count(self, shape: Shape, *factors: tuple[str, int]) -> str:
        """The product of the number of samples and some named sizes, without those that are 1."""
        names = [name for name, size in (("samples", 0 if shape.batched else 1), *factors) if size != 1]
        self.use(*names)
        return " * ".join(names) or "1"

    def call(self, template: str, values: Mapping[str, object], grid: Grid, threads: int, **more: Any) -> Call:
        """Results come first among the parameters."""
        parameters = sorted(self._parameters, key=lambda parameter: not parameter.is_written)
        parameters += [Parameter("int", "samples", SAMPLES)] if "samples" in self._uses else []
        return Call(template, values, tuple(parameters), grid, threads, frozenset(self._uses), **more)


def is_depthwise(op: object) -> bool:
    """One channel in, and one out, for each group."""
    if isinstance(op, Conv):
        return op.groups == op.source.shape.channels and op.weights.shape.size == op.groups * op.window.taps
    return isinstance(op, WeightGradient) and op.groups == op.image.shape.channels == op.windows.shape.channels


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


def buffer_bytes(buffer: Buffer, batch: int, precision: Precision) -> int:
    if isinstance(buffer, Tensor):
        return batch_total(buffer.shape, buffer.shape.size, batch) * buffer.dtype.itemsize(precision)
    return buffer.size * DType.REAL.itemsize(precision) if isinstance(buffer, Partials) else 0


def grid_over(shape: Shape, each: int, per_tile: int, copies: int = 1) -> Grid:
    """A grid over `each` items for every sample of a tensor."""
    return Grid(each, 0, per_tile, copies) if shape.batched else Grid(0, each, per_tile, copies)


def tiles_text(grid: Grid, factor: int) -> str:
    """The number of a grid's tiles, times a factor, for the `samples` that a kernel is given."""
    if not grid.per_sample:
        return str(grid.tiles(0) * factor)
    if grid.per_sample % grid.per_tile == 0:
        return scaled("samples", grid.tiles(1) * factor)
    items = "samples" if grid.per_sample == 1 else f"samples * Index({grid.per_sample})"
    return scaled(f"divide_up({items}, {grid.per_tile})", factor)


def scaled(text: str, factor: int) -> str:
    return text if factor == 1 else f"{text} * {factor}"


def per_axis(name: str, tables: Sequence[Table]) -> dict[Table, str]:
    """Names a kernel's table for each axis. Like axes share one."""
    distinct = dict.fromkeys(tables)
    return {table: f"{name}_{number}" if len(distinct) > 1 else name for number, table in enumerate(distinct, 1)}

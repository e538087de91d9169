"""The tiles of a matrix product, and how its operands reach them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import gcd

from convgen.backends.common.names import tensor_name
from convgen.backends.cuda.kernels.plan import (
    BLOCK,
    VECTOR_BYTES,
    WARP,
    Call,
    CudaOptions,
    Scratch,
    Signature,
    batch_total,
    count_text,
    divide_up,
    grid_over,
)
from convgen.graph.geometry import Axis, Window
from convgen.graph.primitives import storage
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda.module import Grid

_PADDED_HALO_INPUTS = 16
_PADDED_HALO_TAPS = range(2, 10)  # with more, a thread's registers cannot hold its sums
STATIC_BYTES = 48  # of shared memory for each thread, for an epilogue's sums and moments
_ZEROS_BYTES = 256  # that a halo's taps read outside the image
_HALO_STAGES = 5
_SLICE_BYTES = 64  # of each line, for each warp, in a stage: two memory sectors
_FEWEST_STAGES = 3
_LEAST_COPY_BYTES = 4
_NARROW_STAGE_BYTES = 16 * 1024
_MOST_PADDING = 16  # elements after each row of a finished tile
_ROUNDED_EACH = 8  # elements for a thread that rounds a tensor


@dataclass(frozen=True)
class Multiplier:
    """What multiplies. `struct` and `factor` are its names in the generated header, and sizes are in bytes."""

    name: str
    struct: str
    factor: str
    factor_size: int
    sum_size: int
    most_sums: int  # that one thread can keep in registers

    @property
    def is_exact(self) -> bool:
        return self.struct == "Fma"


FLOAT32 = Multiplier("float32", "Fma", "real", 4, 4, 64)
FLOAT64 = Multiplier("float64", "Fma", "real", 8, 8, 32)
TF32 = Multiplier("tf32", "Tf32", "real", 4, 4, 128)
BFLOAT16 = Multiplier("bfloat16", "Bfloat16", "bfloat16", 2, 4, 128)

# Rows, columns, a warp's rows and columns, slices of the depth, and stages.
_SHAPES = (
    (128, 256, 64, 64, 1, 4),
    (128, 128, 64, 64, 1, 5),
    (256, 64, 64, 64, 1, 4),
    (192, 64, 96, 32, 1, 4),  # 3x3 taps of 64 channels make three of these
    (128, 64, 64, 32, 1, 4),
    (64, 64, 64, 32, 2, 4),
    (256, 32, 64, 32, 1, 3),
    (128, 32, 32, 32, 1, 4),
    (64, 32, 32, 32, 2, 4),
    (32, 64, 32, 32, 2, 4),
    (32, 32, 32, 32, 4, 4),
    (256, 16, 64, 16, 1, 3),
    (128, 16, 32, 16, 1, 4),
    (64, 16, 64, 16, 4, 3),
    (64, 16, 32, 16, 2, 4),
    (32, 16, 32, 16, 4, 4),
)
_PADDED_HALO_SHAPES = (16, 4), (32, 2)  # columns, and slices of the depth. A warp has all the rows, and 16 columns.


@dataclass(frozen=True)
class Halo:
    """The pixels that all the taps of a tile's windows read: see `CopiedAsHalo` in the generated header."""

    length: int
    taps: int
    buffers: int  # two, unless all the channels fit in one


@dataclass(frozen=True)
class PaddedHalo:
    """The same for a weight gradient, in each stage: see `PaddedHalo` in the generated header."""

    height: int
    width: int
    length: int


@dataclass(frozen=True)
class Tile:
    """A block's share of the products: see `Tile` in the generated header."""

    multiplier: Multiplier
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    slices: int
    stages: int
    halo: Halo | None = None
    padded_halo: PaddedHalo | None = None

    @property
    def depth(self) -> int:
        return self.slices * _SLICE_BYTES // self.multiplier.factor_size

    @property
    def threads(self) -> int:
        return WARP * self.slices * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def sums(self) -> int:
        """In the registers of one thread."""
        return self.warp_rows * self.warp_columns // WARP

    @property
    def stage_bytes(self) -> int:
        left = 0 if self.halo else self.rows * self.depth * self.multiplier.factor_size
        if self.padded_halo:
            left = self.padded_halo.length * _PADDED_HALO_INPUTS * self.multiplier.factor_size * 3 // 2
        return left + self.columns * self.depth * self.multiplier.factor_size

    @property
    def shared_bytes(self) -> int:
        """The stages, whose place the products then take."""
        products = self.slices * self.rows * (self.columns + _MOST_PADDING) * self.multiplier.sum_size
        stride = self.depth * self.multiplier.factor_size + VECTOR_BYTES
        halos = _ZEROS_BYTES + self.halo.buffers * self.halo.length * stride if self.halo else 0
        return max(self.stages * self.stage_bytes + halos, products)

    @property
    def footprint(self) -> int:
        """In shared memory, with the static variables."""
        return self.shared_bytes + STATIC_BYTES * self.threads

    @property
    def left_copied(self) -> float:
        """The factors of the left side that one stage copies."""
        if self.padded_halo:
            return self.padded_halo.length * _PADDED_HALO_INPUTS
        return self.depth * (self.halo.length / self.halo.taps if self.halo else self.rows)

    def run(self, channels: int) -> int:
        """How many neighbouring factors one copy can take, if rows of `channels` follow each other."""
        return gcd(channels, VECTOR_BYTES // self.multiplier.factor_size)

    def with_halo(self, window: Window, inputs: int) -> "Tile | None":
        """This tile with one halo of the image for all its taps, if the convolution allows."""
        axes = window.rows, window.columns
        keeps_size = all(axis.stride == 1 and axis.size == axis.windows for axis in axes)
        if self.multiplier.is_exact or not keeps_size or inputs % self.depth or window.taps < _FEWEST_STAGES:
            return None
        down, along = ((axis.kernel - 1) * axis.dilation for axis in axes)
        length = self.rows + down * window.columns.size + along
        halo = Halo(8 * divide_up(length, 8), window.taps, min(2, inputs // self.depth))
        return replace(self, halo=halo, stages=min(_HALO_STAGES, window.taps + 1))

    def __str__(self) -> str:
        way = " halo" if self.halo else " padded halo" if self.padded_halo else ""
        return f"{self.multiplier.name} {self.rows}x{self.columns}x{self.depth}{way}"


@cache
def tiles(options: CudaOptions) -> list[Tile]:
    """All that fit the card."""
    every = (Tile(multiplier, *shape) for multiplier in _multipliers(options) for shape in _SHAPES)
    regular = (
        tile for tile in every if tile.multiplier is not BFLOAT16 or tile.warp_rows.bit_count() == 1
    )  # to swizzle
    return _fitted((tile for tile in regular if tile.sums <= tile.multiplier.most_sums), options)


def padded_halo_tiles(window: Window, inputs: int, options: CudaOptions) -> list[Tile]:
    """For a weight gradient, if it allows any."""
    axes = window.rows, window.columns
    if any(axis.stride > 1 for axis in axes) or inputs % _PADDED_HALO_INPUTS or window.taps not in _PADDED_HALO_TAPS:
        return []
    (height, down), (width, along) = map(_padded, axes)
    rows, multipliers = (
        window.taps * _PADDED_HALO_INPUTS,
        [multiplier for multiplier in _multipliers(options) if not multiplier.is_exact],
    )
    plain = (
        Tile(multiplier, rows, columns, rows, 16, slices, 4)
        for multiplier in multipliers
        for columns, slices in _PADDED_HALO_SHAPES
    )
    reach = 16 * divide_up(down * width + along, 16)  # a warp copies 16 pixels at a time
    return _fitted(
        (replace(tile, padded_halo=PaddedHalo(height, width, tile.depth + reach)) for tile in plain), options
    )


def _padded(axis: Axis) -> tuple[int, int]:
    """An axis's padded size, where the zeros before the next row also serve as those after this, and its reach."""
    reach = (axis.kernel - 1) * axis.dilation
    return max(axis.size + axis.before, axis.windows + max(0, reach - axis.before)), reach


def _multipliers(options: CudaOptions) -> list[Multiplier]:
    """bfloat16 needs rounded copies of the operands, so tf32 is offered beside it."""
    exact = FLOAT32 if options.precision == "float32" else FLOAT64
    return {"exact": [exact], "tf32": [TF32], "bfloat16": [BFLOAT16, TF32]}[options.products]


def _fitted(wanted: Iterable[Tile], options: CudaOptions) -> list[Tile]:
    """Each with as many of its stages as the card has room for."""
    fitted = []
    for tile in wanted:
        shallower = (replace(tile, stages=stages) for stages in range(tile.stages, _FEWEST_STAGES - 1, -1))
        fitted += [each for each in shallower if each.footprint <= options.shared_bytes][:1]
    return fitted


@dataclass(frozen=True)
class Bounds:
    """See `Image` in the generated header."""

    height: int
    width: int
    reach: int

    @staticmethod
    def of(window: Window, transposed: bool = False) -> "Bounds | None":
        """None if no read falls outside the source. A phase that is short of results reads on as if it had them."""
        sizes, reach = [], 0
        for axis in (window.rows, window.columns):
            sweep = axis.reads(transposed)
            strays = any(sweep.halo) or sweep.result_size % len(sweep.phases)
            sizes.append(sweep.source_size if strays else 0)
            if strays:
                reach = max(reach, *((len(phase.taps) - 1) * sweep.tap_step for phase in sweep.phases))
        return Bounds(sizes[0], sizes[1], reach) if any(sizes) else None


@dataclass(frozen=True)
class Side:
    """How a tile reads one operand: see `CopiedInRuns` in the generated header."""

    run: int
    reuse: float = 1  # how often a block reads each element
    bounds: Bounds | None = None

    @property
    def reused(self) -> bool:
        return self.reuse > 1


def min_blocks(tile: Tile, *sides: Side) -> int:
    """Blocks whose registers fit on a multiprocessor with no spills. It is 0 if the tile cannot read these sides."""
    multiplier = tile.multiplier
    least_copy = min(side.run for side in sides) * multiplier.factor_size
    is_narrow = least_copy < VECTOR_BYTES  # so a thread has more addresses to keep
    crowding = (
        tile.sums * multiplier.sum_size // 4 * (2 if multiplier.is_exact else 1)
    )  # the words of its sums, and their factors
    if least_copy < _LEAST_COPY_BYTES or (is_narrow and (crowding > 64 or tile.stage_bytes > _NARROW_STAGE_BYTES)):
        return 0
    if multiplier is TF32 and tile.sums == multiplier.most_sums and tile.rows > tile.threads and not tile.halo:
        return 0  # rounding takes the registers that the addresses of so many rows would need
    warps = 8 if crowding > 64 else 12 if crowding > 32 else 16
    if is_narrow or multiplier.is_exact:
        warps = max(8, warps - 4)
    return warps * WARP // tile.threads


def tiled_call(
    template: str, values: Mapping[str, object], tile: Tile, signature: Signature, grid: Grid, note: str, *sides: Side
) -> Call:
    values = {**values, "tile": tile, "left": sides[0], "right": sides[1]}
    blocks = min_blocks(tile, *sides)
    return Call(template, values, signature.parameters(), grid, tile.threads, note, tile.shared_bytes, blocks)


@dataclass(frozen=True)
class Rounded(Scratch):
    """A tensor's copy in bfloat16, in the same layout. All products that read the tensor share it."""

    tensor: Tensor


def add_factors(signature: Signature, multiplier: Multiplier, batch: int, **tensors: Tensor) -> list[Call]:
    """Makes each tensor a parameter, and gives the launches that must round them first."""
    calls = []
    for name, tensor in tensors.items():
        if multiplier is not BFLOAT16:
            signature.add("const real*", name, tensor)
            continue
        stored = storage(tensor)
        shape = stored.shape
        copy = Rounded(f"{tensor_name(stored)}_rounded", divide_up(batch_total(shape, shape.size, batch), 2), stored)
        signature.add("const bfloat16*", name, copy)
        rounding = Signature()
        rounding.add("bfloat16*", "rounded", copy)
        rounding.add("const real*", "source", stored)
        grid = grid_over(shape, shape.size, BLOCK * _ROUNDED_EACH)
        note = "Rounds an operand to bfloat16 for the tensor cores."
        values = {"width": _ROUNDED_EACH, "elements": count_text(shape, (f"Index({shape.size})", shape.size))}
        calls.append(Call("round", values, rounding.parameters(), grid, BLOCK, note, light=True))
    return calls

"""Register tiles, and what they cost. One tile serves the forward pass and both gradients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from convgen.backends.cpu.kernels.code import NO_UNROLL, Code
from convgen.backends.cpu.kernels.index import Index, Integer, as_index
from convgen.backends.cpu.machine import Setup
from convgen.graph.tensor import DType
from convgen.util.arithmetic import ceil_div

# Per cycle, on every recent core.
_LOADS = 2
_L2_BYTES = 32
_FAR_BYTES = 10  # from beyond the L2 cache

_MOST_VECTORS = 4
LEAST_SEGMENT = 64  # pixels
TRANSPOSE_CYCLES = 8  # for each vector of a block
LOOP_CYCLES = 6  # to enter and leave an inner loop


@dataclass(frozen=True)
class MultiplyAdd:
    """A tile's instruction: each lane of a sum gains `terms` products of two factors.

    `macro`, in `tile.h`, does that for a whole tile. It broadcasts the scalar factors, and loads the others.
    """

    macro: str
    scalar_type: DType
    vector_type: DType
    sum_type: DType
    terms: int
    per_cycle: float
    latency: float = 4.6  # 4 cycles, plus stalls that no spare sums can hide
    spare_registers: int = 1


FMA = MultiplyAdd("MULTIPLY_ADD", DType.REAL, DType.REAL, DType.REAL, terms=1, per_cycle=2)
_VECTOR_TYPES = {DType.REAL: "held", DType.INT32: "int32_vec"}


def bfloat16_dots(setup: Setup) -> list[MultiplyAdd]:
    """The instruction for pairs of bfloat16, if plans may use it. Tiles take a pair as one term: see `pairs.h`."""
    rate = setup.machine.bfloat16_dots * setup.allows_16_bits
    return [replace(FMA, macro="DOT_BFLOAT16", per_cycle=rate, latency=6.6)] if rate else []


def int16_dots(setup: Setup) -> list[MultiplyAdd]:
    rate = setup.machine.int16_dots * setup.allows_16_bits
    spare = 1 if rate == FMA.per_cycle else 2  # for the products, where they are added by a second instruction
    return [replace(FMA, macro="DOT_INT16", per_cycle=rate, spare_registers=spare)] if rate else []


@dataclass(frozen=True)
class Factor:
    """One side of a tile's products, with the strides to its next term, and for scalars to the next row and column."""

    start: Index
    term: Integer
    row: Integer = 0
    column: Integer = 0


@dataclass(frozen=True)
class Tile:
    """Each step multiplies `rows * columns` scalars by `vectors` vectors, into sums that stay in registers."""

    rows: int
    columns: int
    vectors: int
    multiply_add: MultiplyAdd = FMA

    @property
    def sums(self) -> int:
        return self.rows * self.columns * self.vectors

    @property
    def loads(self) -> int:
        return self.rows * self.columns + self.vectors

    def step_cycles(self, setup: Setup, vectors_in_l1: bool = True) -> float:
        """For one term of each sum."""
        traffic = 0 if vectors_in_l1 else self.vectors * setup.machine.vector_bytes / _L2_BYTES
        bound = max(self.sums / self.multiply_add.per_cycle, self.loads / _LOADS, self.multiply_add.latency, traffic)
        return (bound + 0.05 * self.loads + 0.1 * traffic) / self.multiply_add.terms  # units never overlap perfectly

    @property
    def epilogue_cycles(self) -> float:
        """To clear the sums and to store them."""
        return 20 + 3 * self.sums

    def describe(self, scalars: str, setup: Setup) -> str:
        lanes = self.vectors * setup.lanes
        return f"Tile: {self.rows}x{self.columns} {scalars} by {lanes} lanes, in {self.sums} registers."

    def constants(self, code: Code) -> list[Index]:
        return code.constants(TILE_ROWS=self.rows, TILE_COLUMNS=self.columns, TILE_VECTORS=self.vectors)

    def zero(self, code: Code, vector_type: str = "") -> None:
        """Declares the array `sums`."""
        for constant in self.constants(code):
            constant.symbols[0].use()  # the tile's macros name them
        code.unrolled_loops += 1
        code.line(f"ZERO_TILE({vector_type or _VECTOR_TYPES[self.multiply_add.sum_type]}, sums);")

    def each(self, code: Code) -> Iterator[list[Index]]:
        """An unrolled loop over the sums."""
        code.unrolled_loops += 1
        for _ in code.block("FOR_TILE(i, j, v)"):
            yield [Index(name, 0, size.low - 1) for name, size in zip("ijv", self.constants(code), strict=True)]

    def steps(self, code: Code, terms: Integer, a: Factor, b: Factor) -> Iterator[tuple[Index, list[Integer]]]:
        """The innermost loop, over the scalars `a` and the vectors `b`. Yields the term and the macro's arguments."""
        instruction = self.multiply_add
        assert (a.start.dtype, b.start.dtype) == (instruction.scalar_type, instruction.vector_type)
        scalars, vectors = code.pointer("a", a.start), code.pointer("b", b.start)
        moves = (scalars, as_index(a.term) * instruction.terms), (vectors, as_index(b.term) * instruction.terms)
        for k in code.loop("k", terms, instruction.terms, NO_UNROLL, moves):
            yield k, [scalars, a.row if self.rows > 1 else 0, a.column, vectors]

    def accumulate(self, code: Code, terms: Integer, a: Factor, b: Factor, each_step: str = "") -> None:
        """Adds `terms` products to each sum."""
        code.unrolled_loops += 2
        prefetch = code.prefetching(terms, self.sums / self.multiply_add.per_cycle)
        for _, arguments in self.steps(code, terms, a, b):
            for line in filter(None, (each_step, prefetch)):
                code.line(line)
            code.call(self.multiply_add.macro, "sums", *arguments)

    def spill(self, code: Code) -> None:
        """Declares the array `tile`, a copy that loops may index while `sums` stays in registers."""
        code.unrolled_loops += 1
        code.line("SPILL_TILE(tile, sums);")


def tiles(height: int, width: int, filters: int, setup: Setup, multiply_add: MultiplyAdd = FMA) -> Iterator[Tile]:
    """The tiles that fit the registers, with the smallest sides that cover the problem in as few tiles."""
    room = setup.machine.registers - max(setup.machine.spare_registers, multiply_add.spare_registers)
    for vectors in _sides(ceil_div(filters, setup.lanes), _MOST_VECTORS):
        scalars = (room - vectors) // vectors
        for rows in _sides(height, scalars):
            for columns in _sides(width, scalars // rows):
                yield Tile(rows, columns, vectors, multiply_add)


def even_side(size: int, most: int) -> int:
    """The smallest side that covers `size` in as few pieces as `most` does."""
    return ceil_div(size, ceil_div(size, most))


def _sides(size: int, most: int) -> list[int]:
    return sorted({even_side(size, side) for side in range(1, min(size, most) + 1)})


def weight_traffic_cycles(weights: int, setup: Setup) -> float:
    """To bring packed weights to the core once. With a single sample, even small ones have left its caches."""
    near = weights <= setup.l2_reals // 3 and setup.options.batch > setup.options.threads
    return weights * setup.real_bytes / (2 * _L2_BYTES if near else _FAR_BYTES)


def overlapped(arithmetic: float, traffic: float) -> float:
    return max(arithmetic, traffic) + 0.3 * min(arithmetic, traffic)


def segments(code: Code, width: int, channels: int, setup: Setup, unit: int = 1) -> list[Index]:
    """The length and number of a long row's pieces, which threads can share and which stay in cache."""
    length = even_side(ceil_div(width, unit), ceil_div(max(LEAST_SEGMENT, setup.l1_reals // channels), unit)) * unit
    return code.constants(SEGMENT=length, SEGMENTS=ceil_div(width, length))


def largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def folds(width: int, filters: int, setup: Setup) -> list[int]:
    """How many neighbouring pixels might share vectors, where the filters alone leave lanes idle."""
    per_pixel = ceil_div(filters, setup.lanes)
    return [1] + [
        fold
        for fold in range(2, setup.lanes + 1)
        if width % fold == 0 and ceil_div(fold * filters, setup.lanes) <= min(fold * per_pixel - 1, _MOST_VECTORS)
    ]


def fold_note(fold: int) -> str:
    return f"{fold} neighbouring pixels count as one, with a wider kernel, to fill the lanes."


AnyPlan = TypeVar("AnyPlan")


def best_of_each_kind(
    plans: Iterable[AnyPlan], kind: Callable[[AnyPlan], object], cost: Callable[[AnyPlan], float]
) -> list[AnyPlan]:
    """Cheapest first."""
    best: dict[object, AnyPlan] = {}
    for plan in sorted(plans, key=cost):
        best.setdefault(kind(plan), plan)
    return list(best.values())


def choose(candidates: Sequence[AnyPlan]) -> AnyPlan:
    """Takes the first. Every choice among plans goes through here, so that tests can force each."""
    return candidates[0]

"""Register tiles, and what they cost. One tile serves the forward pass and both gradients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from convgen.backends.cpu.machine import Setup, ceil_div

# Per cycle, on every recent core.
_MULTIPLY_ADDS = 2
_LOADS = 2
_L2_BYTES = 32
_FAR_BYTES = 10  # from beyond the second cache
_MULTIPLY_ADD_LATENCY = 4.6  # 4, but with no sums to spare every delay shows

_MOST_VECTORS = 4
TRANSPOSE_CYCLES = 8  # for each vector of a block
LOOP_CYCLES = 6  # to enter and leave an inner loop


@dataclass(frozen=True)
class Tile:
    """Each step multiplies `rows * columns` scalars by `vectors` vectors, into sums that stay in registers."""

    rows: int
    columns: int
    vectors: int

    @property
    def sums(self) -> int:
        return self.rows * self.columns * self.vectors

    @property
    def loads(self) -> int:
        return self.rows * self.columns + self.vectors

    def step_cycles(self, setup: Setup, vectors_in_l1: bool = True) -> float:
        streaming = 0 if vectors_in_l1 else self.vectors * setup.machine.vector_bytes / _L2_BYTES
        bound = max(self.sums / _MULTIPLY_ADDS, self.loads / _LOADS, _MULTIPLY_ADD_LATENCY, streaming)
        return bound + 0.05 * self.loads + 0.1 * streaming  # units never overlap perfectly

    @property
    def ending_cycles(self) -> float:
        """To clear the sums and put them away."""
        return 20 + 3 * self.sums

    @property
    def constants(self) -> dict[str, int]:
        return {"TILE_ROWS": self.rows, "TILE_COLUMNS": self.columns, "TILE_VECTORS": self.vectors}

    def describe(self, scalars: str, setup: Setup) -> str:
        return (
            f"Tile: {self.rows}x{self.columns} {scalars} by {self.vectors * setup.lanes} lanes, so {self.sums} of"
            f" {setup.machine.registers} registers hold sums, and a step loads {self.loads} values for them."
        )


def tiles(height: int, width: int, filters: int, setup: Setup) -> Iterator[Tile]:
    """The tiles that fit the registers, with the smallest sides that cover the problem in as few tiles."""
    for vectors in _sides(ceil_div(filters, setup.lanes), _MOST_VECTORS):
        scalars = (setup.machine.registers - setup.machine.spare_registers - vectors) // vectors
        for rows in _sides(height, scalars):
            for columns in _sides(width, scalars // rows):
                yield Tile(rows, columns, vectors)


def even_side(size: int, most: int) -> int:
    """The smallest side that covers `size` in as few pieces as `most` does."""
    return ceil_div(size, ceil_div(size, most))


def _sides(size: int, most: int) -> list[int]:
    return sorted({even_side(size, side) for side in range(1, min(size, most) + 1)})


def streaming_cycles(weights: int, setup: Setup) -> float:
    """To bring packed weights to the core once. With a single sample, even small ones have left its caches."""
    near = weights <= setup.l2_reals // 3 and setup.options.batch > setup.options.threads
    return weights * setup.real_bytes / (2 * _L2_BYTES if near else _FAR_BYTES)


def overlapped(arithmetic: float, streaming: float) -> float:
    return max(arithmetic, streaming) + 0.3 * min(arithmetic, streaming)


def segments(width: int, channels: int, setup: Setup, unit: int = 1) -> dict[str, int]:
    """Cuts a long row into pieces that threads can share, and that stay in cache for all their channels."""
    length = even_side(ceil_div(width, unit), ceil_div(max(64, setup.l1_reals // channels), unit)) * unit
    return {"SEGMENT": length, "SEGMENTS": ceil_div(width, length)}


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


Plan = TypeVar("Plan")


def best_of_each_kind(
    plans: Iterable[Plan], kind: Callable[[Plan], object], cost: Callable[[Plan], float]
) -> list[Plan]:
    """Cheapest first."""
    best: dict[object, Plan] = {}
    for plan in sorted(plans, key=cost):
        best.setdefault(kind(plan), plan)
    return list(best.values())


def choose(candidates: Sequence[Plan]) -> Plan:
    """Every choice among plans goes through here, so that tests can force each."""
    return candidates[0]

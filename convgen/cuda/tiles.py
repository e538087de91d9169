"""The tiles of a matrix product, and estimates of time that choose among them and the direct loops."""

from dataclasses import dataclass

import numpy as np

from convgen.cuda.plan import BLOCK, MULTIPROCESSORS, SHARED_BYTES, divide_up
from convgen.runtime.engine import Precision

LAUNCH_CYCLES = 4000
_LANES = 128  # instructions that a multiprocessor issues in a cycle, counted by thread
_MEMORY_CYCLES = 500  # the wait for one load from global memory
_FETCH = 12  # instructions to locate an operand, load it and put it in shared memory
_DIRECT_PRODUCT = 12  # likewise for one product straight from memory, which takes two loads
_LOADS_IN_FLIGHT = 8  # for one thread of a direct loop
_RUN_BYTES = 64  # a tile's depth: two whole memory sectors from each row
_MERGE_BYTES = BLOCK * 4 * 8  # shared memory that an epilogue's sums and moments may need


@dataclass(frozen=True)
class Tile:
    """A block's share of the products. Each thread keeps `thread_rows` x `thread_columns` of them in registers."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    def cycles(self, blocks: int, depth: int) -> float:
        """A round of a block takes as long as its loads, or as all the instructions on its multiprocessor.

        The two never overlap fully.
        """
        products = self.thread_rows * self.thread_columns
        shared_loads = self.thread_rows + self.thread_columns  # 16 bytes each, at a quarter of the rate
        instructions = self.depth * (self.threads * (products + shared_loads) + _FETCH * (self.rows + self.columns))
        busy = divide_up(blocks, MULTIPROCESSORS) * instructions / _LANES
        return (divide_up(depth, self.depth) + 1) * (max(busy, _MEMORY_CYCLES) + min(busy, _MEMORY_CYCLES) / 4)


def tiles(precision: Precision) -> list[Tile]:
    """Those that fit in shared memory, which holds two rounds of operands, and then the products."""
    width = np.dtype(precision).itemsize
    depth = _RUN_BYTES // width
    shapes = [(128, 64, 8, 4), (64, 64, 4, 4), (128, 32, 4, 4), (128, 16, 4, 4), (32, 32, 2, 2), (32, 16, 2, 2)]
    return [
        Tile(rows, columns, depth, thread_rows, thread_columns)
        for rows, columns, thread_rows, thread_columns in shapes
        if rows * columns * width + _MERGE_BYTES <= SHARED_BYTES
    ]


def direct_cycles(products: int, chain: int, scatter: int = 1) -> float:
    """`chain` of the products are made in turn by one thread. A warp's load takes `scatter` memory transactions."""
    busy = products * _DIRECT_PRODUCT * scatter / (_LANES * MULTIPROCESSORS)
    return max(busy, _MEMORY_CYCLES * chain / _LOADS_IN_FLIGHT)

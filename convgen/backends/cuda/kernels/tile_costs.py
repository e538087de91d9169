"""Estimates of a GEMM's time, in cycles. They come from an H100's published rates, and only rank plans."""

from dataclasses import dataclass

from convgen.backends.cuda.kernels.gpu import LAUNCH_CYCLES, MULTIPROCESSORS, WARP
from convgen.backends.cuda.kernels.grids import batch_total
from convgen.backends.cuda.kernels.plan import CudaOptions
from convgen.backends.cuda.kernels.tiles import BFLOAT16, FLOAT32, Side, Tile, min_blocks
from convgen.graph.tensor import Shape
from convgen.util.arithmetic import ceil_div

_A100_MULTIPROCESSORS = 108

# What one multiprocessor does in a cycle.
_PRODUCTS = {"float64": 64, "tf32": 640, "bfloat16": 1280}  # mma.sync reaches 63% of the peak
_INSTRUCTIONS = 4  # each for a warp
_SHARED_BYTES = 128
_CACHE_BYTES = 28  # from the L2 cache, while all the others read too
_MEMORY_BYTES = 12

_LOAD_CYCLES = 700  # the wait for global memory
_BARRIER_CYCLES = 60  # a barrier, and the first read after it
_CAST_CYCLES = 500  # for the weights, whose cast joins another launch
_OVERLAP = 0.75  # how much of the lesser demands on a multiprocessor hides behind the greatest

# Instructions, as counted in the disassembly.
_PER_STAGE = 45
_PER_COPY = 4
_PER_PADDED_HALO_COPY = 24  # more, since both sides locate their pixels in each stage
_PER_BLOCK = 200
_PER_RESULT = 6


def multiprocessors(options: CudaOptions) -> int:
    """One block too many for a wave doubles its time, so an A100 is not given the nominal number."""
    return _A100_MULTIPROCESSORS if options.architecture == 80 else MULTIPROCESSORS


@dataclass(frozen=True)
class Work:
    """A launch of `blocks` tiles, each `depth` deep. Only the fraction `filled` of their results exist."""

    tile: Tile
    left: Side
    right: Side
    blocks: int
    depth: int
    filled: float

    def cycles(self, options: CudaOptions) -> float:
        """Blocks on one multiprocessor share its rates, but their waits overlap. The fullest one sets the time."""
        tile = self.tile
        stages = ceil_div(self.depth, tile.depth)
        results = tile.rows * tile.columns * self.filled
        epilogue = max(
            (_PER_BLOCK * tile.threads + (_PER_RESULT + tile.slices) * results) / WARP / _INSTRUCTIONS,
            results * tile.multiplier.sum_size / _CACHE_BYTES,
        )
        each_stage, instructions = self._stage()
        busy = stages * each_stage + epilogue
        # A lone warp issues an instruction in about every other cycle.
        lone_stage = max(each_stage, 2 * instructions / (tile.threads // WARP), _LOAD_CYCLES / (tile.stages - 1))
        first_halo = tile.halo.length * tile.depth * tile.multiplier.factor_size / _CACHE_BYTES if tile.halo else 0
        alone = first_halo + 2 * _LOAD_CYCLES + stages * (lone_stage + _BARRIER_CYCLES) + 2 * epilogue
        share = ceil_div(self.blocks, multiprocessors(options))
        at_once = min(min_blocks(tile, self.left, self.right), options.shared_bytes // tile.footprint)
        return _overlapped(share * busy, ceil_div(share, at_once) * alone)

    def _stage(self) -> tuple[float, float]:
        """The cycles for which one stage keeps a multiprocessor busy, and its instructions."""
        tile, multiplier = self.tile, self.tile.multiplier
        products = tile.rows * tile.columns * tile.depth
        factors_read = products // tile.warp_columns + products // tile.warp_rows
        sides = (self.left, tile.left_copied), (self.right, tile.columns * tile.depth)
        copies = sum(factors / side.run for side, factors in sides) / WARP
        stored = sum(factors for _, factors in sides) * multiplier.factor_size
        fetched = sum(factors / side.reuse for side, factors in sides) * multiplier.factor_size
        reads = factors_read * multiplier.factor_size / (16 * WARP)
        if multiplier.is_exact:
            arithmetic, reads = products / WARP, reads * 6  # 4 or 8 lanes read each factor
        else:
            rounding = 0 if multiplier is BFLOAT16 else factors_read / WARP
            arithmetic = products * multiplier.factor_size / (16 * 8 * 32) + rounding
        instructions = arithmetic + reads + _PER_COPY * copies + _PER_STAGE * tile.threads / WARP
        instructions += _PER_PADDED_HALO_COPY * tile.left_copied / self.left.run / WARP if tile.padded_halo else 0
        # What is found in the L1 cache crosses the same bus as shared memory does, once each way.
        shared = (factors_read * multiplier.factor_size + 2 * stored - fetched) / _SHARED_BYTES + copies
        multiplying = 0 if multiplier is FLOAT32 else products / _PRODUCTS[multiplier.name]  # FMAs are bound by issue
        demands = multiplying, instructions / _INSTRUCTIONS, shared, fetched / _CACHE_BYTES
        return _overlapped(*sorted(demands)[-2:]), instructions


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + (1 - _OVERLAP) * min(first, second)


def cast_cycles(tile: Tile, batch: int, *operands: Shape) -> float:
    """The kernel that makes a tensor also stores its cast, which in training serves two products."""
    if tile.multiplier is not BFLOAT16:
        return 0
    elements = sum(batch_total(shape, shape.size, batch) for shape in operands)
    return _CAST_CYCLES + elements * tile.multiplier.factor_size / (_MEMORY_BYTES * MULTIPROCESSORS) / 2


def merge_cycles(tile: Tile, parts: int, size: int) -> float:
    """For the launch that adds up the parts of a split sum."""
    if parts == 1:
        return 0
    return LAUNCH_CYCLES + parts * size * tile.multiplier.sum_size / (_MEMORY_BYTES * MULTIPROCESSORS)

"""What the vector convolutions share: the cost of a tile of sums, and the layout of its weights."""

from math import prod

from convgen.backends.cpu.machine import AVX512
from convgen.backends.int8.call import padded
from convgen.backends.int8.instructions import Instructions
from convgen.backends.int8.phases import Phase
from convgen.graph.network import Array
from convgen.util.arithmetic import ceil_div

L1_BYTES, L2_BYTES = AVX512.l1_bytes, AVX512.l2_bytes
_REQUANTIZING = 2.2  # cycles for a vector of sums
_LATENCY = 4  # of a dot product
_L2_BYTES_A_CYCLE, _FAR_BYTES_A_CYCLE = 32, 10
_UNROLLED = 16  # dot products in one turn of the inner loop. With many more, gcc spills the sums


def step_cycles(rows: int, vectors: int, instructions: Instructions, *, loads_each: bool = False) -> float:
    """To multiply one group of terms. With `loads_each`, no two products have the same terms."""
    products = rows * vectors / instructions.dots
    loads = (vectors + rows * (vectors if loads_each else 1)) / 2
    return max(products, loads, _LATENCY) + loads / 16


def finishing_cycles(phase: Phase) -> float:
    """For each vector of sums."""
    return _REQUANTIZING / prod(walk.pool for walk in phase.walks)


def widths(filters: int, vectors: int, instructions: Instructions) -> list[tuple[int, int]]:
    """How many tiles of filters have how many vectors."""
    whole, rest = divmod(ceil_div(filters, instructions.lanes), vectors)
    return [(whole, vectors)] + [(1, rest)] * (rest > 0)


def fetching_cycles(size: float) -> float:
    """To read so many bytes that are read again and again."""
    return 0 if size <= L1_BYTES else size / (_L2_BYTES_A_CYCLE if size <= L2_BYTES / 2 else _FAR_BYTES_A_CYCLE)


def unrolled(dots: int, sums: int) -> int:
    most = max(1, _UNROLLED // sums)
    return max(count for count in range(1, most + 1) if dots % count == 0)


def packed(weights: Array, width: int, group: int) -> Array:
    """From [group of filters][filter][run][term] to [tile][run][dot product][filter in the tile][term in the dot]."""
    whole = padded(weights, width, 1, group)
    runs, terms = whole.shape[2:]
    return whole.reshape(-1, width, runs, terms // group, group).transpose(0, 2, 3, 1, 4)

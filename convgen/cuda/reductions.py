"""Sums, maxima and moments across threads. They merge in a fixed order, so a run always gives the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convgen.cuda.plan import BLOCK, BUSY_BLOCKS, WARP, Call, Scratch, Signature, divide_up, power_of_two
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda_module import Grid

_FEWEST_ROWS = 4  # for a thread to gather; with fewer, merging costs more than gathering
_UNSPLIT = 4  # a thread gathers up to this many times the fewest, where that saves the launch of a merge


class Accumulator(NamedTuple):
    """A struct of the generated header. `results` are the members that give its first and second result."""

    type: str
    size: int
    results: tuple[str, ...]


ACCUMULATORS = {
    "sum": Accumulator("Sum", 1, (".total",)),
    "max": Accumulator("Peak", 1, (".peak",)),
    "moments": Accumulator("Moments", 3, (".mean", ".variance()")),
}


@dataclass(frozen=True)
class Gathered:
    """One reduction as a template sees it. `stores` pairs a pointer with what goes there."""

    type: str
    name: str
    term: str
    stores: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Spread:
    """Blocks of `lanes` neighbouring columns, whose threads share out `span` rows of each."""

    threads: int
    lanes: int
    column_tiles: int
    span: int
    parts: int  # blocks that it takes to cover all rows

    @property
    def turns(self) -> int:
        """Rows that one thread gathers."""
        return self.span * self.lanes // self.threads


def spread(rows: int, columns: int, repeats: int = 1, fewest: int = _FEWEST_ROWS) -> Spread:
    """For `repeats` reductions of a matrix to one row. Where it can, a thread gathers `fewest` rows or more."""
    lanes = min(WARP, power_of_two(columns))
    threads = min(BLOCK, max(WARP, lanes * power_of_two(divide_up(rows, fewest))))
    column_tiles = divide_up(columns, lanes)
    turns = divide_up(rows, threads // lanes)
    if turns > _UNSPLIT * fewest:
        turns = max(fewest, divide_up(turns, divide_up(BUSY_BLOCKS, column_tiles * repeats)))
    span = turns * (threads // lanes)
    return Spread(threads, lanes, column_tiles, span, divide_up(rows, span))


@dataclass(frozen=True)
class Parts:
    """A launch leaves `each` rows of partial results for each tile of `grid`, or else for each sample."""

    columns: int
    each: int
    grid: Grid | None


class Reducer:
    """Takes a launch's reductions to their tensors: at once or, with `parts`, through a second launch."""

    def __init__(self, signature: Signature, batch: int, parts: Parts | None = None) -> None:
        self._signature = signature
        self._batch = batch
        self._parts = parts
        self._merge = Signature()
        self._merged: list[Gathered] = []

    def gather(self, kind: str, term: str, results: Sequence[Tensor]) -> Gathered:
        accumulator, parts = ACCUMULATORS[kind], self._parts
        if parts is None:
            return _stored(self._signature, accumulator, term, results)
        rows = parts.each * (parts.grid.tiles(self._batch) if parts.grid else self._batch)
        scratch = Scratch(rows * parts.columns * accumulator.size)
        role = results[0].role
        source = self._merge.add(f"const {accumulator.type}*", self._merge.namer.fresh(f"{role}_parts"), scratch)
        self._merged.append(_stored(self._merge, accumulator, source, results))
        name = self._signature.namer.fresh(f"own_{role}")
        pointer = self._signature.add(f"{accumulator.type}*", self._signature.namer.fresh(f"{role}_parts"), scratch)
        return Gathered(accumulator.type, name, term, ((pointer, ""),))

    def merge_calls(self) -> list[Call]:
        parts = self._parts
        if parts is None or not self._merged:
            return []
        rows = parts.each * (parts.grid.tiles(self._batch) if parts.grid else 1)
        readers = min(2 * WARP, power_of_two(divide_up(rows, 2 * _FEWEST_ROWS)))  # threads to a column
        lanes = min(BLOCK // readers, power_of_two(parts.columns))
        tiles = divide_up(parts.columns, lanes)
        values = {"parts": parts, "lanes": lanes, "column_tiles": tiles, "reductions": self._merged}
        grid = Grid(0, 1, copies=tiles) if parts.grid else Grid(1, 0, copies=tiles)
        note = "Merges the partial results of the launch before, always in the same order."
        return [Call("merge", values, self._merge.parameters(), grid, max(WARP, lanes * readers), note)]


def _stored(signature: Signature, accumulator: Accumulator, term: str, results: Sequence[Tensor]) -> Gathered:
    pointers = [signature.tensor("real*", tensor) for tensor in results]
    name = signature.namer.fresh(f"own_{results[0].role}")
    return Gathered(accumulator.type, name, term, tuple(zip(pointers, accumulator.results, strict=False)))


def split(grid: Grid, columns: int, batch: int) -> tuple[Grid, Parts | None]:
    """For a reduction over the batch by the tiles of `grid`. A lone tile needs no merge, but must always run."""
    if grid.tiles(batch) == 1:
        return Grid(0, 1, copies=grid.copies), None
    return grid, Parts(columns, 1, grid)

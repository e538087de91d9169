"""Generated code cannot be interrupted, so long work goes to it in short slices."""

from collections.abc import Iterator
from time import perf_counter

from convgen.distributed.process_group import SINGLE_PROCESS, ProcessGroup

SLICE_SECONDS = 0.05
_MAX_GROWTH = 8


class TimeSlicer:
    """Learns how many batches fit in a slice. Slices hold whole batches, so their sizes never change a result.

    All ranks get the same slices.
    """

    def __init__(self, batch: int, world: ProcessGroup = SINGLE_PROCESS) -> None:
        self._batch, self._world = batch, world
        self._batches = 1

    def slices(self, count: int, seconds: float = SLICE_SECONDS, *, most: int | None = None) -> Iterator[slice]:
        """Yields slices of `range(count)`. It times the caller's work on each, to size the next to about `seconds`.

        A slice of several batches has at `most` so many samples.
        """
        start = 0
        while start < count:
            batches = self._batches if most is None else max(1, min(self._batches, most // self._batch))
            stop, began = min(count, start + batches * self._batch), perf_counter()
            if stop == count - 1 and self._batch > 1:  # a sample that comes alone would get a plan of its own
                stop = count
            yield slice(start, stop)
            taken = max(1e-6, *self._world.allgather(perf_counter() - began))
            fitting = (stop - start) / self._batch * seconds / taken
            self._batches = max(1, min(int(fitting), self._batches * _MAX_GROWTH))
            start = stop

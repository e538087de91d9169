"""The processes that train one model together. Cheap to import: MPI is loaded only where a launcher started several."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from convgen.errors import Error
from convgen.util import progress

if TYPE_CHECKING:
    from convgen.runtime.engine import Array

Result = TypeVar("Result")


class ProcessGroup:
    """A group of one process. Every rank of a larger one must make the same calls in the same order, `note` apart."""

    rank, size = 0, 1
    local_rank = 0  # among those on its machine
    core_sharers = 1  # the ranks that may run on its cores

    @property
    def is_root(self) -> bool:
        """One rank prints, and writes the run folder."""
        return self.rank == 0

    def note(self, text: str) -> None:
        if self.is_root:
            progress.note(text)

    def allreduce(self, values: "Array") -> None:
        """Sums the values over all ranks, in place."""

    def allgather(self, value: Result) -> list[Result]:
        return [value]

    def run_on_root(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0, and broadcasts its result or its `Error`."""
        return work()

    def failing_together(self) -> AbstractContextManager[None]:
        """A rank that fails alone within this ends the job, as the others would wait for it forever."""
        return nullcontext()


SINGLE_PROCESS = ProcessGroup()


def launched_size() -> int:
    """By what the launchers of MPICH, Open MPI and Slurm tell their ranks."""
    names = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"] + ["SLURM_STEP_NUM_TASKS"] * ("PMIX_RANK" in os.environ)
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), 1)


@cache
def launched_world() -> ProcessGroup:
    size = launched_size()
    if size <= 1:
        return SINGLE_PROCESS
    try:
        from convgen.distributed.mpi import MpiGroup
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise Error(f"training on {size} ranks needs MPI: {cause}. Install convgen with its `mpi` extra") from error
    world = MpiGroup()
    if world.size != size:
        raise Error(
            f"the launcher started {size} ranks, but the MPI library sees {world.size}. "
            "Use the mpiexec that belongs to the library that mpi4py loads"
        )
    return world

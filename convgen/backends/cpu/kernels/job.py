"""A planned kernel: one C function, and the tensors that it is called on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from convgen.backends.common.names import kernel_name, kernel_summary, operation_name
from convgen.backends.cpu.kernels.code import C_TYPES, Code
from convgen.backends.cpu.kernels.index import Index
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import AxisReads
from convgen.graph.passes.fusion import Kernel
from convgen.graph.tensor import DType, Origin, Primitive, Shape, Tensor

Body: TypeAlias = Callable[[Code], None]


@dataclass(frozen=True)
class Helper(Primitive):
    """Memory that a plan needs beside the graph's tensors, such as packed weights or a padded copy."""


@dataclass(frozen=True)
class Ring(Helper):
    """The last few rows of a tensor inside a chain."""


@dataclass(frozen=True)
class PartialSums(Primitive):
    """Copies of a result, each summed over a part of the batch. A later job adds them up."""

    copies: int


@dataclass(frozen=True)
class PerShare(PartialSums):
    """Each share of the job is given a zeroed copy of its own."""


@dataclass(frozen=True)
class Private(Primitive):
    """A thread's working space during one call."""


def c_type(tensor: Tensor) -> str:
    return C_TYPES[tensor.dtype]


def private(owner: Tensor, role: str, size: int, dtype: DType = DType.REAL) -> Tensor:
    return Tensor(Shape((), size, batched=False), Private(), owner.origin, role, dtype)


def helper(owner: Tensor, role: str, shape: Shape, dtype: DType = DType.REAL) -> Tensor:
    return Tensor(shape, Helper(), owner.origin, role, dtype)


def partial_sums(owner: Tensor, role: str, size: int, op: PartialSums, dtype: DType = DType.REAL) -> Tensor:
    return Tensor(Shape((), size, batched=False), op, owner.origin, role, dtype)


def per_share(owner: Tensor, role: str, size: int, setup: Setup, dtype: DType = DType.REAL) -> Tensor:
    return partial_sums(owner, role, size, PerShare(setup.shares), dtype)


@dataclass(frozen=True)
class Rows:
    """How a job can make one row of its result at a time, from a few of its `source`. In 3-D a row is a plane.

    `body` takes the row's number, and how many rows the buffers of the source and of the result hold, as rings.
    """

    reads: AxisReads
    body: Callable[[Code, Index, int, int], None]
    may_write_ring: bool


@dataclass(frozen=True, eq=False)
class Job:
    name: str  # says which layer it is for
    operation: str  # the name of a function that several layers share: what it does, and on what shape
    algorithm: str  # as the profile shows it
    comments: list[str]
    body: Body
    reads: Mapping[str, Tensor]  # by parameter name
    writes: Mapping[str, Tensor]
    sizes: Mapping[str, int | str] = field(default_factory=dict)  # arguments, so that other shapes share the code
    converts: Collection[str] = ()  # the `reads` that may have any element type; the others must be real
    takes_as_is: Collection[Tensor] = ()  # operands that it would not have to convert if they were stored in bfloat16
    support: Mapping[str, list[str]] = field(default_factory=dict)  # statements of the transforms that it calls
    header: str = ""  # a template with C functions that it calls, and that other jobs do without
    cycles: float = 0  # estimated, per sample; 0 where moving its tensors is all the work
    multiply_adds: float = 0  # per sample, as its algorithm needs them
    speedup: float = 1  # of its instruction for those, over that for reals
    spare_cycles: float = 0  # per sample, of the innermost loops whose arithmetic can hide prefetches
    prefetch_rate: float = 0  # cache lines for each of those cycles, as the schedule chose
    wanted_samples: int = 1  # a chunk of fewer is slow
    band_unit: int = 0  # if it is pointwise and so takes any run of pixels: the multiple that it should get
    band: int = 0  # the most pixels that a call gets, if the schedule chose bands in place of samples
    whole_batch: bool = False  # threads must split this job, not the samples
    shares: int = 0  # that its work is cut into; 0 where the schedule may choose
    split_channels: int = 0  # its channels, if each result needs only its own channel, and shares split their vectors
    runs_late: bool = False  # it is a cheap pass over other jobs' operands, so it runs as late as it can
    overread: int = 0  # how far past a tensor's end it may read, beyond one vector
    leads: Mapping[str, int] = field(default_factory=dict)  # in reals, for the `reads` that its results may overlap
    exact_leads: Mapping[str, int] = field(default_factory=dict)  # shorter ones, that a result must keep exactly
    rows: Rows | None = None
    members: tuple[Tensor, ...] = ()  # what it computes, where it does not write all of that
    may_be_nontemporal: tuple[str, ...] = ()  # the `writes` that are large enough to bypass the caches
    nontemporal: tuple[str, ...] = ()  # those of them that the schedule chose

    @property
    def origins(self) -> list[Origin]:
        return [tensor.origin for tensor in self.members or self.writes.values() or self.reads.values()]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.reads.values(), *self.writes.values())


def is_batched(job: Job) -> bool:
    return any(tensor.shape.batched for tensor in job.tensors)


def estimated_cycles(job: Job, setup: Setup) -> float:
    """For a whole batch, on one thread."""
    copied = [t.shape for t in job.reads.values() if isinstance(t.op, PartialSums) for _ in range(t.op.copies - 1)]
    return job.cycles * setup.options.batch or setup.moving_cycles([*(t.shape for t in job.tensors), *copied])


def main_job(
    kernel: Kernel,
    algorithm: str,
    body: Body,
    reads: Mapping[str, Tensor],
    writes: Mapping[str, Tensor],
    notes: Sequence[str] = (),
    **fields: Any,
) -> Job:
    """The job that is named after a kernel, as against those that pack, pad or add up for it."""
    comments = [*kernel_summary(kernel), *notes]
    return Job(kernel_name(kernel), operation_name(kernel), algorithm, comments, body, reads, writes, **fields)


def side_job(
    owner: Tensor, action: str, comment: str, body: Body, reads: Mapping[str, Tensor], result: Mapping[str, Tensor]
) -> Job:
    """A job that prepares an operand for the kernel that makes `owner`."""
    source, *_ = reads.values()
    name, operation = f"{owner.origin.name}_{action}", f"{action}_{source.shape}"
    return Job(name, operation, action.replace("_", " "), [comment], body, reads, result, runs_late=True)

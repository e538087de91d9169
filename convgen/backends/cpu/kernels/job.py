"""A planned kernel: one C function, and the tensors that it is called on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from convgen.graph.tensor import DType, Origin, Primitive, Shape, Tensor


@dataclass(frozen=True)
class Helper(Primitive):
    """Memory that a plan needs beside the graph's tensors."""


@dataclass(frozen=True)
class PerTask(Primitive):
    """Each task adds to a zeroed copy of its own, and a later job combines the copies."""


@dataclass(frozen=True)
class Private(Primitive):
    """A thread's working space during one call."""


def stored_type(tensor: Tensor) -> DType:
    """The type of a tensor's elements in memory."""
    return DType.REAL


def c_type(tensor: Tensor) -> str:
    return "real"


def private(owner: Tensor, role: str, size: int) -> Tensor:
    return Tensor(Shape((), size, batched=False), Private(), owner.origin, role)


def helper(owner: Tensor, role: str, shape: Shape, dtype: DType = DType.REAL) -> Tensor:
    return Tensor(shape, Helper(), owner.origin, role, dtype)


def per_task(owner: Tensor, role: str, size: int) -> Tensor:
    return Tensor(Shape((), size, batched=False), PerTask(), owner.origin, role)


@dataclass(frozen=True, eq=False)
class Job:
    """`template` gives the function's body from `constants`, which it sees as C names, and from `values`."""

    name: str
    comments: list[str]
    template: str
    constants: Mapping[str, int]
    reads: Mapping[str, Tensor]  # by parameter name
    writes: Mapping[str, Tensor]
    values: Mapping[str, object] = field(default_factory=dict)
    support: Mapping[str, list[str]] = field(default_factory=dict)  # statements of the transforms that it calls
    cycles: float = 0  # estimated, per sample; 0 where moving its tensors is all the work
    multiply_adds: int = 0  # per sample, as its algorithm needs them
    wanted_samples: int = 1  # a chunk of fewer is slow
    whole_batch: bool = False  # threads must split this job, not the samples
    prepares: bool = False  # it is a cheap pass over other jobs' operands, so it runs as late as it can
    overread: int = 0  # how far past a tensor's end it may read, beyond one vector
    members: tuple[Tensor, ...] = ()  # what it computes, where it does not write all of that
    may_be_nontemporal: tuple[str, ...] = ()  # the `writes` that are large enough to bypass the caches
    nontemporal: tuple[str, ...] = ()  # those of them that the schedule chose

    @property
    def origins(self) -> list[Origin]:
        return [tensor.origin for tensor in self.members or self.writes.values() or self.reads.values()]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.reads.values(), *self.writes.values())

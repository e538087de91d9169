"""One launch in which each block carries a sample through many kernels, with its tensors in shared memory."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from convgen.backends.common.arena import place
from convgen.backends.common.names import Namer, tensor_name
from convgen.backends.cuda.kernels.plan import (
    MEGAKERNEL_THREADS,
    SAMPLES,
    Buffer,
    Call,
    CudaOptions,
    Job,
    Parameter,
    Scratch,
    vector_width,
)
from convgen.backends.cuda.kernels.tiles import Rounded
from convgen.graph.state import aligned
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda.module import Argument, Grid

_STATIC_BYTES = 44 * 1024  # the most that the merges of a megakernel's threads can need
_UNROLLED_MAPS = 4
_MOST_SHARED_BYTES = 128 * 1024  # the rest of the cache is for the weights


@dataclass(frozen=True)
class Stage:
    job: Job
    blocks: int  # that it would take on its own, and that this one block works through in turn
    unrolled: int
    arguments: list[str]


@dataclass(frozen=True)
class Copy:
    """Between shared and global memory."""

    destination: str
    source: str
    size: int
    width: int


@dataclass
class Interval:
    """What goes on between two barriers."""

    jobs: list[Job] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    exports: list[Copy] = field(default_factory=list)
    awaits_weights: bool = False  # at its end


def shared_room(options: CudaOptions) -> int:
    """In elements."""
    return min(_MOST_SHARED_BYTES, options.shared_bytes - _STATIC_BYTES) // options.real_bytes


def prologue_size(jobs: Sequence[Job]) -> int:
    return sum(aligned(tensor.shape.size) for job in jobs for tensor in _results(job))


def megakernel_call(prologue: list[Job], stages: list[Job], wanted: Container[Buffer], options: CudaOptions) -> Call:
    """Every block works the `prologue` out for itself, and one more block stores it. Others read what is `wanted`."""
    prologue = [Job(job.name, job.summary, job.prologue, needs=job.needs) for job in prologue if job.prologue]
    opening, body = _intervals(prologue), _intervals(stages)
    megakernel = _Megakernel(opening, body, wanted, options)
    for interval, following in zip(body, [*body[1:], closing := Interval()], strict=True):
        following.exports = megakernel.exports(interval.jobs)
    for interval in (*opening, *body):
        interval.stages = [megakernel.stage(job) for job in interval.jobs]
    for interval, following in pairwise([*opening, *body]):
        if any(parameter.buffer in megakernel.fetched for job in following.jobs for parameter in job.call.parameters):
            interval.awaits_weights = True
            break
    values = {
        "fetches": megakernel.fetches(stages[0]),
        "opening": opening,
        "prologue_exports": megakernel.exports(prologue),
        "body": [*body, closing] if closing.exports else body,
        "shared": megakernel.shared.values(),
    }
    parameters = megakernel.parameters()
    shared_bytes = megakernel.shared_size * options.real_bytes
    grid = Grid(1, 1 if prologue else 0)
    names = (*(parameter.name for parameter in parameters), *(name for name, _ in megakernel.shared.values()))
    return Call(
        "megakernel", values, parameters, grid, MEGAKERNEL_THREADS, "", shared_bytes, min_blocks=1, layer_names=names
    )


def _results(job: Job) -> list[Tensor]:
    return [p.buffer for p in job.call.parameters if p.is_written and isinstance(p.buffer, Tensor)]


def _intervals(jobs: list[Job]) -> list[Interval]:
    intervals: list[Interval] = []
    for job in jobs:
        if not intervals or any(p.buffer in _results(o) for o in intervals[-1].jobs for p in job.call.parameters):
            intervals.append(Interval())
        intervals[-1].jobs.append(job)
    return intervals


def _weights(intervals: list[Interval], made: Container[Tensor]) -> list[Tensor]:
    """What all samples read after the first barrier, smallest first. Fetched early, it keeps no stage waiting."""
    reads = [[p.buffer for job in interval.jobs for p in job.call.parameters] for interval in intervals]
    later = dict.fromkeys(buffer for buffers in reads[1:] for buffer in buffers if buffer not in reads[0])
    tensors = [buffer for buffer in later if isinstance(buffer, Tensor) and buffer not in made]
    # A lone number may lie anywhere in the state, and a copy takes 16 aligned bytes.
    return sorted((t for t in tensors if not t.shape.batched and t.shape.size > 1), key=lambda t: t.shape.size)


class _Megakernel:
    """Settles where each of the stages' buffers lies, and what it is called."""

    def __init__(
        self, opening: list[Interval], body: list[Interval], wanted: Container[Buffer], options: CudaOptions
    ) -> None:
        self._wanted, self._precision = wanted, options.precision
        self._namer = Namer(["feed", "samples", "sample", "block", "shared"])
        self._parameters: dict[Buffer, Parameter] = {}
        common = [tensor for interval in opening for job in interval.jobs for tensor in _results(job)]
        uses = [[p for job in interval.jobs for p in job.call.parameters] for interval in body]
        made = [[tensor for job in interval.jobs for tensor in _results(job)] for interval in body]
        read = {parameter.buffer for parameters in uses for parameter in parameters if not parameter.is_written}
        # A tensor is exported in the interval after its making, and what all samples share is kept throughout.
        moments: list[list[Buffer]] = [
            [*common, *earlier, *(parameter.buffer for parameter in parameters)]
            for earlier, parameters in zip([[], *made], [*uses, []], strict=True)
        ]
        own = sorted((tensor for tensors in made for tensor in tensors if tensor in read), key=lambda t: t.shape.size)
        while True:
            sizes: dict[Buffer, int] = {t: t.shape.size * options.real_bytes for t in (*common, *own)}
            in_bytes, size = place(moments, sizes)
            offsets = {buffer: offset // options.real_bytes for buffer, offset in in_bytes.items()}
            self.shared_size = size // options.real_bytes
            if self.shared_size <= shared_room(options):
                break
            own.pop()  # the largest stays in global memory
        self.fetched = []
        for tensor in _weights([*opening, *body], common):
            if self.shared_size + aligned(tensor.shape.size) <= shared_room(options):
                self.fetched.append(tensor)
                offsets[tensor] = self.shared_size
                self.shared_size += aligned(tensor.shape.size)
        self.shared: dict[Buffer, tuple[str, int]] = {
            tensor: (self._namer.fresh(tensor_name(tensor)), offsets[tensor])
            for tensor in sorted((*common, *own, *self.fetched), key=lambda tensor: tensor.serial)
        }

    def stage(self, job: Job) -> Stage:
        arguments = []
        for parameter in job.call.parameters:
            if parameter.buffer in self.shared:
                arguments.append(self.shared[parameter.buffer][0])
            elif parameter.buffer == SAMPLES:
                arguments.append("1" if job.in_megakernel else "samples")
            else:
                arguments.append(self._in_global(parameter, job))
        return Stage(job, job.call.grid.blocks(1), _UNROLLED_MAPS if job.call.template == "map" else 1, arguments)

    def exports(self, jobs: list[Job]) -> list[Copy]:
        return [
            Copy(
                self._in_global(Parameter("real*", "", tensor), job),
                self.shared[tensor][0],
                tensor.shape.size,
                vector_width(tensor.shape.size, self._precision),
            )
            for job in jobs
            for tensor in _results(job)
            if tensor in self.shared and tensor in self._wanted
        ]

    def fetches(self, job: Job) -> list[Copy]:
        return [
            Copy(
                self.shared[tensor][0], self._in_global(Parameter("const real*", "", tensor), job), tensor.shape.size, 1
            )
            for tensor in self.fetched
        ]

    def parameters(self) -> tuple[Parameter, ...]:
        ordered = sorted(self._parameters.values(), key=lambda parameter: not parameter.is_written)
        return (*ordered, Parameter("int", "samples", SAMPLES))

    def _in_global(self, parameter: Parameter, job: Job) -> str:
        """The sample's share of a buffer. Stages come in order, so a buffer's writer gives it its type."""
        buffer = parameter.buffer
        if buffer not in self._parameters:
            name = parameter.buffer_name
            if not isinstance(buffer, Argument):
                name = self._namer.fresh(f"global_{name}" if buffer in self.shared else name)
            self._parameters[buffer] = Parameter(parameter.type, name, buffer)
        name = self._parameters[buffer].name
        buffer = buffer.tensor if isinstance(buffer, Rounded) else buffer
        if isinstance(buffer, Tensor) and buffer.shape.batched:
            stride = buffer.shape.size
        elif isinstance(buffer, Scratch) and job.in_megakernel:
            stride = job.in_megakernel.channels
        else:
            return name
        return f"{name} + sample" + (f" * {stride}" if stride > 1 else "")

"""Chooses a plan for each kernel, and gives each buffer its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from convgen.codegen.names import kernel_name, kernel_summary
from convgen.codegen.placement import place
from convgen.cuda.contract import contract_plans
from convgen.cuda.elementwise import elementwise_calls
from convgen.cuda.plan import WARP, Buffer, Call, CudaOptions, Parameter, Plan, Scratch, batch_total
from convgen.cuda.weight_gradient import weight_gradient_plans
from convgen.graph.fusion import Kernel
from convgen.graph.primitives import Contract, WeightGradient
from convgen.graph.programs import Program, Programs
from convgen.graph.state import StateLayout
from convgen.graph.tensor import Tensor
from convgen.runtime.cuda_module import Argument, Grid


@dataclass(frozen=True)
class Placed:
    """A call with an argument for each parameter. `name` is what its function would like to be called."""

    name: str
    summary: list[str]
    call: Call
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Schedule:
    """Programs run one at a time, and share the arena. Sizes are in elements."""

    programs: Programs
    options: CudaOptions
    launches: dict[str, list[Placed]]
    arena_size: int


def plans(kernel: Kernel, options: CudaOptions) -> list[Plan]:
    match kernel.head:
        case Tensor(op=Contract() as contract):
            return contract_plans(kernel, contract, options)
        case Tensor(op=WeightGradient() as gradient) as result:
            return weight_gradient_plans(result, gradient, options)
    return [Plan("elementwise", 0, partial(elementwise_calls, kernel, options))]


def choose(candidates: Sequence[Plan]) -> Plan:
    """Tests replace this, to force each candidate."""
    return min(candidates, key=lambda plan: plan.cost)


def schedule(programs: Programs, options: CudaOptions) -> Schedule:
    placed = {program.name: _place(program, options) for program in programs.all}
    launches = {name: launches for name, (launches, _) in placed.items()} | _step_launches(programs.layout)
    return Schedule(programs, options, launches, max(size for _, size in placed.values()))


def _place(program: Program, options: CudaOptions) -> tuple[list[Placed], int]:
    calls = [(kernel, call) for kernel in program.kernels for call in choose(plans(kernel, options)).calls()]
    moments = [[parameter.buffer for parameter in call.parameters] for _, call in calls]
    sizes: dict[Buffer, int] = {
        buffer: buffer.size
        if isinstance(buffer, Scratch)
        else batch_total(buffer.shape, buffer.shape.size, options.batch)
        for buffers in moments
        for buffer in buffers
        if not isinstance(buffer, Argument) and buffer not in program.homes
    }
    offsets, arena_size = place(moments, sizes)

    def argument(buffer: Buffer) -> Argument:
        if isinstance(buffer, Argument):
            return buffer
        if isinstance(buffer, Tensor) and buffer in program.homes:
            return Argument("state", program.homes[buffer])
        return Argument("arena", offsets[buffer])

    launches = []
    for (kernel, call), buffers in zip(calls, moments, strict=True):
        name, summary = kernel_name(kernel), kernel_summary(kernel)
        if call.template == "merge":
            name, summary = f"{name}_merge", summary[:1]
        launches.append(Placed(name, summary, call, tuple(map(argument, buffers))))
    return launches, arena_size


def _step_launches(layout: StateLayout) -> dict[str, list[Placed]]:
    """The launches that move a step's controls into the state, and its metrics out."""

    def launch(name: str, span: slice, *parameters: tuple[str, str]) -> list[Placed]:
        arguments = tuple(Argument(p) if p != "state" else Argument(p, span.start) for _, p in parameters)
        signature = tuple(Parameter(*pair, argument) for pair, argument in zip(parameters, arguments, strict=True))
        return [Placed(name, [], Call(name, {"count": span.stop - span.start}, signature, Grid(0, 1), WARP), arguments)]

    begin = ("real*", "state"), ("const real*", "controls"), ("const long long*", "step")
    end = ("real*", "metrics"), ("long long*", "step"), ("const real*", "state")
    return {
        "begin_step": launch("begin_step", layout.controls, *begin),
        "end_step": launch("end_step", layout.metrics, *end),
    }

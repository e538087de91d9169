"""Plans a model's programs for one thread, and lays out the weights that they read."""

from dataclasses import dataclass, replace

import numpy as np

from convgen.backends.cpu.emit.source import LoweredProgram
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.library import library_source
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.schedule.memory import assign_memory
from convgen.backends.cpu.schedule.regions import ParallelRegion, Schedule, schedule
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.graph.primitives import storage
from convgen.graph.programs import Program, Programs
from convgen.graph.state import aligned
from convgen.graph.tensor import Tensor
from convgen.runtime.cpu_engine import CpuEngine
from convgen.runtime.engine import Array


@dataclass(frozen=True)
class Bundle:
    plans: list[LoweredProgram]
    weights: Array
    starts: dict[int, Tensor]  # what lies where in the weights


def for_inference(programs: Programs, setup: Setup, variables: Array) -> Bundle:
    """All that depends only on the weights is worked out now, so that the device can leave them in read-only memory."""
    plan = _prediction(programs, setup)
    preparation = _jobs(plan.preparation)
    prepared = {tensor for job in preparation for tensor in job.writes.values()}
    state_offsets, end = {}, 0
    for tensor in (storage(tensor) for job in _jobs(plan.regions) for tensor in job.reads.values()):
        if tensor not in state_offsets and (tensor in prepared or tensor in plan.program.state_offsets):
            state_offsets[tensor], end = end, end + aligned(tensor.shape.size)

    weights = np.zeros(end + _overread(plan.jobs), variables.dtype)
    if preparation:
        weights[:end] = _prepare(
            programs, setup, preparation, variables, {t: state_offsets[t] for t in state_offsets if t in prepared}, end
        )
    for tensor in state_offsets.keys() - prepared:
        size = tensor.shape.size
        weights[state_offsets[tensor] :][:size] = variables[plan.program.state_offsets[tensor] // setup.real_bytes :][
            :size
        ]
    in_bytes = {tensor: start * setup.real_bytes for tensor, start in state_offsets.items()}
    baked = Schedule(replace(plan.program, state_offsets=in_bytes), [], plan.regions)
    return Bundle([_placed(baked, setup)], weights, {start: tensor for tensor, start in state_offsets.items()})


def for_training(programs: Programs, predicting: Setup, training: Setup, variables: Array) -> Bundle:
    plans = [_placed(schedule(program, training), training) for program in (programs.gradients, programs.update)]
    starts = {span.start: variable.tensor for variable, span in programs.layout.variables.items()}
    return Bundle([*plans, _placed(_prediction(programs, predicting), predicting)], variables, starts)


def _prediction(programs: Programs, setup: Setup) -> Schedule:
    """Memory changes hands between regions, so one sample takes the least with a region for each job."""
    plan = schedule(programs.predict, setup)
    if setup.options.batch > 1:
        return plan
    return Schedule(plan.program, _one_by_one(_jobs(plan.preparation)), _one_by_one(_jobs(plan.regions)))


def _prepare(
    programs: Programs, setup: Setup, jobs: list[Job], variables: Array, offsets: dict[Tensor, int], size: int
) -> Array:
    """Runs the jobs on this machine, which can do any other's vectors, and gives their results at `offsets`."""
    start = programs.layout.size
    state_offsets = programs.predict.state_offsets | {
        tensor: (start + offset) * setup.real_bytes for tensor, offset in offsets.items()
    }
    schedules = [
        Schedule(Program(one.name, (), state_offsets), [], _one_by_one(jobs) if one is programs.update else [])
        for one in programs.all
    ]
    source = library_source(programs.layout, [_placed(one, setup) for one in schedules])
    engine = CpuEngine(lambda _: find_toolchain().build(source), setup.options, start + size + _overread(jobs), 0, "")
    engine.write(0, variables)
    engine.update(np.zeros(len(programs.layout.control_names), variables.dtype))
    return engine.read(slice(start, start + size))


def _placed(plan: Schedule, setup: Setup) -> LoweredProgram:
    return LoweredProgram(plan, assign_memory(plan, setup), setup)


def _jobs(regions: list[ParallelRegion]) -> list[Job]:
    return [job for region in regions for job in region.jobs]


def _one_by_one(jobs: list[Job]) -> list[ParallelRegion]:
    return [ParallelRegion(parallel=[job]) for job in jobs]


def _overread(jobs: list[Job]) -> int:
    return SLACK + max(job.overread for job in jobs)

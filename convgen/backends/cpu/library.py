"""The source of a library that the CPU engine loads: the programs, and the entry points that call them."""

import ctypes
from dataclasses import replace
from math import prod

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.common.templates import render
from convgen.backends.cpu.emit import source
from convgen.backends.cpu.emit.calls import Instrument, function_name
from convgen.backends.cpu.emit.units import Source
from convgen.backends.cpu.kernels.job import estimated_cycles
from convgen.backends.cpu.kernels.sharing import useful_threads
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.schedule.memory import ScheduledProgram, assign_memory, workspace_sizes
from convgen.backends.cpu.schedule.narrowing import with_casts, worth_narrowing
from convgen.backends.cpu.schedule.regions import schedule
from convgen.errors import Error
from convgen.graph.primitives import storage
from convgen.graph.programs import Program
from convgen.runtime.cpu_engine import Library

_WORTH_WAKING = 50_000  # cycles; a shorter program is over before other threads could help


def plan_library(request: BuildRequest, library: Library, setup: Setup) -> list[ScheduledProgram]:
    programs = list(map(request.program, library.programs))
    setup = _for_one_sample(programs, setup) if library.one_sample else setup
    setup = setup.with_threads(useful_threads(programs, setup))
    setups = {program: replace(setup, reuses_weights=program.is_pure) for program in programs}
    return [_scheduled(program, own) for program, own in setups.items()]


def _scheduled(program: Program, setup: Setup) -> ScheduledProgram:
    plan = assign_memory(schedule(program, setup), setup)
    if setup.allows_16_bits and (narrowed := worth_narrowing(plan)):
        return assign_memory(schedule(with_casts(program, narrowed), setup), setup)
    return plan


def library_source(
    request: BuildRequest, plans: list[ScheduledProgram], instrument: Instrument | None = None
) -> Source:
    _refuse_beyond_long(plans)
    step_inputs = request.interface.step_inputs
    constants = {"BATCH": plans[0].setup.options.batch, **memory_sizes(request, plans)}
    constants |= {"STEP_INPUTS_AT": step_inputs.start, "STEP_INPUTS": step_inputs.width}
    programs = [function_name(plan.schedule.program) for plan in plans]
    entry_points = render("backends/cpu/entry_points.c.jinja", constants=constants, programs=programs)
    return source.library(plans, entry_points, instrument)


def _refuse_beyond_long(plans: list[ScheduledProgram]) -> None:
    """Kernels count a buffer's elements and bytes in a `long`, which has 32 bits on Windows."""
    for plan in plans:
        for tensor, buffer in plan.buffers.items():
            size = buffer.rows * prod(buffer.shape) * tensor.dtype.itemsize(plan.setup.options.precision)
            if size != ctypes.c_long(size).value:
                raise Error(
                    f"with a batch of {plan.setup.options.batch}, a tensor of {tensor.origin.name} takes"
                    f" {size / 2**30:,.1f} GiB, and on this system one must stay below 2. Use a smaller batch or input."
                )


def memory_sizes(request: BuildRequest, plans: list[ScheduledProgram]) -> dict[str, int]:
    """In bytes. Tiles read past the end of a batched tensor, so the state may need as much slack as the arena."""
    setup, overread = plans[0].setup, 0
    for plan in plans:
        read = {storage(tensor) for job in plan.schedule.jobs for tensor in job.reads.values() if tensor.shape.batched}
        if not read.isdisjoint(plan.schedule.program.state_offsets):
            overread = max(overread, plan.overread)
    state_size = request.interface.state_bytes + SLACK * setup.real_bytes + overread
    return {"STATE_SIZE": state_size, **workspace_sizes(plans)}


def _for_one_sample(programs: list[Program], setup: Setup) -> Setup:
    """The setup for a batch of one: with a single thread if the work is too short to wake the others."""
    together = replace(setup, options=replace(setup.options, batch=1), reuses_weights=True)
    alone = together.with_threads(1)
    jobs = [job for program in programs for region in schedule(program, alone).regions for job in region.jobs]
    return alone if sum(estimated_cycles(job, alone) for job in jobs) < _WORTH_WAKING else together

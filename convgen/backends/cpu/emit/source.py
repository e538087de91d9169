"""Prints programs as C: the support code, the kernels, the buffers, and the functions that call the kernels."""

from collections.abc import Sequence
from dataclasses import replace

from convgen.backends.common.names import Namer
from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.buffers import BufferUnion
from convgen.backends.cpu.emit.calls import Instrument, ProgramPrinter, function_name
from convgen.backends.cpu.emit.function import FunctionTable
from convgen.backends.cpu.emit.units import KernelSource, Source
from convgen.backends.cpu.kernels.input_output import array_numbers
from convgen.backends.cpu.machine import INT16_NORM
from convgen.backends.cpu.schedule.memory import ScheduledProgram
from convgen.backends.cpu.schedule.prefetch import MAX_STREAMS
from convgen.graph.alignment import aligned


def print_programs(
    programs: Sequence[ScheduledProgram], instrument: Instrument | None = None, reserved: Sequence[str] = ()
) -> Source:
    """Prints the C, without thread pool or entry points. Setups may differ only in their batch and `reuses_weights`."""
    setup, schedules = programs[0].setup, [each.schedule for each in programs]
    names = [function_name(schedule.program) for schedule in schedules]
    table = FunctionTable(setup, [*reserved, *names])
    printers = [ProgramPrinter(each, table, instrument) for each in programs]
    functions = table.functions.values()
    namer = Namer([*reserved, *names, *(function.name for function in functions)])
    is_const = not any(t in s.program.state_offsets for s in schedules for job in s.jobs for t in job.writes.values())
    state = BufferUnion("State", "The weights, and all else that outlives a call.", reserved, is_const)
    unions, definitions = zip(*(printer.print(state, namer, reserved) for printer in printers), strict=True)
    arrays = array_numbers(schedule.program for schedule in schedules)
    headers = sorted({job.header for schedule in schedules for job in schedule.jobs if job.header})
    return Source(
        support=render("backends/cpu/support.h.jinja", setup=setup, max_streams=MAX_STREAMS, int16_norm=INT16_NORM),
        helpers=render("backends/cpu/helpers.h.jinja", array_numbers=arrays, transforms=table.support, headers=headers),
        interface=str(state) + "".join(unions),
        kernels=[
            KernelSource(f.signature, f"{f.comments}\n{f.signature} {{\n{f.body}}}\n", f.compile_cost)
            for f in functions
        ],
        programs="\n".join(definitions),
    )


def library(programs: Sequence[ScheduledProgram], entry_points: str, instrument: Instrument | None = None) -> Source:
    """With the thread pool, and `entry_points` that call the programs."""
    source, schedules = print_programs(programs, instrument), [each.schedule for each in programs]
    calls = aligned(sum(len(schedule.jobs) for schedule in schedules))  # so that threads share no cache line
    timing = f"#define TIMED_CALLS {calls}\n{render('backends/cpu/timing.h')}" if instrument else ""
    prototypes = "".join(
        f"static void {function_name(s.program)}(const Context *, const Batch *);\n" for s in schedules
    )
    interface = f"{source.interface}{prototypes}\n{entry_points}"
    return replace(source, threads=thread_pool() + timing, interface=interface)


def thread_pool() -> str:
    return "".join(render(f"backends/cpu/{name}.h") for name in ("system", "threads", "stealing"))

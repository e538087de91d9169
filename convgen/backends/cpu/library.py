"""The source of a library that the CPU engine loads: the programs, and the entry points that call them."""

from dataclasses import replace

from convgen.backends.common.templates import render
from convgen.backends.cpu.emit.calls import Instrument
from convgen.backends.cpu.emit.source import LoweredProgram, library
from convgen.backends.cpu.emit.units import Source
from convgen.backends.cpu.machine import SLACK, Setup
from convgen.backends.cpu.schedule.memory import assign_memory, workspace_sizes
from convgen.backends.cpu.schedule.regions import schedule
from convgen.graph.programs import Programs
from convgen.graph.state import StateLayout


def plan_all(programs: Programs, setup: Setup) -> list[LoweredProgram]:
    """The training step comes first, so that its kernels open the file and have the plain names."""
    plans = []
    for program in sorted(programs.all, key=lambda program: program is not programs.gradients):
        own = replace(setup, reuses_weights=True) if program in (programs.predict, programs.evaluate) else setup
        plan = schedule(program, own)
        plans.append(LoweredProgram(plan, assign_memory(plan, own), own))
    return plans


def generate(programs: Programs, setup: Setup, instrument: Instrument | None = None) -> Source:
    return library_source(programs.layout, plan_all(programs, setup), instrument)


def library_source(layout: StateLayout, plans: list[LoweredProgram], instrument: Instrument | None = None) -> Source:
    sizes = workspace_sizes([plan.memory for plan in plans], plans[0].setup) | {
        "BATCH": plans[0].setup.options.batch,
        "STATE_SIZE": layout.size + SLACK,
        "CONTROLS_AT": layout.controls.start,
        "CONTROLS": len(layout.control_names),
        "METRICS_AT": layout.metrics.start,
        "METRICS": layout.metrics.stop - layout.metrics.start,
    }
    return library(plans, render("backends/cpu/entry_points.c.jinja", sizes=sizes), instrument)

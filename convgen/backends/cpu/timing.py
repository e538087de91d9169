"""A build of the training step that times each of its calls."""

import ctypes
from dataclasses import dataclass

import numpy as np

from convgen.backends.common.build_request import Recipe
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.library import generate
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.target import only, open_engine
from convgen.backends.cpu.toolchain import find_toolchain
from convgen.graph.state import aligned
from convgen.runtime.engine import Array, Engine


@dataclass(frozen=True)
class TimedBuild:
    engine: Engine
    setup: Setup
    jobs: list[Job]
    seconds: Array  # by thread and job; the engine adds to it as it runs


def timed_build(recipe: Recipe) -> TimedBuild:
    toolchain, threads = find_toolchain(), recipe.options.threads
    setup = Setup(toolchain.machine, recipe.options)
    numbers: dict[Job, int] = {}

    def timed(job: Job, call: str) -> str:
        return f"TIMED({numbers.setdefault(job, len(numbers))}, {call})"

    source = generate(only(recipe.programs(), "training"), setup, timed)
    calls = aligned(len(numbers))  # so that threads do not share a cache line
    library = toolchain.build(source)
    counters = (ctypes.c_double * calls * threads).in_dll(ctypes.CDLL(str(library)), "convgen_seconds")
    seconds = np.ctypeslib.as_array(counters)[:, : len(numbers)]
    return TimedBuild(open_engine(lambda part: library, recipe), setup, list(numbers), seconds)

"""`convgen profile`: where the time of a training step goes on the CPU, against the peaks of the machine."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np

from convgen.backends.common.build_request import BuildRequest
from convgen.backends.cpu import peaks
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.backends.cpu.timing import timed_build
from convgen.check.comparisons import random_samples
from convgen.data.names import counted
from convgen.graph.training import TRAINING_STEP, TrainingModule
from convgen.language import Definition
from convgen.report.tables import table
from convgen.runtime.engine import BuildOptions, Engine

_MIN_SHARE = 0.002  # of the step, for a kernel to get a row of its own
_MIN_STEPS = 3


def profile(definition: Definition, options: BuildOptions, seconds: float = 2) -> str:
    """Trains on random samples for about `seconds`."""
    module = TrainingModule(definition.network(definition.loss_for(None)))
    build = timed_build(BuildRequest(module, options), TRAINING_STEP)
    engine, take_step = build.engine, random_step(build.engine, module, definition)
    take_step()
    build.seconds[:] = 0
    steps, start = 0, perf_counter()
    while steps < _MIN_STEPS or perf_counter() - start < seconds:
        take_step()
        steps += 1
    step = (perf_counter() - start) / steps
    times = dict(zip(build.jobs, map(float, build.seconds.mean(axis=0) / steps), strict=True))

    peak = peaks.measure(build.setup.options.threads, options.precision)
    shown = sorted((job for job in times if times[job] >= _MIN_SHARE * step), key=lambda job: -times[job])
    rows = [(job.name, job.algorithm, times[job], *_rate(job, times[job], build.setup, peak)) for job in shown]
    busy = sum(times.values())
    rows.append((f"{len(times) - len(shown)} smaller kernels", "", busy - sum(row[2] for row in rows), "", ""))
    rows.append(("waiting and calling", "", step - busy, "", ""))
    cells = [[name, how, f"{time * 1e3:.3f}", f"{time / step:.1%}", *rates] for name, how, time, *rates in rows]
    fastest = max((2 * job.multiply_adds * options.batch / times[job] / job.speedup for job in shown), default=0)
    warning = ["", "A kernel beat the peak, so other work disturbed these figures."] * (fastest > 1.2 * peak.flops)
    samples = counted(options.batch, "sample")
    return "\n".join(
        [
            f"{definition.name} on {engine.description}: {step * 1e3:.4g} ms for a step of {samples}",
            f"Measured peaks: FMA {peak.flops / 1e9:.0f} GFLOP/s, memory {peak.bytes_per_second / 1e9:.0f} GB/s,"
            f" cache {peak.cached_bytes_per_second / 1e9:.0f} GB/s",
            "",
            *table(("kernel", "algorithm", "ms", "of step", "rate", "of peak"), cells, text_columns=2),
            *warning,
        ]
    )


def random_step(engine: Engine, module: TrainingModule, definition: Definition) -> Callable[[], object]:
    """Initialises the weights, and gives a function that takes a training step on random samples."""
    random, step_row = np.random.default_rng(0), engine.interface.step_inputs
    for variable in module.variables:
        engine.write(variable.tensor, variable.to_stored(variable.initial(random)))
    samples = engine.hold(random_samples(definition, definition.loss_for(None), engine.interface.batch, random))
    step_inputs = step_row.pack(dict.fromkeys(step_row.columns, 1) | {"rate": 1e-6}, 1)  # too small a rate to diverge
    return partial(engine.run, TRAINING_STEP, samples, step_inputs)


def _rate(job: Job, seconds: float, setup: Setup, peak: peaks.Peaks) -> tuple[str, str]:
    """Convolutions count the multiplications that their algorithm needs. Others count the bytes of their tensors."""
    batch = setup.options.batch
    if job.multiply_adds:
        flops = 2 * job.multiply_adds * batch / seconds
        return (
            f"{flops / 1e9:.0f} GFLOP/s",
            f"{flops / peak.flops / job.speedup:.0%} {'FMA' if job.speedup == 1 else 'dot'}",
        )
    shapes = [tensor.shape for tensor in job.tensors]
    sizes = (
        t.shape.size * t.dtype.itemsize(setup.options.precision) * (batch if t.shape.batched else 1)
        for t in job.tensors
    )
    rate = sum(sizes) / seconds
    # A rate above the memory's peak means that the data was in a cache.
    exceeds_l2 = rate <= peak.bytes_per_second and any(setup.exceeds_l2(s) or s.size > setup.l2_reals for s in shapes)
    limit, name = (peak.bytes_per_second, "memory") if exceeds_l2 else (peak.cached_bytes_per_second, "cache")
    return f"{rate / 1e9:.0f} GB/s", f"{rate / limit:.0%} {name}"

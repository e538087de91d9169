"""Chooses, by cost, how many threads a program takes and how they divide each kernel. Costs are in cycles.

Work is cut into shares. A thread runs its own, and then steals those that slower threads have not begun. Each share has
partial sums of its own, so no result depends on the thread that ran it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from convgen.backends.cpu.kernels.job import Job, PerShare, estimated_cycles, is_batched
from convgen.backends.cpu.machine import LEAST_SHARES, Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, Over, WeightGradient
from convgen.graph.programs import Program

_BARRIER_CYCLES, _BARRIER_CYCLES_PER_THREAD = 1000, 200
CALL_BARRIERS = 2  # to start the threads, and to wait for them
_LEAST_GAIN = 0.15  # speed must grow as this power of the threads; a smaller gain is lost in traffic between cores
_TILE_PENALTY = 1.2  # outside a sample loop, a kernel's operands have often left the cache
_CLAIM_CYCLES = 400  # to take a share
_TOTALS_CYCLES = 100  # to fetch one share's totals from another core
_SHARE_PAYBACK = 8  # a share is this many times as long as its overhead


def useful_threads(programs: Sequence[Program], setup: Setup) -> int:
    """Of the threads allowed, as many as shorten the critical path. Barriers grow dearer with each."""
    if not setup.has_many_threads:
        return setup.options.threads
    kernels = [kernel for program in programs for kernel in program.kernels]
    work = Counter((_rough_cycles(kernel, setup), _has_samples(kernel)) for kernel in kernels)
    barriers = CALL_BARRIERS + sum(map(_least_barriers, programs))

    def critical_path(threads: int) -> float:
        own = setup.with_threads(threads)
        path = barriers * barrier_cycles(threads)
        for (cycles, has_samples), count in work.items():
            divided = min(cycles, _by_tiles(cycles, own))
            path += count * (min(divided, _by_samples(cycles, own)) if has_samples else divided)
        return path

    return fastest(range(2, setup.options.threads + 1), critical_path)


def fastest(thread_counts: Iterable[int], cycles: Callable[[int], float]) -> int:
    return min(thread_counts, key=lambda threads: cycles(threads) * threads**_LEAST_GAIN)


def for_sample_loops(program: Program, setup: Setup) -> Setup:
    """With the shares that all the program's sample loops have. They are of equal size where that is possible."""
    cycles = sum(_rough_cycles(kernel, setup) for kernel in program.kernels if _has_samples(kernel))
    if setup.thread_samples < LEAST_SHARES or shares_per_thread(2 * cycles / _least_barriers(program), setup) == 1:
        return setup
    counts = range(LEAST_SHARES, min(2 * LEAST_SHARES, setup.thread_samples + 1))
    return replace(setup, shares_per_thread=min(counts, key=lambda count: -setup.thread_samples % count))


def shares_per_thread(cycles: float, setup: Setup, has_totals: bool = True) -> int:
    """For work that takes one thread `cycles`."""
    overhead = _CLAIM_CYCLES + has_totals * _TOTALS_CYCLES * setup.options.threads
    affordable = cycles / setup.options.threads / (_SHARE_PAYBACK * overhead)
    if not setup.has_many_threads or affordable < LEAST_SHARES:
        return 1
    return LEAST_SHARES if affordable < 8 * LEAST_SHARES else 2 * LEAST_SHARES


def divided(kernel: Kernel, plan: Callable[[Setup], list[Job]], setup: Setup) -> list[Job]:
    """A kernel's jobs, with shares of whole samples or of the whole batch's tiles, whichever ends sooner."""
    cycles, threads = _rough_cycles(kernel, setup), setup.options.threads
    count = shares_per_thread(cycles, setup, has_totals=kernel.over is Over.BATCH)
    by_tiles = replace(setup, splits_samples=False, shares_per_thread=count)
    if not _has_samples(kernel) or setup.options.batch == 1 < threads:
        setups = [by_tiles]
    elif setup.has_many_threads or _by_tiles(cycles, setup) < _by_samples(cycles, setup):
        setups = [setup, by_tiles]
    else:
        setups = [setup]
    plans = [[_with_shares(job, each) for job in plan(each)] for each in setups]
    return plans[0] if len(plans) == 1 else min(plans, key=lambda jobs: _cost(jobs, by_tiles))


def _with_shares(job: Job, setup: Setup) -> Job:
    if job.shares or not (is_batched(job) or any(isinstance(t.op, PerShare) for t in job.writes.values())):
        return job
    is_free = job.runs_late and not setup.splits_samples  # it has no partial sums, and may be far shorter
    return replace(job, shares=0 if is_free else setup.shares, whole_batch=not setup.splits_samples)


def _cost(jobs: Iterable[Job], setup: Setup) -> float:
    batched = filter(is_batched, jobs)
    return sum((_by_tiles if job.whole_batch else _by_samples)(estimated_cycles(job, setup), setup) for job in batched)


def _by_samples(cycles: float, setup: Setup) -> float:
    return cycles / setup.options.threads * setup.imbalance(setup.options.batch) - max(0, _odd_gain(cycles, setup))


def splits_odd_sample(jobs: Sequence[Job], setup: Setup) -> bool:
    """Whether two threads should split each of a region's jobs on an odd batch's last sample."""
    return sum(_odd_gain(estimated_cycles(job, setup), setup) for job in jobs) > 0


def _odd_gain(cycles: float, setup: Setup) -> float:
    """From that, for a job that takes one thread `cycles` on the whole batch. A barrier follows it."""
    if setup.options.threads != 2 or setup.options.batch % 2 == 0 or setup.options.batch == 1:
        return 0
    return cycles / setup.options.batch * (1 - _TILE_PENALTY / 2) - 2 * barrier_cycles(2)


def _by_tiles(cycles: float, setup: Setup) -> float:
    """It may cut a sample loop in two, with a barrier on either side."""
    return cycles / setup.options.threads * _TILE_PENALTY + 2 * barrier_cycles(setup.options.threads)


def barrier_cycles(threads: int) -> float:
    return _BARRIER_CYCLES + _BARRIER_CYCLES_PER_THREAD * threads


def _least_barriers(program: Program) -> int:
    """One on either side of each sum over the batch that it goes on with, and of its last sums."""
    read = {tensor for kernel in program.kernels for tensor in kernel.reads}
    return 2 + 2 * sum(k.over is Over.BATCH and not read.isdisjoint(k.reductions) for k in program.kernels)


def _has_samples(kernel: Kernel) -> bool:
    return kernel.domain.batched or any(tensor.shape.batched for tensor in kernel.reads)


def _rough_cycles(kernel: Kernel, setup: Setup) -> float:
    """For a whole batch on one thread, before there is a plan."""
    cycles = setup.moving_cycles(tensor.shape for tensor in (*kernel.reads, *kernel.writes))
    op = kernel.head.op if kernel.head else None
    if isinstance(op, Conv | WeightGradient):
        weights = op.weights.shape if isinstance(op, Conv) else kernel.domain
        samples = setup.options.batch if _has_samples(kernel) else 1
        cycles += samples * op.window.positions * weights.size / (2 * setup.lanes)
    return cycles

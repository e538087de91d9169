"""Loop shapes in which each thread works out whole packs. Neighbouring threads take neighbouring channels."""

from functools import partial

from convgen.backends.cuda.kernels.epilogue import plan_epilogue
from convgen.backends.cuda.kernels.heads import head_width, plan_head
from convgen.backends.cuda.kernels.plan import (
    BLOCK,
    CHAIN_THREADS,
    MEMORY_CYCLES,
    MULTIPROCESSORS,
    WARP,
    Call,
    CudaOptions,
    Plan,
    Signature,
    batch_total,
    count_text,
    divide_up,
    grid_over,
    power_of_two,
)
from convgen.backends.cuda.kernels.reductions import Parts, Reducer, by_sample, split, spread, undivided
from convgen.backends.cuda.schedule.inlining import Unit
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Input, Over
from convgen.runtime.cuda.module import Grid

_LONG_ROW = 256  # packs, past which a whole block reduces one pixel
_UNROLLED = 4  # turns of a reduction whose loads are in flight together
_RATE = 6  # elements that a multiprocessor moves in a cycle
_STAGE_CYCLES = 200  # for a barrier, and the loads after it


def elementwise_plan(unit: Unit, options: CudaOptions) -> Plan:
    kernel = unit.kernel
    cycles = carried_cycles(kernel) if unit.carried else spread_cycles(kernel, options.batch)
    return Plan("elementwise", cycles, partial(_calls, unit, options))


def spread_cycles(kernel: Kernel, batch: int) -> float:
    """For a kernel's tensors to cross memory, with all multiprocessors at work."""
    return 2 * MEMORY_CYCLES + _traffic(kernel) * batch / (_RATE * MULTIPROCESSORS)


def carried_cycles(kernel: Kernel) -> float:
    """Likewise for one sample in one block."""
    waits = 2 if kernel.head and isinstance(kernel.head.op, Input) else 0.5  # for each further turn of the threads
    turns = kernel.domain.size / (CHAIN_THREADS * head_width(kernel, "float32"))
    return _STAGE_CYCLES + _traffic(kernel) / _RATE + max(0, turns - 1) * waits * MEMORY_CYCLES


def _traffic(kernel: Kernel) -> int:
    return sum(tensor.shape.size for tensor in (*kernel.reads, *kernel.writes) if tensor.shape.batched)


def _calls(unit: Unit, options: CudaOptions) -> list[Call]:
    kernel, domain, batch = unit.kernel, unit.kernel.domain, options.batch
    width = head_width(kernel, options.precision)
    packs, threads = domain.channels // width, CHAIN_THREADS if unit.carried else BLOCK
    pixels = "PIXELS", domain.pixels
    values: dict[str, object] = {"domain": domain, "pixels": count_text(domain, pixels)}
    parts = None
    if kernel.over is None:
        template, grid = "map", grid_over(domain, domain.pixels * packs, threads)
        values["elements"] = count_text(domain, pixels, ("CHANNELS", domain.channels))
    elif kernel.over is Over.CHANNELS:
        lanes = threads if packs > _LONG_ROW else min(WARP, power_of_two(divide_up(packs * width, 4)))
        template, values["lanes"] = "reduce_channels", lanes
        grid = grid_over(domain, domain.pixels, threads // lanes)
    else:
        each_sample = kernel.over is Over.PIXELS and domain.batched
        if unit.carried:
            work = undivided(domain.pixels, packs, threads, threads // width)
            grid = Grid(0, 1, copies=work.column_tiles)
            parts = by_sample(domain.channels) if domain.batched and not each_sample else None
        elif each_sample:
            work = spread(domain.pixels, packs, batch)
            grid = Grid(work.parts, 0, copies=work.column_tiles)
            parts = Parts(domain.channels, work.parts, None) if work.parts > 1 else None
        else:
            work = spread(batch_total(domain, domain.pixels, batch), packs)
            grid, parts = split(grid_over(domain, domain.pixels, work.span, work.column_tiles), domain.channels, batch)
        template = "reduce_pixels"
        values |= {
            "work": work,
            "each_sample": each_sample,
            "unrolled": 1 if kernel.head else min(work.turns, _UNROLLED),
        }

    signature = Signature()
    reducer = Reducer(signature, batch, parts)
    values |= {
        "head": plan_head(unit, signature, options.precision, width),
        "epilogue": plan_epilogue(kernel, signature, reducer, options.precision, width),
    }
    return [Call(template, values, signature.parameters(), grid, threads, light=True), *reducer.merge_calls()]

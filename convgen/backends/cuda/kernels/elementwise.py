"""Loop shapes in which each thread works out whole vectors. Neighbouring threads take neighbouring channels."""

from functools import partial

from convgen.backends.cuda.kernels.epilogue import plan_epilogue
from convgen.backends.cuda.kernels.gathers import gather_width, plan_gather
from convgen.backends.cuda.kernels.plan import (
    BLOCK,
    MEGAKERNEL_THREADS,
    MEMORY_CYCLES,
    MULTIPROCESSORS,
    WARP,
    Call,
    CudaOptions,
    LaunchPlan,
    Signature,
    batch_total,
    count_text,
    divide_up,
    grid_over,
    power_of_two,
)
from convgen.backends.cuda.kernels.reductions import Parts, Reducer, by_sample, partition, split, undivided
from convgen.backends.cuda.schedule.inlining import Node
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Input, Over
from convgen.runtime.cuda.module import Grid

_LONG_ROW = 256  # vectors, past which a whole block reduces one pixel
_UNROLLED = 4  # iterations of a reduction whose loads are in flight together
_RATE = 6  # elements that a multiprocessor moves in a cycle
_STAGE_CYCLES = 200  # for a barrier, and the loads after it


def elementwise_plan(node: Node, options: CudaOptions) -> LaunchPlan:
    kernel = node.kernel
    cycles = megakernel_cycles(kernel) if node.in_megakernel else memory_cycles(kernel, options.batch)
    return LaunchPlan("elementwise", cycles, partial(_calls, node, options))


def memory_cycles(kernel: Kernel, batch: int) -> float:
    """For a kernel's tensors to cross memory, with all multiprocessors at work."""
    return 2 * MEMORY_CYCLES + _traffic(kernel) * batch / (_RATE * MULTIPROCESSORS)


def megakernel_cycles(kernel: Kernel) -> float:
    """Likewise for one sample in one block."""
    waits = 2 if kernel.head and isinstance(kernel.head.op, Input) else 0.5  # for each further turn of the threads
    iterations = kernel.domain.size / (MEGAKERNEL_THREADS * gather_width(kernel, "float32"))
    return _STAGE_CYCLES + _traffic(kernel) / _RATE + max(0, iterations - 1) * waits * MEMORY_CYCLES


def _traffic(kernel: Kernel) -> int:
    return sum(tensor.shape.size for tensor in (*kernel.reads, *kernel.writes) if tensor.shape.batched)


def _calls(node: Node, options: CudaOptions) -> list[Call]:
    kernel, domain, batch = node.kernel, node.kernel.domain, options.batch
    width = gather_width(kernel, options.precision)
    vectors, threads = domain.channels // width, MEGAKERNEL_THREADS if node.in_megakernel else BLOCK
    pixels = "PIXELS", domain.pixels
    values: dict[str, object] = {"domain": domain, "pixels": count_text(domain, pixels)}
    parts = None
    if kernel.over is None:
        template, grid = "map", grid_over(domain, domain.pixels * vectors, threads)
        values["elements"] = count_text(domain, pixels, ("CHANNELS", domain.channels))
    elif kernel.over is Over.CHANNELS:
        lanes = threads if vectors > _LONG_ROW else min(WARP, power_of_two(divide_up(vectors * width, 4)))
        template, values["lanes"] = "reduce_channels", lanes
        grid = grid_over(domain, domain.pixels, threads // lanes)
    else:
        each_sample = kernel.over is Over.PIXELS and domain.batched
        if node.in_megakernel:
            work = undivided(domain.pixels, vectors, threads, threads // width)
            grid = Grid(0, 1, copies=work.column_tiles)
            parts = by_sample(domain.channels) if domain.batched and not each_sample else None
        elif each_sample:
            work = partition(domain.pixels, vectors, batch)
            grid = Grid(work.parts, 0, copies=work.column_tiles)
            parts = Parts(domain.channels, work.parts, None) if work.parts > 1 else None
        else:
            work = partition(batch_total(domain, domain.pixels, batch), vectors)
            grid, parts = split(grid_over(domain, domain.pixels, work.span, work.column_tiles), domain.channels, batch)
        template = "reduce_pixels"
        values |= {
            "work": work,
            "each_sample": each_sample,
            "unrolled": 1 if kernel.head else min(work.iterations, _UNROLLED),
        }

    signature = Signature()
    reducer = Reducer(signature, batch, parts)
    values |= {
        "head": plan_gather(node, signature, options.precision, width),
        "epilogue": plan_epilogue(kernel, signature, reducer, options.precision, width),
    }
    return [Call(template, values, signature.parameters(), grid, threads, light=True), *reducer.merge_calls()]

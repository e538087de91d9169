"""Loop shapes in which each thread works out whole elements. Neighbouring threads take neighbouring channels."""

from convgen.cuda.epilogue import plan_epilogue
from convgen.cuda.heads import plan_head
from convgen.cuda.plan import BLOCK, WARP, Call, Signature, batch_total, divide_up, grid_over, power_of_two
from convgen.cuda.reductions import Parts, Reducer, split, spread
from convgen.graph.fusion import Kernel
from convgen.graph.primitives import Over
from convgen.runtime.cuda_module import Grid
from convgen.runtime.engine import BuildOptions

_LONG_ROW = 1024  # channels, past which a whole block reduces one pixel


def elementwise_calls(kernel: Kernel, options: BuildOptions) -> list[Call]:
    domain, batch = kernel.domain, options.batch
    pixels = batch_total(domain, domain.pixels, batch)
    values: dict[str, object]
    parts = None
    if kernel.over is None:
        template, values, note = "map", {}, ""
        threads = _threads(pixels * domain.channels)
        grid = grid_over(domain, domain.size, threads)
    elif kernel.over is Over.CHANNELS:
        lanes = BLOCK if domain.channels > _LONG_ROW else min(WARP, power_of_two(divide_up(domain.channels, 2)))
        template, values, note = "reduce_channels", {"lanes": lanes}, ""
        threads = _threads(pixels * lanes)
        grid = grid_over(domain, domain.pixels, threads // lanes)
    else:
        by_sample = kernel.over is Over.PIXELS and domain.batched
        if by_sample:
            work = spread(domain.pixels, domain.channels, batch)
            grid = Grid(work.parts, 0, copies=work.column_tiles)
            parts = Parts(domain.channels, work.parts, None) if work.parts > 1 else None
        else:
            work = spread(pixels, domain.channels)
            grid, parts = split(grid_over(domain, domain.pixels, work.span, work.column_tiles), domain.channels, batch)
        template, values, threads = "reduce_pixels", {"work": work, "by_sample": by_sample}, work.threads
        note = f"A block gathers up to {work.span} pixels for {min(work.lanes, domain.channels)} of the channels."

    signature = Signature()
    reducer = Reducer(signature, batch, parts)
    values |= {
        "domain": domain,
        "head": plan_head(kernel, signature, options.precision),
        "epilogue": plan_epilogue(kernel, signature, reducer, options.precision),
    }
    return [Call(template, values, signature.parameters(), grid, threads, note), *reducer.merge_calls()]


def _threads(work: int) -> int:
    return min(BLOCK, max(WARP, power_of_two(work)))

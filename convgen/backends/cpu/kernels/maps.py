"""Kernels without a head: elementwise maps, and reductions over the batch, the pixels or the channels."""

from dataclasses import replace
from math import gcd

from convgen.backends.common.formulas import uses
from convgen.backends.common.names import local_name
from convgen.backends.cpu.kernels.code import Code
from convgen.backends.cpu.kernels.epilogue import Epilogue, can_fold, identity, reduction_kind, reduction_step
from convgen.backends.cpu.kernels.index import Index, Integer, Range, as_index, count_of
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.machine import Setup
from convgen.graph.expr import SAMPLES
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Over
from convgen.util.arithmetic import ceil_div

_PIXELS_TO_REPEAT = 128  # pixels needed per unit of fold, with many channels, to amortise `repeat_channels`
_LONGEST_SEGMENT = 4096  # pixels. A segment adds up its strips' sums, and the sum of the segments is compensated.
_PLAIN_TERMS = 256  # in each lane of a sum over channels; longer ones are compensated


def plan_map(kernel: Kernel, setup: Setup) -> list[Job]:
    domain, over = kernel.domain, kernel.over
    has_sample_operands = any(each.shape.batched and each.shape.pixels < domain.pixels for each in kernel.operands)
    by_sample = over is Over.PIXELS or (has_sample_operands and over is not Over.CHANNELS)
    fold = _best_fold(domain.pixels, domain.channels, setup.lanes) if can_fold(kernel, by_sample) else 1
    strip = strip_length(kernel, domain.channels * fold, setup)
    has_strips = strip > 1 and domain.channels * fold > setup.lanes
    epilogue = Epilogue(kernel, setup, fold, strip * has_strips, _segments(kernel, fold, setup) if by_sample else 0)
    by_channel = domain.pixels == 1 and not domain.batched and not over

    def body(code: Code) -> None:
        if over is Over.BATCH:
            code.limit_samples(setup.options.batch)
        epilogue.repeat_operands(code)
        pixels = code.pixels(domain.pixels // fold, fold) if domain.batched else as_index(domain.pixels // fold)
        if by_sample:
            _each_segment(code, epilogue, strip)
        elif over is Over.CHANNELS:
            for (pixel,) in code.parallel(pixel=pixels):
                _reduce_channels(code, epilogue, pixel)
        elif by_channel:
            _each_channel(code, epilogue)
        else:
            _each_strip(code, epilogue, code.split(pixels), strip)

    notes = [f"{fold} pixels lie side by side in the lanes."] if fold > 1 else []
    # Adding a strip's sums to the totals pays only for a whole strip.
    wanted = min(ceil_div(strip, domain.pixels), setup.call_samples) if over is Over.BATCH else 1
    job, *finishers = epilogue.jobs(
        "reduction" if over else "map", body, {}, notes, wanted_samples=wanted, band_unit=fold * epilogue.is_pointwise
    )
    runs_late = not over and SAMPLES not in uses(kernel.steps)
    leads = {} if over else epilogue.leads(0)
    return [
        replace(job, runs_late=runs_late, leads=leads, split_channels=domain.channels if by_channel else 0),
        *finishers,
    ]


def strip_length(kernel: Kernel, channels: int, setup: Setup) -> int:
    """Enough pixels to pay for storing their sums, but few enough that their operands stay in the L1 cache.

    With no sums, one pixel at a time goes straight through memory.
    """
    return 1 if channels > setup.lanes and not kernel.reductions else max(8, min(64, setup.l1_reals // 4 // channels))


def _best_fold(pixels: int, channels: int, lanes: int) -> int:
    """The fewest pixels that, taken together, waste the fewest lanes."""
    most = lanes if channels < 2 * lanes else min(lanes, pixels // _PIXELS_TO_REPEAT)
    folds = [1, *(fold for fold in range(2, most + 1) if pixels % fold == 0)]
    return min(folds, key=lambda fold: ceil_div(fold * channels, lanes) / fold)


def _segments(kernel: Kernel, fold: int, setup: Setup) -> int:
    """How many segments each sample is cut into. Where threads split tiles, all shares get as many segments."""
    is_whole = setup.splits_samples or kernel.domain.size < setup.l1_reals
    sharers = 1 if is_whole else setup.shares // gcd(setup.shares, setup.options.batch)
    sharers = min(sharers, kernel.domain.pixels // fold)
    return sharers * ceil_div(kernel.domain.pixels // fold, sharers * _LONGEST_SEGMENT)


def _each_strip(code: Code, epilogue: Epilogue, pixels: Range, length: int, segment: Integer = 0) -> None:
    needs_strips = epilogue.sums or epilogue.channels > code.lanes.low
    for strip in code.blocks("strip" if length > 1 else "pixel", pixels, length) if needs_strips else [pixels]:
        for _, finish in epilogue.strips(code, segment=segment):
            for pixel in code.loop("pixel", strip):
                finish(pixel)


def _each_channel(code: Code, epilogue: Epilogue) -> None:
    """Threads split the channels of a single pixel, such as a layer's statistics."""
    channels = as_index(epilogue.channels)
    for (vector,) in code.parallel(vector=count_of(channels, code.lanes)):
        c = code.let("c", vector * code.lanes)
        for finish in epilogue.strip(code, c, code.let("lanes", code.lanes_at(c, channels))):
            finish(as_index(0))


def _each_segment(code: Code, epilogue: Epilogue, strip: int) -> None:
    pixels, count = code.constants(PIXELS=epilogue.domain.pixels // epilogue.fold, SEGMENTS=epilogue.segments)
    for (segment,) in code.parallel(segment=code.samples * count):
        begin, end = code.let("begin", segment * pixels // count), code.let("end", (segment + 1) * pixels // count)
        epilogue.repeat_operands(code, segment // count)
        for parts in epilogue.sums.values() if epilogue.kernel.over is Over.PIXELS else ():
            code.call("clear", code[epilogue.pointers[parts]] + segment * epilogue.channels, epilogue.channels)
        _each_strip(code, epilogue, Range(begin, end, pixels if count.value == 1 else end - begin), strip, segment)


def _reduce_channels(code: Code, epilogue: Epilogue, pixel: Index) -> None:
    channels, block = epilogue.channels, code.lanes * _PLAIN_TERMS
    sums = {t: code.declare("vec", f"{local_name(t)}_lanes", f"splat({identity(t)})") for t in epilogue.sums}
    long_sums = [tensor for tensor in sums if reduction_kind(tensor) == "sum" and channels > block.low]
    totals = {t: code.declare("Compensated", f"{local_name(t)}_total", "{splat(0), splat(0)}") for t in long_sums}
    vectors = code.vectors(as_index(channels))
    if channels > code.lanes.low and channels % code.lanes.low:
        vectors = ((Index("c", 0), Index("lanes", 1)) for _ in code.block(f"FOR_VECTORS(c, lanes, {channels})"))
    for c, lanes in vectors:
        (names,) = (finish(pixel) for finish in epilogue.strip(code, c, lanes))
        for tensor, name in sums.items():
            term = names[tensor.sources[0]]
            term = f"first_lanes({term}, {lanes}, {identity(tensor)})" if channels % code.lanes.low else term
            code.line(reduction_step(tensor, name, term))
            for _ in code.when(((c + code.lanes) % block).equals(0)) if tensor in totals else ():
                code.line(f"add_compensated(&{totals[tensor]}, {name}), {name} = splat(0);")
    for tensor, name in sums.items():
        if tensor in totals:
            code.line(f"add_compensated(&{totals[tensor]}, {name}), {name} = compensated_sum({totals[tensor]});")
        code.line(f"{code[epilogue.pointers[tensor]][pixel]} = {reduction_kind(tensor)}_of_lanes({name});")

"""Winograd plans for all three passes of a stride-1 convolution with up to three axes.

The result is cut into patches. Transformed, a patch's inputs and the kernel meet in one product for each
of its points, so a block of patches makes one small matrix product per point. A dilated kernel is a plain
one on every sub-grid.

A volume is transformed slice by slice, and a block has the same patches in each slice of a span. Its depth taps then
join the channels' sum, as a tap only shifts the rows of a point's product. Or, with enough channels to pay for it, each
point's rows are transformed along the depth too, between the tiles' loops.

Along an axis with more than two results to a patch, each result gets terms from inputs outside its own window. These
cancel, but their rounding errors and NaNs stay. So a causal axis has two results to a patch, which have no such terms.

The transforms magnify rounding errors too much for bfloat16, so 16-bit plans round each point's factors to int16, with
a scale for each row and column of that point's product. A channel's inputs are first multiplied by its largest weight,
and its weights divided by that, or else a channel with small inputs and large weights would get too few bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import lcm, sqrt
from typing import NamedTuple

from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.axes import kernel_size
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.tiles import FMA, Tile
from convgen.backends.cpu.kernels.toom_cook import Filtering, Side
from convgen.backends.cpu.kernels.weight_gradient import weight_split
from convgen.backends.cpu.machine import INT16_NORM, LEAST_SHARES, Setup
from convgen.graph.alignment import aligned
from convgen.graph.geometry import Axis, AxisReads
from convgen.util.arithmetic import ceil_div

_POINTS = (4, 6, 8)  # of a patch, along one axis
_MOST_OUTPUTS = 16  # of a patch; more would lose precision in float32, and gain nothing
_MOST_POINTS = 6**3  # along all three axes, to bound the rounding errors likewise
_ONE_TAP = Filtering(1, 1)
_TRANSFORM_CYCLES = 3  # for each point and vector, with its trip through the L2 cache
_DEPTH_CYCLES = 1.5  # the same along the depth, which stays within one point's rows
_ROUNDING_CYCLES = 1.5  # to round such a vector to int16
_LATE_ROUNDING_CYCLES = 2.5  # the same in a weight gradient, where it has left the L1 cache
_SCALING_CYCLES = 3  # to find a scale, and to undo two for a vector of sums
_ONE_POINT_PENALTY = 1.2  # with one point, nothing spreads the cost of finding a patch
_MOST_ERROR = 2**-8  # of a result, from int16 factors: that of one rounding to bfloat16, at its worst


@dataclass(frozen=True)
class WinogradPlan:
    rows: Filtering
    columns: Filtering
    tile: Tile
    block: int  # patches transformed together
    samples: int  # per chunk; their patches are divided into equal blocks
    cycles: float = 0  # per sample
    per_share: bool = False  # as for a direct weight gradient
    span: int = 1  # slices of a volume, in each of which a block has its patches
    depth: Filtering = _ONE_TAP  # with one result, its points are just the taps

    @property
    def transforms_depth(self) -> bool:
        return self.depth.outputs > 1

    @property
    def product_rows(self) -> int:
        """Those of a block's matrix product for one point, in whole tiles."""
        return ceil_div(self.block * self.span // self.depth.outputs, self.tile.columns) * self.tile.columns

    @property
    def points(self) -> int:
        return self.rows.points * self.columns.points

    @property
    def in_int16(self) -> bool:
        return self.tile.multiply_add.macro != FMA.macro

    def steps(self, terms: int) -> int:
        return ceil_div(terms, 2) if self.in_int16 else terms

    def is_exact_enough(self, side: Side, terms: int) -> bool:
        """The factors of a sum share one norm, so longer sums leave each fewer bits."""
        error = sqrt(2 * terms / 12) / INT16_NORM  # of both factors, each uniform within a unit
        return not self.in_int16 or error * self.rows.error_gain(side) * self.columns.error_gain(side) <= _MOST_ERROR


def depth_of(problem: ConvProblem) -> AxisReads:
    """An image is a volume of one slice."""
    return problem.axes[-3] if len(problem.axes) > 2 else Axis().reads()


def halo_slices(problem: ConvProblem) -> int:
    """How many more slices a span reads than it has."""
    return (kernel_size(depth_of(problem)) - 1) * depth_of(problem).tap_step


def _filterings(problem: ConvProblem, is_forward: bool) -> Iterator[tuple[Filtering, ...]]:
    def options(reads: AxisReads) -> list[Filtering]:
        if reads.stride > 1 or reads.result_step > 1:
            return []
        taps = len(reads.phases[0].taps)
        if taps == 1:
            return [_ONE_TAP]
        if is_forward and reads.may_be_causal:
            return [Filtering(2, taps)] if taps < max(_POINTS) else []
        return [Filtering(points - taps + 1, taps) for points in _POINTS if points > taps]

    depth = depth_of(problem)
    is_plain = problem.groups == 1 and len(problem.axes) <= 3 and depth.stride == depth.result_step == 1
    depths = [Filtering(1, taps := kernel_size(depth))]
    depths += options(depth) if taps == 3 and depth.tap_step == 1 else []
    for rows, columns in product(options(problem.rows), options(problem.columns)) if is_plain else ():
        if 1 < rows.outputs * columns.outputs <= _MOST_OUTPUTS or (problem.is_matrix_product and problem.pixels > 1):
            most = _MOST_POINTS // (rows.points * columns.points)
            fitting = (each for each in depths if each.outputs == 1 or each.points <= min(most, _POINTS[1]))
            yield from ((each, rows, columns) for each in fitting)


def axis_patches(reads: AxisReads, filtering: Filtering) -> int:
    return ceil_div(reads.result_size, filtering.outputs * reads.tap_step) * reads.tap_step


def _patches(problem: ConvProblem, rows: Filtering, columns: Filtering) -> int:
    return axis_patches(problem.rows, rows) * axis_patches(problem.columns, columns)


def _chunk(patches: int, wanted: int, most_samples: int) -> int:
    """Samples to take at once, for blocks of `wanted` patches."""
    return tiles.even_side(most_samples, max(1, wanted // patches))


def _transform_cycles(problem: ConvProblem, points: int, setup: Setup) -> int:
    """For one patch, on both sides."""
    return (
        _TRANSFORM_CYCLES * points * (ceil_div(problem.channels, setup.lanes) + ceil_div(problem.filters, setup.lanes))
    )


def _tiles(width: int, problem: ConvProblem, setup: Setup) -> Iterator[Tile]:
    """Volumes get no int16: a sum over depth taps would need one scale for several slices."""
    narrow = tiles.int16_dots(setup) if len(problem.axes) == 2 else []
    for multiply_add in narrow if problem.is_matrix_product else (FMA, *narrow):  # which gains only from int16
        yield from tiles.tiles(1, width, problem.filters, setup, multiply_add)


def _slice_rows(problem: ConvProblem, depth: Filtering) -> int:
    """The rows of a point's products that one patch has through all slices."""
    return ceil_div(depth_of(problem).result_size, depth.outputs)


def _span(problem: ConvProblem, depth: Filtering, wanted: int) -> tuple[int, int]:
    """The slices of a block of about `wanted` patches, and its patches in each. Long spans repeat few transforms."""
    span = tiles.even_side(_slice_rows(problem, depth), wanted // depth.outputs) * depth.outputs
    return span, wanted // span


def _halo_cycles(problem: ConvProblem, plan: WinogradPlan, setup: Setup) -> float:
    """For one patch, to transform again the slices that spans share."""
    depth = depth_of(problem).result_size
    repeated = (ceil_div(depth, plan.span) - 1) * halo_slices(problem) / depth
    return repeated * _transform_cycles(replace(problem, filters=0), plan.points, setup)


def _depth_cycles(plan: WinogradPlan, channels: int, setup: Setup) -> float:
    """For one row of each point's product."""
    return plan.transforms_depth * _DEPTH_CYCLES * plan.points * plan.depth.points * ceil_div(channels, setup.lanes)


def _best(plans: list[WinogradPlan]) -> list[WinogradPlan]:
    plans = [replace(plan, cycles=_ONE_POINT_PENALTY * plan.cycles) if plan.points == 1 else plan for plan in plans]
    return tiles.best_of_each_kind(plans, lambda p: (p.depth, p.rows, p.columns, p.in_int16), lambda p: p.cycles)


def weights_fit_l2(problem: ConvProblem, points: int, setup: Setup) -> bool:
    return points * problem.channels * aligned(problem.filters) <= setup.l2_reals // 3


class ItemSplit(NamedTuple):
    """A weight gradient's items are panels of filters by parts of the channels. They go band by band of parts."""

    part: int  # channels
    bands: int
    own: ConvProblem  # the channels and filters that one thread must transform
    idling: float


def item_split(problem: ConvProblem, tile: Tile, sharers: int, setup: Setup) -> ItemSplit:
    """With the bands that leave each of the `sharers` the least to transform."""
    unit = lcm(tile.columns, setup.lanes)
    part = unit * min(ceil_div(32, unit), ceil_div(problem.channels, unit))
    panels, parts = ceil_div(problem.filters, tile.vectors * setup.lanes), ceil_div(problem.channels, part)
    items = ceil_div(panels * parts, sharers)

    def own(bands: int) -> ConvProblem:
        in_band = parts // bands
        channels = problem.channels * min(items, in_band * ceil_div(items, in_band * panels)) // parts
        return replace(problem, channels=channels, filters=problem.filters * ceil_div(items, in_band) // panels)

    divisors = (bands for bands in range(1, sharers + 1) if parts % bands == 0)
    bands = min(divisors, key=lambda bands: _transform_cycles(own(bands), 1, setup))
    return ItemSplit(part, bands, own(bands), items * sharers / (panels * parts))


def multiply_adds(problem: ConvProblem, plan: WinogradPlan) -> int:
    patches = _patches(problem, plan.rows, plan.columns) * _slice_rows(problem, plan.depth)
    return patches * plan.points * plan.depth.points * problem.channels * problem.filters


@cache
def candidates(problem: ConvProblem, is_forward: bool, setup: Setup) -> list[WinogradPlan]:
    plans: list[WinogradPlan] = []
    if setup.machine.saves_memory:  # transformed weights are several times as large
        return plans
    # Threads that do not split the samples split the blocks and panels of the whole batch.
    sharers = 1 if setup.splits_samples else setup.options.threads
    counts = {count for count in range(1, sharers + 1) if sharers % count == 0}  # the blocks are a multiple of one
    counts |= {LEAST_SHARES * sharers} if sharers > 1 and setup.shares_per_thread > 1 else set()
    for depth, rows, columns in _filterings(problem, is_forward):
        points, patches = rows.points * columns.points, _patches(problem, rows, columns)
        is_near = weights_fit_l2(problem, points * depth.points, setup)
        span, wanted = _span(problem, depth, 24 * depth.outputs if is_near else 64)
        samples = _chunk(patches, wanted, setup.call_samples) if sharers == 1 else setup.options.batch
        total, each = samples * patches, span // depth.outputs
        even = tiles.even_side(total, wanted)
        for size in {ceil_div(total, ceil_div(total, even * count) * count) for count in counts}:
            for tile in _tiles(size * each, problem, setup):
                block = ceil_div(size * each, tile.columns) * tile.columns // each
                plan = WinogradPlan(rows, columns, tile, block, samples, span=span, depth=depth)
                if plan.is_exact_enough("outputs", problem.channels):
                    plans.append(replace(plan, cycles=_cycles(problem, plan, sharers, setup)))
    return _best(plans)


def _cycles(problem: ConvProblem, plan: WinogradPlan, sharers: int, setup: Setup) -> float:
    tile, in_slice = plan.tile, plan.samples * _patches(problem, plan.rows, plan.columns)
    width, depth = tile.vectors * setup.lanes, depth_of(problem)
    total, spans = in_slice * depth.result_size, ceil_div(depth.result_size, plan.span)
    blocks, panels = ceil_div(in_slice, plan.block) * spans, ceil_div(problem.filters, width)
    rows = in_slice // plan.block * plan.product_rows + in_slice % plan.block * plan.span // plan.depth.outputs
    steps, loops = plan.steps(plan.depth.points * problem.channels), 1 + plan.depth.points
    sums = plan.depth.points if plan.transforms_depth else 1
    step = tile.step_cycles(setup, steps // sums * width <= setup.l1_reals // 2)
    products = (
        ceil_div(rows, tile.columns)
        * spans
        * panels
        * plan.points
        * (steps * step + tile.sums * (sums + plan.in_int16) + loops * tiles.LOOP_CYCLES)
    )
    traffic = tiles.weight_traffic_cycles(plan.points * steps * panels * width, setup)
    inputs = plan.points * total * problem.channels
    # Each panel reads the transformed inputs again, from afar if they are large.
    is_far = setup.has_many_threads and inputs > blocks * setup.l2_reals
    all_traffic = blocks * traffic + is_far * panels * tiles.weight_traffic_cycles(inputs, setup)
    cycles = tiles.overlapped(products, all_traffic) + total * _transform_cycles(problem, plan.points, setup)
    cycles += total * _halo_cycles(problem, plan, setup)
    cycles += rows * spans * _depth_cycles(plan, panels * (problem.channels + width), setup)
    packing = 3 * traffic
    if plan.in_int16:
        cycles += total * plan.points * (_ROUNDING_CYCLES * ceil_div(problem.channels, setup.lanes) + _SCALING_CYCLES)
        packing += _TRANSFORM_CYCLES * plan.points * problem.channels * panels * tile.vectors
    if blocks < sharers:  # each thread transforms the same inputs
        vectors = total / blocks * plan.points * ceil_div(problem.channels, setup.lanes)
        cycles += (sharers - blocks) * vectors * _TRANSFORM_CYCLES
    idling = setup.imbalance(blocks * panels) if sharers > 1 else 1
    return cycles * idling / plan.samples + packing * setup.packing_share


@cache
def gradient_candidates(problem: ConvProblem, has_copies: bool, setup: Setup) -> list[WinogradPlan]:
    plans = []
    copies, sharers, _ = (setup.shares, 1, 0) if has_copies else weight_split(problem, setup)
    # At the speed of int16, writing a large result takes much of the time. Long blocks and wide panels do less of it.
    waits_for_result = problem.weights > setup.l2_reals and bool(tiles.int16_dots(setup))
    filterings = [] if setup.machine.saves_memory else list(_filterings(problem, is_forward=False))
    fitting_tiles = _tiles(problem.channels, problem, setup) if filterings else ()
    usable = (tile for tile in fitting_tiles if lcm(tile.columns, setup.lanes) <= 64)
    splits = {tile: item_split(problem, tile, sharers, setup) for tile in usable}
    for depth, rows, columns in filterings:
        points, patches = rows.points * columns.points, _patches(problem, rows, columns)
        # Longer blocks spread the last transform's cost, but small layers gain more from staying in the cache.
        fitting = setup.l2_reals // 3 // (points * (aligned(problem.channels) + aligned(problem.filters)))
        short, long = (64, 128) if depth.outputs > 1 else (min(fitting, 64), 128 if waits_for_result else 64)
        span, wanted = _span(problem, depth, short if fitting >= 32 else long)
        if (has_copies and setup.splits_samples) or copies == 1:
            samples = _chunk(patches, wanted, setup.call_samples if has_copies else setup.options.batch)
            block = tiles.even_side(samples * patches, wanted)
        else:
            samples, block = 1, tiles.even_side(ceil_div(setup.options.batch * patches, copies), wanted)
        for tile, split in splits.items():
            plan = WinogradPlan(rows, columns, tile, block, samples, 0, has_copies, span, depth)
            count = ceil_div(problem.channels, tile.columns) * ceil_div(problem.filters, tile.vectors * setup.lanes)
            ending = (1 + plan.in_int16 + _TRANSFORM_CYCLES) * tile.sums / (block * span)
            # Wide panels push a block's products out of the L2 cache.
            step = tile.step_cycles(setup) * plan.steps(block) / (block * depth.outputs)
            count *= depth.points
            cycles = points * count * (step + ending) * (1 if waits_for_result else 1 + 0.02 * tile.vectors)
            transforms = _transform_cycles(split.own, points, setup) * sharers
            cycles = cycles * split.idling + transforms * (
                1 + plan.in_int16 * _LATE_ROUNDING_CYCLES / _TRANSFORM_CYCLES
            )
            width, slices = tile.vectors * setup.lanes, _slice_rows(problem, depth) * depth.outputs
            item_count = ceil_div(problem.channels, split.part) * ceil_div(problem.filters, width)
            cycles += _depth_cycles(plan, item_count * (split.part + width), setup) / depth.outputs
            cycles = (cycles + _halo_cycles(problem, plan, setup)) * patches * slices
            if plan.is_exact_enough("kernel_grad", block):
                plans.append(replace(plan, cycles=cycles))
    return _best(plans)

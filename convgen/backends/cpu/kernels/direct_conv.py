"""Direct plans for a convolution: a matrix product of pixels by filters, whose left side is never stored.

The data gradient is the same product on the rotated kernel, once for each stride phase.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.axes import AxisWindow, Sizes, WindowAxis, axis_sizes, window_axes
from convgen.backends.cpu.kernels.code import NO_UNROLL, Code
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.epilogue import Epilogue, Finish
from convgen.backends.cpu.kernels.index import (
    UNBOUNDED,
    Index,
    Range,
    between,
    block_at,
    count_of,
    minimum,
    product,
    ravel,
)
from convgen.backends.cpu.kernels.job import Job
from convgen.backends.cpu.kernels.packing import Panels, pack
from convgen.backends.cpu.kernels.padding import pad
from convgen.backends.cpu.kernels.tiles import FMA, LOOP_CYCLES, Factor, MultiplyAdd, Tile
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import AxisReads
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv
from convgen.graph.tensor import Shape
from convgen.util.arithmetic import ceil_div

_TILES_TO_SHARE = 4  # for each thread; fewer divide unevenly


@dataclass(frozen=True)
class DirectPlan:
    tile: Tile
    fold: int
    cycles: float  # per sample


@cache
def candidates(
    problem: ConvProblem, foldable: bool, transposed: bool, setup: Setup, multiply_add: MultiplyAdd = FMA
) -> list[DirectPlan]:
    plans = []
    for fold in problem.folds(setup) if foldable else [1]:
        folded = problem.folded(fold)
        samples = 1
        height, width = (max(phase.results for phase in reads.phases) for reads in (folded.rows, folded.columns))
        if folded.is_matrix_product:
            samples = problem.wanted_samples(setup)
            height, width = 1, samples * folded.pixels
        # Folded weights are laid out one by one, for each batch.
        packing = 2 * folded.weights * setup.packing_share if fold > 1 else 0
        if transposed and problem.is_matrix_product and not setup.reuses_weights:  # a transposed GEMM needs no packing
            packing += (
                tiles.TRANSPOSE_CYCLES
                * problem.weights
                / setup.lanes
                / (setup.thread_samples if setup.splits_samples else setup.options.batch)
            )
        traffic = tiles.weight_traffic_cycles(folded.weights, setup) / problem.wanted_samples(setup)
        for tile in tiles.tiles(height, width, folded.filters, setup, multiply_add):
            cycles = tiles.overlapped(_cycles(folded, tile, samples, setup), traffic)
            if setup.has_many_threads and not setup.splits_samples:
                cycles *= setup.imbalance(_items(folded, tile, setup))
            plans.append(DirectPlan(tile, fold, cycles + packing))
    return tiles.best_of_each_kind(plans, lambda p: (p.fold, p.tile.vectors, p.tile.rows > 1), lambda p: p.cycles)


def _items(problem: ConvProblem, tile: Tile, setup: Setup) -> int:
    """About how many pieces threads can split the whole batch into."""
    pixels, panels = setup.options.batch * problem.pixels, ceil_div(problem.filters, tile.vectors * setup.lanes)
    width = tile.columns if problem.is_matrix_product else min(problem.columns.result_size, tiles.LEAST_SEGMENT)
    return problem.groups * panels * ceil_div(pixels, tile.rows * width)


def _cycles(problem: ConvProblem, tile: Tile, samples: int, setup: Setup) -> float:
    panel_width = tile.vectors * setup.lanes
    panel = problem.weights // (problem.groups * problem.filters) * panel_width
    step = tile.step_cycles(setup, panel <= setup.l1_reals * 3 // 4)
    if panel > setup.l2_reals * 3 // 4:
        step += tile.vectors * setup.machine.vector_bytes / 16
    if problem.is_matrix_product:
        cycles = (
            ceil_div(samples * problem.pixels, tile.columns)
            * (problem.channels * step + tile.epilogue_cycles)
            / samples
        )
    else:
        bands, kernel_rows = _bands(problem.rows, tile.rows)
        for outer in problem.axes[:-2]:
            planes, kernel_planes = _bands(outer, 1)
            bands, kernel_rows = bands * planes, kernel_rows * kernel_planes
        cycles = 0
        for phase in problem.columns.phases:
            loops = 1 if problem.taps_adjoin else len(phase.taps)
            row = len(phase.taps) * problem.channels * step + loops * LOOP_CYCLES
            cycles += ceil_div(phase.results, tile.columns) * (kernel_rows * row + bands * tile.epilogue_cycles)
    return problem.groups * ceil_div(problem.filters, panel_width) * cycles


@cache
def _bands(rows: AxisReads, tile_rows: int) -> tuple[int, int]:
    """How many rows of tiles there are, and how many kernel rows they visit between them."""
    bands = visits = 0
    for phase in rows.phases:
        for y in range(0, phase.results, tile_rows):
            low = phase.origin + y * rows.stride
            high = low + (min(tile_rows, phase.results - y) - 1) * rows.stride
            last = min(len(phase.taps), ceil_div(rows.source_size - low, rows.tap_step))
            bands += 1
            visits += max(0, last - max(0, ceil_div(-high, rows.tap_step)))
    return bands, visits


def jobs(kernel: Kernel, op: Conv, original: ConvProblem, plan: DirectPlan, setup: Setup) -> list[Job]:
    problem, tile, head = original.folded(plan.fold), plan.tile, kernel.members[0]
    visits = setup.thread_samples * problem.pixels / (tile.rows * tile.columns)
    rarely_read = visits <= 8 and not setup.reuses_weights
    panels, packing = pack(head, op, original, tile.vectors * setup.lanes, setup, plan.fold, rarely_read)
    source, padding = pad(op.source, original.axes, head)
    notes = [tile.describe("pixels", setup), *([tiles.fold_note(plan.fold)] if plan.fold > 1 else [])]
    band = tile.rows * problem.rows.result_step * problem.columns.result_size
    epilogue = Epilogue(kernel, setup, plan.fold, tile.columns if problem.is_matrix_product else band)
    loops = _Loops(original, problem, tile, panels, source.shape, epilogue)
    overread = (tile.columns - 1) * problem.columns.stride + (tile.rows - 1) * problem.rows.stride * source.shape.width
    main = epilogue.jobs(
        *(("GEMM", loops.gemm) if problem.is_matrix_product else ("direct", loops.convolution)),
        {"source": source, "weights": panels.weights},
        notes,
        wanted_samples=original.wanted_samples(setup),
        band_unit=tile.columns if original.is_matrix_product and plan.fold == 1 and epilogue.is_pointwise else 0,
        overread=overread * source.shape.channels,
    )
    return packing + padding + main


@dataclass(frozen=True)
class _Loops:
    original: ConvProblem
    problem: ConvProblem  # with its pixels folded
    tile: Tile
    panels: Panels
    source: Shape  # with its padding
    epilogue: Epilogue

    def gemm(self, code: Code) -> None:
        tile, (groups, channels, _), panels = self.tile, self.problem.constants(code), self._panels(code)
        self.epilogue.repeat_operands(code)
        pixels = code.let("pixels", code.pixels(code.constant("PIXELS", self.problem.pixels)))
        pieces, columns = ceil_div(self.problem.pixels, tile.columns), tile.constants(code)[1]
        count = code.let("tiles", count_of(pixels, columns))
        for group, panel, number in self._tiles(code, pieces, {"group": groups, "panel": panels}, {"number": count}):
            block = block_at(code.let("first_pixel", number * columns), columns, pixels)
            tile.zero(code)
            scalars = Factor(code["source"] + (block.begin * groups + group) * channels, 1, column=groups * channels)
            tile.accumulate(code, channels, scalars, self.panels.at(code, group * panels + panel, 0))
            tile.spill(code)
            for v, finish in self._strips(code, group, panel):
                for pixel in code.loop("pixel", block):
                    finish(pixel, f"tile[0][{pixel - block.begin}][{v}]")

    def convolution(self, code: Code) -> None:
        *planes, rows, columns = axes = window_axes(code, self.problem.axes)
        (tile_rows, tile_columns, _), setup = self.tile.constants(code), self.epilogue.setup
        heights, widest = {phase.results for phase in rows.reads.phases}, columns.reads.phases[0].results
        length, segments = tiles.segments(code, widest, self.source.channels, setup, self.tile.columns)
        bands, groups = code.constants(BANDS=ceil_div(max(heights), self.tile.rows), GROUPS=self.problem.groups)
        pieces = {axis.letter: axis.size for axis in planes}
        pieces |= {"phase_y": rows.phases, "band": bands, "segment": segments, "group": groups}
        self.epilogue.repeat_operands(code)
        panels, pixels = {"panel": self._panels(code)}, {"sample": code.samples, **pieces}
        items = self._tiles(code, product(pieces.values()).low, panels, pixels)
        for panel, sample, *outer, phase_y, band, segment, group in items:
            row_phase, y = rows.phase(phase_y), code.let("y", band * tile_rows)
            is_whole = heights == {bands.low * self.tile.rows}
            height = tile_rows if is_whole else code.let("height", minimum(tile_rows, row_phase.results - y))
            for _ in code.when(height >= 1):
                windows, row = list(map(WindowAxis.window_of, planes, outer)), rows.window(row_phase, y)
                # Taps that see only padding are skipped.
                taps = [*map(AxisWindow.taps_inside, windows), row.taps_inside((height - 1) * rows.stride)]
                for phase_x in code.loop("phase_x", columns.phases):
                    phase = columns.phase(phase_x)
                    for x in code.loop("x", block_at(segment * length, length, phase.results), tile_columns):
                        self._sum_tile(code, (sample, group, panel), [*windows, row, columns.window(phase, x)], taps)
                        width = minimum(tile_columns, phase.results - x).within(1, UNBOUNDED)
                        for v, finish in self._strips(code, group, panel):
                            for i, j in code.nest("ij", [height.within(1, UNBOUNDED), width]):
                                place = phase_y + (y + i) * rows.result_step, phase_x + (x + j) * columns.result_step
                                pixel = ravel(sample, (*outer, *place), (axis.size for axis in axes))
                                finish(pixel, f"tile[{i}][{j}][{v}]")

    def _sum_tile(self, code: Code, item: Sequence[Index], windows: list[AxisWindow], taps: list[Range]) -> None:
        """Leaves the sums in `tile`. `item` is the sample, group and panel, and `taps` are along the outer axes."""
        problem, tile, (sample, group, panel), axes = self.problem, self.tile, item, [each.axis for each in windows]
        channels, pixel_stride = code.constants(CHANNELS=problem.channels, PIXEL_STRIDE=self.source.channels)
        sizes = list(axis_sizes(code, self.source.spatial_in(len(axes)), "INPUT_").values())
        spread, column = (tile.columns - 1) * problem.columns.stride, windows[-1]
        across = column.taps_inside(spread) if max(problem.columns.halo) > spread else between(0, column.phase.taps)
        strides = axes[-2].stride * sizes[-1] * pixel_stride, axes[-1].stride * pixel_stride
        terms = across.length * channels if problem.taps_adjoin else channels

        def runs() -> Iterator[tuple[Index, Factor, Factor]]:
            """Each contiguous run of terms: its first tap within the kernel row, and its factors."""
            for outer in code.nest([f"k{axis.letter}" for axis in axes[:-1]], taps, NO_UNROLL):
                for kx in [across.begin] if problem.taps_adjoin else code.loop("kx", across, pragma=NO_UNROLL):
                    pixel = ravel(sample, map(AxisWindow.source, windows, (*outer, kx)), sizes)
                    cell = ravel(0, map(AxisWindow.cell, windows, (*outer, kx)), (axis.kernel for axis in axes))
                    scalars = Factor(code["source"] + pixel * pixel_stride + group * channels, 1, *strides)
                    yield kx, scalars, self.panels.at(code, group * self.panels.count + panel, cell * channels)

        tile.zero(code)
        for _, scalars, weights in runs():
            tile.accumulate(code, terms, scalars, weights)
        tile.spill(code)
        if problem != self.original and not self.epilogue.kernel.origin.backward:
            unfolded = self.original.filters, self.original.kernel_width, self.original.columns.stride
            code.line("// The folded kernel's zeros spread a NaN or an infinity to other pixels: sum without them.")
            for _ in code.block("if (TILE_IS_NOT_FINITE(sums))"):
                code.line("memset(tile, 0, sizeof tile);")
                for kx, scalars, weights in runs():
                    for k, arguments in tile.steps(code, terms, scalars, weights):
                        tap, first_lane = kx + k // channels, panel * self.panels.width
                        code.call("MULTIPLY_ADD_UNFOLDED", "tile", *arguments, tap, first_lane, *unfolded)

    def _panels(self, code: Code) -> Index:
        return code.constant("PANELS", self.panels.count)

    def _strips(self, code: Code, group: Index, panel: Index) -> Iterator[tuple[Index, Finish]]:
        """The epilogue, for each of the tile's vectors that holds filters."""
        filters, vectors = self.problem.constants(code)[2], self.tile.constants(code)[2]
        for v in code.loop("v", minimum(vectors, count_of(filters, code.lanes) - panel * vectors)):
            first = code.let("filter", (panel * vectors + v) * code.lanes)
            c, lanes = code.let("c", group * filters + first), code.let("lanes", code.lanes_at(first, filters))
            yield from ((v, finish) for finish in self.epilogue.strip(code, c, lanes))

    def _tiles(self, code: Code, pieces: int, panels: Sizes, pixels: Sizes) -> Iterator[list[Index]]:
        """This share's part of the loops over `panels` of filters and `pixels`, of which a sample has `pieces`.

        Threads that split the panels all read the whole source, and those that split the pixels all the weights.
        """
        problem, tile, setup = self.problem, self.tile, self.epilogue.setup
        batch, results = setup.options.batch, problem.groups * problem.filters
        size = self.source.size + problem.pixels * results
        is_large = size > setup.l2_reals // 2 and not code.has_band and problem.weights <= setup.l2_reals // 3
        has_many_tiles = batch * problem.pixels >= _TILES_TO_SHARE * tile.rows * tile.columns * setup.options.threads
        is_shared = not setup.splits_samples and has_many_tiles and problem.weights < 2 * batch * self.source.size
        if results <= tile.vectors * setup.lanes or not (is_large or is_shared):
            yield from code.parallel(**panels, **pixels)
            return
        code.line("// Each block of a thread's own pixels stays in its cache for all panels.")
        items = product(pixels.values())
        if is_large:
            length = code.constant("BLOCK", ceil_div(pieces * 2 * setup.l1_reals, size))
            for block in code.blocks("block", code.split(items), length):
                for *outer, item in code.nest([*panels, "item"], [*panels.values(), block]):
                    yield [*outer, *code.unravel(item, **pixels)]
            return
        # A thread's shares divide the panels, so that it goes through the weights once.
        blocks = code.constant("BLOCKS", setup.options.threads)
        length = code.let("length", count_of(items, blocks))
        for number, *outer, offset in code.parallel(block=blocks, **panels, offset=length):
            item = code.let("item", number * length + offset)
            for _ in code.when(item < items):
                yield [*outer, *code.unravel(item, **pixels)]

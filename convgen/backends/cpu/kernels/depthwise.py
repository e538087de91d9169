"""Kernels that slide a window over each channel by itself: max-pool, its backward pass, and depthwise convolution."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from convgen.backends.cpu.kernels.axes import (
    AxisWindow,
    WindowAxis,
    each_row,
    is_within,
    kernel_size,
    window_axes,
    window_reads,
)
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code, RowPointers, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.index import Index, all_of, between, block_at, choose, is_index, product, ravel
from convgen.backends.cpu.kernels.job import Job, main_job, per_share
from convgen.backends.cpu.kernels.partial_sums import sum_weight_gradients
from convgen.backends.cpu.kernels.tiles import Tile, largest_divisor, segments
from convgen.backends.cpu.kernels.weight_gradient import add_or_store, band_rows
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import Axis, Window
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, MaxPool, PoolGather, WeightGradient
from convgen.util.arithmetic import ceil_div

_MOST_UNROLLED_TAPS = 49
_TAP_CYCLES = 0.7  # each multiply-add has a load of its own


def plan_window(kernel: Kernel, op: MaxPool | PoolGather | Conv, setup: Setup) -> list[Job]:
    epilogue = Epilogue(kernel, setup, ahead=kernel.domain.width)
    if isinstance(op, Conv):
        algorithm, body, reads = "depthwise", _Loops.convolve, {"source": op.source, "weights": op.weights}
    elif isinstance(op, PoolGather):
        algorithm, body, reads = "argmax gather", _Loops.gather, {"source": op.source, "indices": op.indices}
    else:
        algorithm, body, reads = "max pool", _Loops.max_pool, {"source": op.source}
    spare = _spare_cycles(op.window, kernel.domain.channels, setup) if isinstance(op, Conv) else 0
    return epilogue.jobs(
        algorithm, lambda code: body(_Loops(code, op, epilogue)), reads, converts=reads.keys(), spare_cycles=spare
    )


def _spare_cycles(window: Window, channels: int, setup: Setup) -> float:
    return window.positions * window.taps * ceil_div(channels, setup.lanes) * _TAP_CYCLES


def _without_idle_stride(axis: Axis) -> Axis:
    """Sets the stride of a single large window to 1, or its transpose would get a stride phase for each tap."""
    return replace(axis, stride=1) if axis.windows == 1 and axis.kernel > _MOST_UNROLLED_TAPS else axis


class _Loops:
    """The loops over a window's results: segments of rows, vectors of channels, and then the pixels."""

    def __init__(self, code: Code, op: MaxPool | PoolGather | Conv, epilogue: Epilogue) -> None:
        self.code, self.epilogue = code, epilogue
        self.transposed = not isinstance(op, MaxPool) and op.transposed
        window = Window(tuple(map(_without_idle_stride, op.window.axes)))
        reads = window_reads(window, self.transposed)
        self.axes = window_axes(code, reads, [axis.kernel for axis in window.axes_in(len(reads))])
        *self.outer, self.last = self.axes
        self.channels = code.constant("CHANNELS", op.source.shape.channels)
        self.pragma = UNROLL if prod(axis.most_taps.low for axis in self.axes) <= _MOST_UNROLLED_TAPS else ""

    def rows(self) -> Iterator[list[AxisWindow]]:
        """Yields the windows along the outer axes."""
        code, width = self.code, self.last.reads.phases[0].results
        self.length, count = segments(code, width, self.channels.low, self.epilogue.setup)
        for row, sample, place, segment in each_row(code, {axis.letter: axis.size for axis in self.axes}, count):
            self.row, self.sample, self.start = row, sample, code.let("start", segment * self.length)
            yield list(map(WindowAxis.window_of, self.outer, place))

    def pixels(self, cycles: float = 0) -> Iterator[tuple[Index, Index, AxisWindow]]:
        """Yields a result's pixel, its number within its stride phase, and its window along the last axis.

        The `cycles` of each pixel's arithmetic can hide prefetches.
        """
        code, last = self.code, self.last
        for number in code.loop("phase", last.phases, pragma=UNROLL if last.phases.value == 2 else ""):
            phase = last.phase(number)
            columns = block_at(self.start, self.length, phase.results)
            prefetch = code.prefetching(columns.length, cycles) if cycles else ""
            for x in code.loop("x", columns, pragma=NO_UNROLL):
                if prefetch:
                    code.line(prefetch)
                pixel = code.let("pixel", self.row * last.size + phase.first + x * last.result_step)
                yield pixel, x, last.window(phase, x)

    def taps(self, windows: list[AxisWindow], c: Index) -> Iterator[tuple[Index, Index, Index]]:
        """For the taps inside the source: the element that each reads, its kernel cell, and whether it is the first."""
        code, inside = self.code, [window.taps_inside() for window in windows]
        names = [f"k{axis.letter}" for axis in self.axes]
        for taps in code.nest(names, [axis.most_taps for axis in self.axes] if self.pragma else inside, self.pragma):
            pairs = list(zip(taps, inside, strict=True))
            tests = [test for tap, each in pairs for test in (tap >= each.begin, tap < each.end) if self.pragma]
            for _ in code.when(all_of(tests)):
                pixel = ravel(self.sample, map(AxisWindow.source, windows, taps), (a.source_size for a in self.axes))
                cell = ravel(0, map(AxisWindow.cell, windows, taps), (axis.kernel for axis in self.axes))
                is_first = all_of(tap.equals(each.begin) for tap, each in pairs)
                yield code.let("seen", pixel * self.channels + c), cell, is_first

    def max_pool(self) -> None:
        code = self.code
        for outer in self.rows():
            for c, finish in self.epilogue.strips(code):
                for pixel, _, column in self.pixels():
                    code.declare("vec", "value", "splat(-INFINITY)")
                    index = code.declare("vec", "argmax", "splat(0)") if self.epilogue.indices else ""
                    for seen, cell, is_first in self.taps([*outer, column], c):
                        element = load(code["source"] + seen)
                        if index:
                            code.line(f"value = update_argmax(value, {element}, &{index}, {cell}, {is_first});")
                        else:
                            code.line(f"value = max_or_nan(value, {element});")
                    finish(pixel, "value", index)

    def gather(self) -> None:
        code = self.code
        for outer in self.rows():
            for c, finish in self.epilogue.strips(code):
                for pixel, _, column in self.pixels():
                    code.declare("vec", "value", "splat(0)")
                    for seen, cell, _ in self.taps([*outer, column], c):
                        index = load(code["indices"] + (seen if self.transposed else pixel * self.channels + c))
                        element = load(code["source"] + seen)
                        code.line(f"value += choose({index} == (real){cell.operand}, {element}, splat(0));")
                    finish(pixel, "value")

    def convolve(self) -> None:
        """A vector's weights stay in registers along a row."""
        code, last, channels = self.code, self.last, self.channels
        kernel_rows = product(axis.most_taps for axis in self.outer)
        for outer in self.rows():
            rows, weights = (RowPointers(code, name, kernel_rows) for name in ("source", "weights"))
            for i in code.loop("i", kernel_rows, pragma=self.pragma):
                taps = code.unravel(i, **{f"k{axis.letter}": axis.most_taps for axis in self.outer})
                inside = _point_at_row(code, "source", rows[i], self.sample, outer, taps, last.source_size * channels)
                cell = ravel(0, map(AxisWindow.cell, outer, taps), (axis.kernel for axis in self.outer))
                code.line(f"{weights[i]} = {code['weights'] + choose(inside, cell * last.kernel * channels, 0)};")
            for c, lanes in code.vectors(channels):
                code.declare("vec", "w", size=f"[{kernel_rows}][{last.kernel}]")
                for i, kx in code.nest(["i", "kx"], [kernel_rows, last.kernel], self.pragma):
                    code.line(f"w[{i}][{kx}] = {load(weights[i] + kx * channels + c)};")
                for finish in self.epilogue.strip(code, c, lanes):
                    for pixel, x, column in self.pixels(kernel_rows.low * last.most_taps.low * _TAP_CYCLES):
                        code.declare("vec", "value", "splat(0)")
                        self._add_columns(rows, x, column, c)
                        finish(pixel, "value")

    def _add_columns(self, rows: RowPointers, x: Index, column: AxisWindow, c: Index) -> None:
        code, last, phase = self.code, self.last, column.phase
        for kx in code.loop("kx", last.most_taps, pragma=self.pragma):
            offset, last_start = phase.origin + kx * last.dilation, (phase.results - 1) * last.stride
            inside = is_within(x * last.stride, offset, last.source_size, last_start)
            for _ in code.when(all_of([kx < phase.taps, inside])):
                seen, cell = code.let("seen", column.source(kx) * self.channels + c), code.let("cell", column.cell(kx))
                code.declare("vec", "sum", f"{load(rows[0] + seen)} * w[0][{cell}]")
                for i in code.loop("i", between(1, rows.count), pragma=self.pragma) if rows.count.low > 1 else ():
                    code.line(f"sum += {load(rows[i] + seen)} * w[{i}][{cell}];")
                code.line("value += sum;")


def plan_depthwise_gradient(kernel: Kernel, op: WeightGradient, setup: Setup) -> list[Job]:
    """A tile of taps stays in registers over a band of rows."""
    (result,), problem = kernel.members, ConvProblem(window_reads(op.window), op.groups, 1, 1)
    room, all_rows = setup.machine.registers - 2, problem.pixels // problem.columns.result_size
    tile_columns = largest_divisor(problem.kernel_width, room)
    tile = Tile(largest_divisor(problem.kernel_rows, room // tile_columns), tile_columns, 1)

    def body(code: Code) -> None:
        *outer, last = window_axes(code, problem.axes, list(map(kernel_size, problem.axes)))
        channels, band = code.constants(CHANNELS=op.groups, BAND=min(band_rows(problem, setup), all_rows))
        (tile_rows, tile_columns, _), height = tile.constants(code), product(axis.size for axis in outer)

        def add_row(sample: Index, row: Index, c: Index, first_row: Index, kx: Index) -> None:
            windows = list(map(WindowAxis.window_of, outer, code.unravel(row, **{a.letter: a.size for a in outer})))
            rows = RowPointers(code, "image", tile_rows)
            for i in code.loop("i", tile_rows, pragma=UNROLL):
                taps = code.unravel(first_row + i, **{f"k{axis.letter}": axis.kernel for axis in outer})
                _point_at_row(code, "image", rows[i], sample, windows, taps, last.source_size * channels)
            prefetch = code.prefetching(last.size, tile.sums * _TAP_CYCLES)
            for x in code.loop("x", last.size, pragma=NO_UNROLL):
                if prefetch:
                    code.line(prefetch)
                at = ravel(sample, (row, x, c), (height, last.size, channels))
                code.vector("gradient", load(code["windows"] + at))
                for j in code.loop("j", tile_columns, pragma=UNROLL):
                    offset = code.let("offset", (kx + j) * last.dilation + last.reads.phases[0].origin)
                    for _ in code.when(is_within(x * last.stride, offset, last.source_size)):
                        for i in code.loop("i", tile_rows, pragma=UNROLL):
                            element = load(rows[i] + (x * last.stride + offset) * channels + c)
                            code.line(f"ADD_PRODUCT(sums[{i}][{j}][0], {element}, gradient);")

        for sample, number in code.parallel(sample=code.samples, band=ceil_div(height.low, band.low)):
            for c, lanes in code.vectors(channels):
                for first_row in code.loop("first_row", product(axis.kernel for axis in outer), tile_rows):
                    for kx in code.loop("kx", last.kernel, tile_columns):
                        tile.zero(code)
                        for row in code.loop("row", block_at(number * band, band, height), pragma=NO_UNROLL):
                            add_row(sample, row, c, first_row, kx)
                        for i, j, _ in tile.each(code):
                            to = code["result"] + ravel(first_row + i, (kx + j, c), (last.kernel, channels))
                            add_or_store(code, to, f"release(sums[{i}][{j}][0])", lanes)

    parts = per_share(result, f"{result.role}_parts", result.shape.size, setup)
    reads = {"image": op.image, "windows": op.windows}
    spare = _spare_cycles(op.window, op.groups, setup)
    job = main_job(kernel, "depthwise", body, reads, {"result": parts}, converts=reads.keys(), spare_cycles=spare)
    return [job, sum_weight_gradients(result, parts)]


def _point_at_row(
    code: Code, tensor: str, pointer: Index, sample: Index, windows: list[AxisWindow], taps: list[Index], size: Index
) -> Index:
    """Sets `pointer` to the row of `size` elements that the outer `taps` see, or to zeros. Gives which it is."""
    seen = [code.let(f"seen_{each.axis.letter}", each.source(tap)) for each, tap in zip(windows, taps, strict=True)]
    sizes, counts = [each.axis.source_size for each in windows], [each.phase.taps for each in windows]
    inside = code.let("inside", all_of([*map(Index.__lt__, taps, counts), *map(is_index, seen, sizes)]))
    code.line(
        f"{pointer} = {choose(inside, code[tensor] + ravel(sample, seen, sizes) * size, code.zeros(tensor, size))};"
    )
    return inside

"""Depthwise convolutions, in all three passes. Vectors run along the channels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from convgen.backends.cpu.kernels.axes import (
    AxisWindow,
    WindowAxis,
    is_within,
    kernel_size,
    taps_pragma,
    unpadded_axes,
    unpadded_reads,
    window_axes,
    window_reads,
)
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code, RowPointers, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.epilogue import Epilogue, Finish
from convgen.backends.cpu.kernels.index import (
    Index,
    Integer,
    all_of,
    between,
    block_at,
    choose,
    is_index,
    product,
    ravel,
)
from convgen.backends.cpu.kernels.job import Job, main_job, per_share
from convgen.backends.cpu.kernels.partial_sums import sum_weight_gradients
from convgen.backends.cpu.kernels.tiles import Tile, even_side, largest_divisor, segments
from convgen.backends.cpu.kernels.weight_gradient import add_or_store, band_rows
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import AxisReads
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, Map, WeightGradient, storage
from convgen.graph.tensor import Shape, Tensor
from convgen.util.arithmetic import ceil_div

_BAND_PIXELS = 64  # enough to pay for loading a vector's weights, and for storing its sums


def is_depthwise(weights: Shape, groups: int) -> bool:
    return groups > 1 and weights.width == 1 and weights.channels == groups


def fuse_depthwise_gradients(kernels: Sequence[Kernel], setup: Setup) -> list[Kernel]:
    """Makes a weight gradient the second output of the data gradient behind it, where the registers allow.

    For a pixel of the image, both multiply the same window of the output's gradient: by the weights, and by the pixel.
    """
    fused: list[Kernel] = []
    for kernel in kernels:
        gradient = fused[-1].head if fused else None
        if gradient and _can_fuse(kernel, gradient, setup):
            image = Tensor(kernel.domain, Map(gradient.sources[0]), kernel.origin, "image")
            fused[-1] = replace(kernel.recomputing([image]), second_outputs=kernel.second_outputs | {image: gradient})
        else:
            fused.append(kernel)
    return fused


def _can_fuse(kernel: Kernel, gradient: Tensor, setup: Setup) -> bool:
    op, other = kernel.head and kernel.head.op, gradient.op
    if not (isinstance(op, Conv) and op.transposed and isinstance(other, WeightGradient)):
        return False
    is_same = (other.windows, other.window, gradient.shape) == (op.source, op.window, op.weights.shape)
    if not is_same or not is_depthwise(gradient.shape, op.groups) or gradient in map(storage, kernel.reads):
        return False
    *outer, last = unpadded_reads(op.window, transposed=True)
    taps = prod(max(len(phase.taps) for phase in reads.phases) for reads in outer) * kernel_size(last)
    # Each tap takes two registers. With more stride phases, their loop is not unrolled and the sums lie in memory.
    return 2 * taps <= setup.machine.registers * 3 // 4 and len(last.phases) <= 2


def plan_depthwise(kernel: Kernel, op: Conv, setup: Setup) -> list[Job]:
    """The forward pass or the data gradient, and the weight gradient if that is fused with it."""
    fused = ((image, gradient) for image, gradient in kernel.second_outputs.items() if image in kernel.recomputed)
    image, gradient = next(fused, (None, None))
    parts = {"parts": per_share(gradient, f"{gradient.role}_parts", gradient.shape.size, setup)} if gradient else {}
    band = _band(unpadded_reads(op.window, op.transposed), op.groups, setup)
    epilogue = Epilogue(kernel, setup, ahead=band * kernel.domain.width)
    reads = {"source": op.source, "weights": op.weights}
    jobs = epilogue.jobs(
        "depthwise",
        lambda code: _Loops(code, op, epilogue, image).convolve(band),
        reads,
        ["It also sums the weights' gradient."] if gradient else [],
        spaces=parts,
        converts=reads.keys(),
    )
    return [*jobs, sum_weight_gradients(gradient, parts["parts"])] if gradient else jobs


def _band(axes: Sequence[AxisReads], channels: int, setup: Setup) -> int:
    """How many rows of one stride phase a vector of channels goes through at a time."""
    *_, rows, columns = axes
    pixels = min(_BAND_PIXELS, setup.l1_reals // channels) if setup.splits_samples else 1
    return even_side(rows.phases[0].results, max(1, pixels // columns.result_size))


class _Loops:
    """A vector's weights stay in registers over a band of rows. So do their gradients, if there is an `image`."""

    def __init__(self, code: Code, op: Conv, epilogue: Epilogue, image: Tensor | None) -> None:
        self.code, self.epilogue, self.image = code, epilogue, image
        self.axes = unpadded_axes(code, op.window, op.transposed)
        *self.outer, self.last = self.axes
        self.channels, self.pragma = code.constant("CHANNELS", op.groups), taps_pragma(self.axes)
        self.kernel_rows = product(axis.most_taps for axis in self.outer)

    def convolve(self, band_rows: int) -> None:
        code, last, (*planes, rows) = self.code, self.last, self.outer
        length, count = segments(code, last.reads.phases[0].results, self.channels.low, self.epilogue.setup)
        band = code.constant("BAND", band_rows)
        items: dict[str, Integer] = {"sample": code.samples, **{axis.letter: axis.size for axis in planes}}
        items |= {"band": ceil_div(rows.reads.phases[0].results, band_rows), "phase_y": rows.phases, "segment": count}
        for sample, *place, number, phase_y, segment in code.parallel(**items):
            windows, phase = list(map(WindowAxis.window_of, planes, place)), rows.phase(phase_y)
            start, first = code.let("start", segment * length), code.let("first_y", number * band)
            kernel = [*windows, AxisWindow(rows, phase, phase.origin)]
            for c, lanes in code.vectors(self.channels):
                self._load_weights(kernel, c)
                for finish in self.epilogue.strip(code, c, lanes):
                    for y in self._rows(first, band, phase.results):
                        coordinates = (*place, phase_y + y * rows.result_step)
                        row = code.let("row", ravel(sample, coordinates, (axis.size for axis in self.outer)))
                        sources = self._point_at_rows(sample, [*windows, rows.window(phase, y)])
                        self._row(sources, row, start, length, c, finish)
                for i, kx, cell, is_tap in self._cells(kernel) if self.image else ():
                    for _ in code.when(is_tap):
                        add_or_store(code, code["parts"] + cell * self.channels + c, f"sums[{i}][{kx}]", lanes)

    def _rows(self, first: Index, band: Index, results: Index) -> Iterator[Index]:
        if band.value == 1:
            return (first for _ in self.code.when(first < results))
        return self.code.loop("y", block_at(first, band, results), pragma=NO_UNROLL)

    def _taps(self, kernel_row: Index) -> list[Index]:
        return self.code.unravel(kernel_row, **{f"k{axis.letter}": axis.most_taps for axis in self.outer})

    def _cells(self, windows: list[AxisWindow]) -> Iterator[tuple[Index, Index, Index, Index]]:
        """Each register's row and column, its cell of the kernel, and whether the stride phase has that tap."""
        for i in self.code.loop("i", self.kernel_rows, pragma=self.pragma):
            taps = self._taps(i)
            is_tap = self.code.let(
                "is_tap", all_of(tap < each.phase.taps for tap, each in zip(taps, windows, strict=True))
            )
            row = ravel(0, map(AxisWindow.cell, windows, taps), (axis.kernel for axis in self.outer))
            for kx in self.code.loop("kx", self.last.kernel, pragma=self.pragma):
                yield i, kx, choose(is_tap, row, 0) * self.last.kernel + kx, is_tap

    def _load_weights(self, windows: list[AxisWindow], c: Index) -> None:
        code, size = self.code, f"[{self.kernel_rows}][{self.last.kernel}]"
        for name in ("w", "sums") if self.image else ("w",):
            code.declare("vec", name, size=size)
        for i, kx, cell, _ in self._cells(windows):
            code.line(f"w[{i}][{kx}] = {load(code['weights'] + cell * self.channels + c)};")
            if self.image:
                code.line(f"sums[{i}][{kx}] = splat(0);")

    def _point_at_rows(self, sample: Index, windows: list[AxisWindow]) -> RowPointers:
        code, size = self.code, self.last.source_size * self.channels
        rows = RowPointers(code, "source", self.kernel_rows)
        for i in code.loop("i", self.kernel_rows, pragma=self.pragma):
            _point_at_row(code, "source", rows[i], sample, windows, self._taps(i), size)
        return rows

    def _row(self, rows: RowPointers, row: Index, start: Index, length: Index, c: Index, finish: Finish) -> None:
        code, last = self.code, self.last
        for number in code.loop("phase", last.phases, pragma=UNROLL if last.phases.value == 2 else ""):
            phase = last.phase(number)
            for x in code.loop("x", block_at(start, length, phase.results), pragma=NO_UNROLL):
                column = last.window(phase, x)
                code.declare("vec", "value", "splat(0)")
                for seen, cell in self._columns(x, column, c):
                    code.declare("vec", "sum", f"{load(rows[0] + seen)} * w[0][{cell}]")
                    for i in code.loop("i", between(1, rows.count), pragma=self.pragma) if rows.count.low > 1 else ():
                        code.line(f"sum += {load(rows[i] + seen)} * w[{i}][{cell}];")
                    code.line("value += sum;")
                names = finish(row * last.size + phase.first + x * last.result_step, "value")
                if self.image:
                    for seen, cell in self._columns(x, column, c):
                        for i in code.loop("i", rows.count, pragma=self.pragma):
                            code.line(f"sums[{i}][{cell}] += {load(rows[i] + seen)} * {names[self.image]};")

    def _columns(self, x: Index, column: AxisWindow, c: Index) -> Iterator[tuple[Index, Index]]:
        """For the taps inside the source: where each reads within a row, and its column of the kernel."""
        code, last, phase = self.code, self.last, column.phase
        for kx in code.loop("kx", last.most_taps, pragma=self.pragma):
            offset, last_start = phase.origin + kx * last.dilation, (phase.results - 1) * last.stride
            inside = is_within(x * last.stride, offset, last.source_size, last_start)
            for _ in code.when(all_of([kx < phase.taps, inside])):
                yield code.let("seen", column.source(kx) * self.channels + c), code.let("cell", column.cell(kx))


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
            for x in code.loop("x", last.size, pragma=NO_UNROLL):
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
    job = main_job(kernel, "depthwise", body, reads, {"result": parts}, converts=reads.keys())
    return [job, sum_weight_gradients(result, parts)]


def _point_at_row(
    code: Code, tensor: str, pointer: Index, sample: Index, windows: list[AxisWindow], taps: list[Index], size: Index
) -> None:
    """Sets `pointer` to the row of `size` elements that the outer `taps` see, or to zeros."""
    seen = [code.let(f"seen_{each.axis.letter}", each.source(tap)) for each, tap in zip(windows, taps, strict=True)]
    sizes, counts = [each.axis.source_size for each in windows], [each.phase.taps for each in windows]
    inside = code.let("inside", all_of([*map(Index.__lt__, taps, counts), *map(is_index, seen, sizes)]))
    code.line(
        f"{pointer} = {choose(inside, code[tensor] + ravel(sample, seen, sizes) * size, code.zeros(tensor, size))};"
    )

"""What the jobs of a Winograd plan share: where a block's patches lie, and their transforms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

from convgen.backends.cpu.kernels.axes import axis_sizes, is_within, kernel_size
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code, RowPointers, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.index import (
    Index,
    Integer,
    Range,
    all_of,
    as_index,
    between,
    choose,
    count_of,
    maximum,
    minimum,
    product,
    ravel,
)
from convgen.backends.cpu.kernels.toom_cook import Filtering, Side, statements
from convgen.backends.cpu.kernels.winograd import (
    WinogradPlan,
    axis_patches,
    depth_of,
    halo_slices,
)
from convgen.backends.cpu.machine import Setup
from convgen.graph.alignment import ALIGNMENT
from convgen.util.arithmetic import ceil_div


def point_strides(**sizes: int) -> dict[str, int]:
    """Odd numbers of cache lines, so that a patch's points fall into different cache sets."""
    return {name: (ceil_div(size, ALIGNMENT) | 1) * ALIGNMENT for name, size in sizes.items()}


def _filterings(plan: WinogradPlan) -> list[Filtering]:
    return [*[plan.depth] * plan.transforms_depth, plan.rows, plan.columns]


def transforms(plan: WinogradPlan, setup: Setup, *sides: Side) -> dict[str, list[str]]:
    precision = setup.options.precision
    return {f.function(side): statements(f, side, precision) for side in sides for f in _filterings(plan)}


def algorithm(plan: WinogradPlan) -> str:
    return "Winograd int16" if plan.in_int16 else "Winograd"


def note(plan: WinogradPlan) -> str:
    axes = _filterings(plan)
    outputs, taps = ("x".join(map(str, sizes)) for sizes in zip(*((f.outputs, f.taps) for f in axes), strict=True))
    products, direct = prod(f.points for f in axes), prod(f.outputs * f.taps for f in axes)
    return f"Winograd F({outputs}, {taps}): {products} products, not {direct}."


@dataclass(frozen=True)
class Block:
    """`count` patches from `first` on, in each of some `slices` of the result. They lie slice by slice."""

    first: Index
    count: Index
    slices: Range

    @property
    def size(self) -> Index:
        return self.count * self.slices.length


class PatchLoops:
    """Pairs are (rows, columns). In the C, `cells` has a vector for each point of a patch."""

    def __init__(self, problem: ConvProblem, plan: WinogradPlan, strides: dict[str, int], code: Code) -> None:
        def pair(name: str, values: Iterable[int]) -> list[Index]:
            return [code.constant(f"{name}_{axis}", value) for axis, value in zip("YX", values, strict=True)]

        self.code, self.problem, self.plan, self.tile = code, problem, plan, plan.tile
        filterings, width = (plan.rows, plan.columns), plan.tile.vectors * code.lanes.low
        axes = self.depth_axis, *plane = depth_of(problem), problem.rows, problem.columns
        self.depth, *self.sizes = axis_sizes(code, [axis.result_size for axis in axes]).values()
        self.source_depth, *self.source_sizes = axis_sizes(code, [a.source_size for a in axes], "SOURCE_").values()
        self.span, self.spans = code.constants(SPAN=plan.span, SPANS=ceil_div(self.depth.low, plan.span))
        self.depth_taps, self.depth_dilation, self.halo = code.constants(
            TAPS_Z=kernel_size(self.depth_axis), DILATION_Z=self.depth_axis.tap_step, HALO_Z=halo_slices(problem)
        )
        self.depth_points, self.depth_outputs = code.constants(POINTS_Z=plan.depth.points, OUTPUTS_Z=plan.depth.outputs)
        _, self.channels, self.filters = problem.constants(code)
        self.panels, self.width = code.constants(PANELS=ceil_div(problem.filters, width), PANEL_WIDTH=width)
        self.taps = pair("TAPS", (each.taps for each in filterings))
        self.points = pair("POINTS", (each.points for each in filterings))
        self.outputs = pair("OUTPUTS", (each.outputs for each in filterings))
        self.patches = pair("PATCHES", map(axis_patches, plane, filterings))
        self.dilations = pair("DILATION", (axis.tap_step for axis in plane))
        self.all_points, self.block = code.constants(POINTS=plan.points, BLOCK=plan.block)
        self.all_patches = code.samples * self.patches[0] * self.patches[1]
        self.products = "products" if "products" in strides else "inputs"  # the array that holds them
        self.strides = {
            name: code.constant(f"{name.removesuffix('s').upper()}_STRIDE", size) for name, size in strides.items()
        }

    def slices(self, span: Index) -> Range:
        """Those of the result that a span has."""
        begin = self.code.let("first_slice", span * self.span)
        length = self.span if self.depth.low % self.span.low == 0 else minimum(self.span, self.depth - begin)
        return Range(begin, begin + length, self.code.let("slices", length.within(1, self.span.high)))

    def each_patch(self, block: Block, slices: Range | None = None) -> Iterator[tuple[Index, Index, Index]]:
        """Its place in the block, its number, and its slice, as counted from the block's first."""
        for z, t in self.code.nest("zt", [slices or block.slices.length, block.count]):
            yield z * block.count + t, block.first + t, z

    def slices_read(self, block: Block) -> tuple[Index, Range]:
        """The first slice that the block reads, which may be padding, and the real ones, as counted from there."""
        first, count = block.slices.begin + self.depth_axis.phases[0].origin, block.slices.length + self.halo
        if self.depth_axis.halo == (0, 0):
            return first, between(0, count)
        begin = self.code.let("first_real", minimum(maximum(0, as_index(0) - first), count))
        return first, between(
            begin, self.code.let("end_real", maximum(begin, minimum(count, self.source_depth - first)))
        )

    def depth_rows(self, block: Block) -> Index:
        """Those of a point's products, where the depth is transformed."""
        return self.code.let("rows", self.depth_runs(block) * block.count)

    def transform_depth(self, side: Side, block: Block, start: Index, stride: Index, real: Range, array: str) -> None:
        """From one point's rows, `stride` apart, to a matrix for each depth point. Only `real` slices count."""
        code, size = self.code, block.count * stride
        for run in code.loop("run", self.depth_runs(block), pragma=NO_UNROLL):
            first = code.let("slice", run * self.depth_outputs)
            for at in code.loop("at", size, code.lanes, NO_UNROLL):
                for k in self.along_depth(side, self.depth_points if side == "inputs" else self.depth_outputs):
                    is_real = all_of([first + k >= real.begin, first + k < real.end])
                    code.line(f"column[{k}] = {is_real} ? {load(start + (first + k) * size + at)} : splat(0);")
                for k in code.loop("k", self.depth_points, pragma=UNROLL):
                    code.call("store", self.point(array, k) + run * size + at, f"column[{k}]")

    def along_depth(self, side: Side, count: Index) -> Iterator[Index]:
        """Yields the first `count` places of the array `column`, to load them, and then transforms it."""
        self.code.declare("vec", "column", size=f"[{self.depth_points}]")
        yield from self.code.loop("k", count, pragma=UNROLL)
        self.code.call(self.plan.depth.function(side), "column", 1)

    def depth_runs(self, block: Block) -> Index:
        return count_of(block.slices.length, self.depth_outputs)

    def pairs(self) -> Index:
        return self.code.constant("PAIRS", self.plan.steps(self.problem.channels))

    def prefetch_block(self, tensor: str, first: Index, step: Index, steps: Index) -> None:
        """Outside a sample loop, nothing else prefetches the next block. Its patches reach a row further down."""
        sizes = (*self.sizes, self.filters) if tensor == "windows" else (*self.source_sizes, self.channels)
        size, patches = product(sizes), product(self.patches)
        ahead = self.code.let("next_patch", first + (self.patches[1] if self.sizes[0].low > 1 else 0))
        per_patch = ceil_div(size.low, patches.low)
        start = self.code[tensor] + ahead // patches * size + ahead % patches * per_patch
        self.code.call("prefetch_slice", start, f"{self.block * per_patch} * sizeof *{self.code[tensor]}", step, steps)

    def point(self, array: str, point: Index) -> Index:
        return self.code[array] + point * self.strides[array]

    def declare_cells(self) -> None:
        self.code.declare("vec", "cells", size=f"[{self.points[0]}][{self.points[1]}]")

    def locate(self, patch: Index) -> list[Index]:
        """A patch's sample, and the row and column of its first result. Patches of a dilated kernel interleave."""
        code, (rows, columns), patch = self.code, self.patches, self.code.let("patch", patch)
        found = [code.let("sample", (patch // (rows * columns)).within(0, code.samples.high - 1))]
        numbers = patch // columns % rows, patch % columns
        for name, number, outputs, dilation in zip("yx", numbers, self.outputs, self.dilations, strict=True):
            found.append(code.let(name, number // dilation * outputs * dilation + number % dilation))
        return found

    def transform_patch(self, tensor: str, patch: Index, z: Index, channels: Range, array: str, offset: Index) -> None:
        """Of the convolution's input, or of its result's gradient. Cells outside the tensor count as zero."""
        code, is_input, (down, across) = self.code, tensor != "windows", self.dilations
        side: Side = "inputs" if is_input else "output_grads"
        (height, width), (rows, columns) = (self.source_sizes, self.points) if is_input else (self.sizes, self.outputs)
        top, left = (axis.phases[0].origin * is_input for axis in self.problem.axes[-2:])
        pixel_stride, (sample, y, x) = self.channels if is_input else self.filters, self.locate(patch)
        plane = code.let("plane", sample * (self.source_depth if is_input else self.depth) + z)
        zeros, pointers = code.zeros(tensor, columns * across * pixel_stride), RowPointers(code, tensor, rows)
        for i in code.loop("i", rows, pragma=UNROLL):
            start = code[tensor] + ravel(plane, (y + i * down + top, x + left), (height, width)) * pixel_stride
            code.line(f"{pointers[i]} = {choose(is_within(y, i * down + top, height), start, zeros)};")
        for c in code.loop("c", channels, code.lanes, NO_UNROLL):
            scaling = f" * {code.vector('gains_here', load(code['gains'] + c))}" if "gains" in code.parameters else ""
            self.declare_cells()
            for j in code.loop("j", columns, pragma=UNROLL):
                for is_inside in code.branches(is_within(x, j * across + left, width)):
                    for i in (
                        self.transform_column(side, j, rows) if is_inside else code.loop("i", self.points[0], 1, UNROLL)
                    ):
                        cell = load(pointers[i] + j * across * pixel_stride + c) + scaling if is_inside else "splat(0)"
                        code.line(f"cells[{i}][{j}] = {cell};")
            self.store_rows(side, array, 0, offset + (c - channels.begin))

    def transform_column(self, side: Side, j: Index, rows: Index) -> Iterator[Index]:
        """Yields the rows, to load column `j` of `cells`, and then transforms it."""
        yield from self.code.loop("i", rows, pragma=UNROLL)
        self.code.call(self.plan.rows.function(side), f"&cells[0][{j}]", self.points[1])

    def store_rows(self, side: Side, array: str, first_point: Index | int, offset: Index, store: str = "store") -> None:
        """Transforms each row of `cells`, and stores its points."""
        code, stride = self.code, self.strides[array]
        to = code.pointer("to", code[array] + stride * first_point + offset, "")
        for point, cell in self.transform_rows(side):
            code.call(store, to + point * stride, cell)

    def transform_rows(self, side: Side) -> Iterator[tuple[Index, str]]:
        """Transforms each row of `cells`, and yields its points."""
        for i in self.code.loop("i", self.points[0], pragma=UNROLL):
            self.code.call(self.plan.columns.function(side), f"cells[{i}]", 1)
            for j in self.code.loop("j", self.points[1], pragma=UNROLL):
                yield i * self.points[1] + j, f"cells[{i}][{j}]"

    def store_products(
        self, to: Index, first_row: Index, scales: tuple[Index, Index] | None = None, step: Integer = 1
    ) -> None:
        """Integer sums have `scales` for their rows, `step` apart, and for their columns."""
        for _, j, v in self.tile.each(self.code):
            row, lane, value = first_row + j, v * self.code.lanes, f"sums[0][{j}][{v}]"
            if scales:
                value = f"from_int32({value}, {scales[0][row * step]}, {load(scales[1] + lane)})"
            self.code.call("store", to + row * self.width + lane, value)

    def transform_products(self, side: Side, offset: Index, rows: Index) -> None:
        """Back into the first `rows` rows of `cells`."""
        code, start = self.code, self.code.pointer("from", self.code[self.products] + offset)
        self.declare_cells()
        for j in code.loop("j", self.points[1], pragma=UNROLL):
            for i in self.transform_column(side, j, self.points[0]):
                code.line(f"cells[{i}][{j}] = load({start + (i * self.points[1] + j) * self.strides[self.products]});")
        for i in code.loop("i", rows, pragma=UNROLL):
            code.call(self.plan.columns.function(side), f"cells[{i}]", 1)

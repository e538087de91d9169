"""The jobs of a Winograd plan for the weight gradient."""

from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.index import (
    Index,
    Range,
    as_index,
    between,
    block_at,
    maximum,
    minimum,
    ravel,
)
from convgen.backends.cpu.kernels.job import Job, main_job, private
from convgen.backends.cpu.kernels.partial_sums import sum_weight_gradients
from convgen.backends.cpu.kernels.tiles import Factor
from convgen.backends.cpu.kernels.weight_gradient import WeightSplit, add_or_store, split_sum, sums_for, weight_split
from convgen.backends.cpu.kernels.winograd import ItemSplit, WinogradPlan, depth_of, halo_slices, item_split
from convgen.backends.cpu.kernels.winograd_patches import Block, PatchLoops, algorithm, note, point_strides, transforms
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import WeightGradient
from convgen.util.arithmetic import ceil_div


def jobs(kernel: Kernel, op: WeightGradient, problem: ConvProblem, plan: WinogradPlan, setup: Setup) -> list[Job]:
    split = None if plan.per_share else weight_split(problem, setup)
    items = item_split(problem, plan.tile, split.sharers if split else 1, setup)
    (result,), width, part = kernel.members, plan.tile.vectors * setup.lanes, items.part
    # More sharers would each read only a few of the channels.
    prefetches = setup.has_many_threads and (split.sharers <= 2 if split else not setup.splits_samples)
    prefetches &= depth_of(problem).result_size == 1
    rows = plan.block * plan.span + plan.in_int16  # the last has the scales
    strides = point_strides(
        inputs=(rows + halo_slices(problem) * plan.block) * part,
        gradients=rows * width,
        products=plan.depth.taps * part * width,
    )
    sizes = strides | {"inputs": ceil_div(problem.channels, part) // items.bands * strides["inputs"]}
    sizes = {name: plan.points * size for name, size in sizes.items()}
    if plan.transforms_depth:
        runs = rows // plan.depth.outputs
        own = point_strides(depth_inputs=runs * part, depth_gradients=runs * width, depth_products=part * width)
        strides, sizes = strides | own, sizes | {name: plan.depth.points * stride for name, stride in own.items()}
    target, sharing = sums_for(result, problem, plan.per_share, setup)
    job = main_job(
        kernel,
        algorithm(plan),
        lambda code: _Loops(problem, plan, strides, code).weight_gradient(items, split, prefetches),
        {"image": op.image, "windows": op.windows},
        {"result": target} | {name: private(result, name, size) for name, size in sizes.items()},
        [note(plan), plan.tile.describe("channels", setup)],
        converts={"image", "windows"},
        support=transforms(plan, setup, "inputs", "output_grads", "kernel_grad"),
        wanted_samples=plan.samples,
        **sharing,
    )
    return [job, sum_weight_gradients(result, target)] if target is not result else [job]


class _Loops(PatchLoops):
    def weight_gradient(self, items: ItemSplit, split: WeightSplit | None, prefetches: bool) -> None:
        code = self.code
        size, parts = code.constants(PART=items.part, PARTS=ceil_div(self.channels.low, items.part) // items.bands)
        bands = code.constant("BANDS", items.bands)
        for patches, mine, result, adds in split_sum(
            code, self.all_patches, self.block, bands * self.panels * parts, split
        ):
            count = code.let("count", patches.length)
            for span in code.loop("span", self.spans):
                block = Block(patches.begin, count, self.slices(span))
                for item in code.loop("item", mine):
                    self._item(block, item, mine, (bands, parts, size), result, adds | (span >= 1), prefetches)

    def _item(
        self,
        block: Block,
        item: Index,
        mine: Range,
        layout: tuple[Index, Index, Index],
        result: Index,
        adds: Index,
        prefetches: bool,
    ) -> None:
        """A panel of filters, or a part of the channels, is transformed at its first item."""
        code, width, (bands, parts, size) = self.code, self.width, layout
        band, panel, part = code.unravel(item, band=bands, panel=self.panels, part=parts)
        channels = block_at(code.let("first_channel", (band * parts + part) * size), size, self.channels)
        filters = block_at(code.let("first_filter", panel * width), width, self.filters)
        own_inputs = part * self.all_points * self.strides["inputs"]
        is_new = item - mine.begin < parts
        is_new_part = code.let("is_new_part", is_new | panel.equals(0) if bands.low > 1 else is_new)
        is_new_panel = code.let("is_new_panel", part.equals(0) | item.equals(mine.begin))
        first_slice, real = self.slices_read(block)
        for _ in code.when(is_new_part):
            for t, patch, z in self.each_patch(block, real):
                self.transform_patch("image", patch, first_slice + z, channels, "inputs", own_inputs + t * size)
        for _ in code.when(is_new_panel):
            for t, patch, z in self.each_patch(block):
                self.transform_patch("windows", patch, block.slices.begin + z, filters, "gradients", t * width)
        for point in code.loop("point", self.all_points, pragma=NO_UNROLL):
            for name in ("image", "windows") if prefetches else ():
                step = (item - mine.begin) * self.all_points + point
                self.prefetch_block(name, block.first + block.count, step, mine.length * self.all_points)
            inputs, gradients = self.point("inputs", point) + own_inputs, self.point("gradients", point)
            scales = (inputs + self.block * size, gradients + self.block * width) if self.plan.in_int16 else None
            if scales:
                for _ in code.when(is_new_part):
                    code.call("quantize_columns", inputs, block.count, channels.length, size, scales[0])
                for _ in code.when(is_new_panel):
                    code.call("quantize_columns", gradients, block.count, filters.length, width, scales[1])
            products = self.point("products", point)
            if self.plan.transforms_depth:
                self._multiply_in_depth(block, real, inputs, gradients, products, channels, size)
                continue
            for tap in code.loop("tap", self.depth_taps, pragma=NO_UNROLL):
                shift = tap * self.depth_dilation
                begin, terms = self._terms(block, real, shift)
                factors = inputs + (begin + shift * block.count) * size, gradients + begin * width
                self._multiply(*factors, terms, products + tap * size * width, channels, size, scales)
        for tap, row in code.nest(["tap", "row"], [self.depth_taps, channels.length]):
            for c, lanes in code.vectors(self.filters, filters, NO_UNROLL):
                self.transform_products("kernel_grad", (tap * size + row) * width + (c - filters.begin), self.taps[0])
                for i, j in code.nest("ij", self.taps, UNROLL):
                    at = ravel(tap, (i, j, channels.begin + row, c), (*self.taps, self.channels, self.filters))
                    add_or_store(code, result + at, f"cells[{i}][{j}]", lanes, adds)

    def _multiply(
        self,
        inputs: Index,
        gradients: Index,
        terms: Index,
        to: Index,
        channels: Range,
        size: Index,
        scales: tuple[Index, Index] | None = None,
    ) -> None:
        code, tile, steps = self.code, self.tile, (terms + 1) // 2 if scales else terms
        for c in code.loop("c", channels.length, tile.constants(code)[1], NO_UNROLL):
            tile.zero(code)
            tile.accumulate(code, steps, Factor(inputs + c, size, column=1), Factor(gradients, self.width))
            self.store_products(to, c, scales)

    def _multiply_in_depth(
        self, block: Block, real: Range, inputs: Index, gradients: Index, to: Index, channels: Range, size: Index
    ) -> None:
        """A matrix product for each of the depth's points, between their transforms."""
        code, matrix = self.code, size * self.width
        self.transform_depth("inputs", block, inputs, size, real, "depth_inputs")
        self.transform_depth(
            "output_grads", block, gradients, self.width, between(0, block.slices.length), "depth_gradients"
        )
        rows = self.depth_rows(block)
        for z in code.loop("z", self.depth_points, pragma=NO_UNROLL):
            factors = self.point("depth_inputs", z), self.point("depth_gradients", z)
            self._multiply(*factors, rows, self.point("depth_products", z), channels, size)
        for at in code.loop("at", channels.length * self.width, code.lanes, NO_UNROLL):
            for k in self.along_depth("kernel_grad", self.depth_points):
                code.line(f"column[{k}] = {load(self.point('depth_products', k) + at)};")
            for k in code.loop("k", self.depth_taps, pragma=UNROLL):
                code.call("store", to + k * matrix + at, f"column[{k}]")

    def _terms(self, block: Block, real: Range, shift: Index) -> tuple[Index, Index]:
        """The first of the block's patches whose input, `shift` slices further on, is no padding, and their number."""
        if not any(self.depth_axis.halo):
            return as_index(0), block.size
        begin = self.code.let("first_term", maximum(0, real.begin - shift) * block.count)
        return begin, self.code.let("terms", minimum(block.slices.length, real.end - shift) * block.count - begin)

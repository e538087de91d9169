"""The jobs of a Winograd plan for the forward pass or the data gradient."""

from convgen.backends.cpu.kernels import winograd_weights
from convgen.backends.cpu.kernels.axes import is_within
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.index import (
    Index,
    Range,
    all_of,
    as_index,
    between,
    block_at,
    count_of,
    product,
    ravel,
)
from convgen.backends.cpu.kernels.job import Job, private
from convgen.backends.cpu.kernels.tiles import Factor
from convgen.backends.cpu.kernels.winograd import WinogradPlan, axis_patches, halo_slices, weights_fit_l2
from convgen.backends.cpu.kernels.winograd_patches import Block, PatchLoops, algorithm, note, point_strides, transforms
from convgen.backends.cpu.machine import Setup
from convgen.graph.alignment import aligned
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv
from convgen.util.arithmetic import ceil_div


def jobs(kernel: Kernel, op: Conv, problem: ConvProblem, plan: WinogradPlan, setup: Setup) -> list[Job]:
    head, width = kernel.members[0], plan.tile.vectors * setup.lanes
    patch_size, patch = (
        ceil_div(n, setup.lanes) * setup.lanes for n in (plan.steps(problem.channels), problem.channels)
    )
    rows = plan.block * plan.span if plan.transforms_depth else plan.product_rows
    weight_rows = plan.steps(plan.depth.points * problem.channels) + plan.in_int16  # the last has the scales
    strides = point_strides(
        kernels=weight_rows * width,
        inputs=(rows + halo_slices(problem) * plan.block) * patch_size,
        products=rows * width,
    )
    sizes = {name: plan.points * strides[name] for name in ("inputs", "products")}
    if plan.in_int16:  # each patch is rounded while it is still in the L1 cache
        strides |= point_strides(unrounded=patch)
        sizes |= {"unrounded": plan.points * strides["unrounded"], "scales": plan.block * aligned(plan.points)}
    if plan.transforms_depth:
        own = point_strides(depth_inputs=plan.product_rows * patch_size, depth_products=plan.product_rows * width)
        strides, sizes = strides | own, sizes | {name: plan.depth.points * stride for name, stride in own.items()}
        if problem.filters <= width <= patch_size:  # a point's inputs are read once, so its products overwrite them
            del strides["products"], sizes["products"]
    weights, preparation = winograd_weights.jobs(head, op, problem, plan, strides, setup)
    band = ceil_div(plan.block, axis_patches(problem.columns, plan.columns)) * plan.rows.outputs
    ahead = band * problem.columns.result_size
    if plan.span > 1 and plan.block < axis_patches(problem.columns, plan.columns):  # the next block is beside this one
        ahead = plan.block * plan.columns.outputs
    epilogue = Epilogue(kernel, setup, ahead=ahead)
    main = epilogue.jobs(
        algorithm(plan),
        lambda code: _Loops(problem, plan, strides, code).convolve(epilogue, patch_size),
        {"source": op.source, **weights},
        [note(plan), plan.tile.describe("patches", setup)],
        spaces={name: private(head, name, size) for name, size in sizes.items()},
        converts={"source"},
        support=transforms(plan, setup, "inputs", "outputs"),
        wanted_samples=plan.samples,
    )
    return [*preparation, *main]


class _Loops(PatchLoops):
    def convolve(self, epilogue: Epilogue, patch_size: int) -> None:
        code, setup = self.code, epilogue.setup
        patch_stride, patches = code.constant("PATCH_STRIDE", patch_size), code.let("patches", self.all_patches)
        items = count_of(patches, self.block) * self.spans * self.panels
        mine, run_begin = code.split(items), code.run_begin(items)
        has_more_blocks = setup.options.batch * product(self.patches).low > setup.options.threads * self.plan.block
        prefetches = setup.has_many_threads and not setup.splits_samples and has_more_blocks and self.depth.low == 1
        for item in code.loop("item", mine):
            number, panel = item // self.panels, code.let("panel", item % self.panels)
            first = code.let("block", number // self.spans * self.block)
            count = code.let("count", block_at(first, self.block, patches).length.within(1, self.plan.block))
            block = Block(first, count, self.slices(number % self.spans))
            first_slice, real = self.slices_read(block)
            for _ in code.when(panel.equals(0) | item.equals(run_begin)):
                self._transform_inputs(block, first_slice, real, patch_stride)
            for point in code.loop("point", self.all_points, pragma=NO_UNROLL):
                step = panel * self.all_points + point
                if prefetches:
                    self.prefetch_block("source", first + self.block, step, self.panels * self.all_points)
                multiply = self._multiply_in_depth if self.plan.transforms_depth else self._multiply
                multiply(block, real, point, self.point("kernels", step), patch_stride, setup)
            self._finish(block, panel, epilogue)

    @property
    def _scale_stride(self) -> Index:
        return self.code.constant("SCALE_STRIDE", aligned(self.plan.points))

    def _transform_inputs(self, block: Block, first_slice: Index, real: Range, patch_stride: Index) -> None:
        code = self.code
        for t, patch, z in self.each_patch(block, real):
            array, offset = ("unrounded", as_index(0)) if self.plan.in_int16 else ("inputs", t * patch_stride)
            self.transform_patch("source", patch, first_slice + z, between(0, self.channels), array, offset)
            if self.plan.in_int16:
                matrix = code[array], self.all_points, self.channels, self.strides[array]
                pairs = code["inputs"] + t * patch_stride, self.strides["inputs"]
                code.call("quantize_rows", *matrix, *pairs, code["scales"] + t * self._scale_stride)
        is_padded = any(self.depth_axis.halo) and not self.plan.transforms_depth
        for point in code.loop("point", self.all_points, pragma=NO_UNROLL) if is_padded else ():
            start, size = self.point("inputs", point), block.count * patch_stride
            for padding in (between(0, real.begin), between(real.end, block.slices.length + self.halo)):
                for at in code.loop("at", between(padding.begin * size, padding.end * size), code.lanes):
                    code.call("store", start + at, "splat(0)")

    def _multiply(
        self, block: Block, real: Range, point: Index, weights: Index, patch_stride: Index, setup: Setup
    ) -> None:
        """One point's matrix product. A tile skips the depth taps for which it has only padding."""
        code, tile, width, columns = self.code, self.tile, self.width, self.tile.constants(self.code)[1]
        steps, scales, prefetch = self.channels, None, self._prefetching(weights, setup)
        if self.plan.in_int16:
            steps = self.pairs()
            scales = code["scales"] + point, weights + steps * width
        for t in code.loop("t", block.size, columns, NO_UNROLL):
            tile.zero(code)
            for tap in code.loop("tap", self.depth_taps, pragma=NO_UNROLL):
                row = code.let("row", t + tap * self.depth_dilation * block.count)
                meets = real.begin * block.count < row + columns, row < real.end * block.count
                for _ in code.when(all_of(meets if any(self.depth_axis.halo) else ())):
                    inputs = Factor(self.point("inputs", point) + row * patch_stride, 1, column=patch_stride)
                    tile.accumulate(code, steps, inputs, Factor(weights + tap * steps * width, width), prefetch)
            self.store_products(self.point("products", point), t, scales, self._scale_stride)

    def _multiply_in_depth(
        self, block: Block, real: Range, point: Index, weights: Index, patch_stride: Index, setup: Setup
    ) -> None:
        """A matrix product for each of the depth's points, between their transforms."""
        code, tile, width, prefetch = self.code, self.tile, self.width, self._prefetching(weights, setup)
        self.transform_depth("inputs", block, self.point("inputs", point), patch_stride, real, "depth_inputs")
        rows, size = self.depth_rows(block), block.count * width
        for z in code.loop("z", self.depth_points, pragma=NO_UNROLL):
            for t in code.loop("t", rows, tile.constants(code)[1], NO_UNROLL):
                tile.zero(code)
                inputs = Factor(self.point("depth_inputs", z) + t * patch_stride, 1, column=patch_stride)
                own_weights = Factor(weights + z * self.channels * width, width)
                tile.accumulate(code, self.channels, inputs, own_weights, prefetch)
                self.store_products(self.point("depth_products", z), t)
        for run in code.loop("run", self.depth_runs(block), pragma=NO_UNROLL):
            for at in code.loop("at", size, code.lanes, NO_UNROLL):
                for k in self.along_depth("outputs", self.depth_points):
                    code.line(f"column[{k}] = {load(self.point('depth_products', k) + run * size + at)};")
                for k in code.loop("k", self.depth_outputs, pragma=UNROLL):
                    to = self.point(self.products, point) + (run * self.depth_outputs + k) * size + at
                    code.call("store", to, f"column[{k}]")

    def _prefetching(self, weights: Index, setup: Setup) -> str:
        """The statement by which each step of a tile prefetches some of the next point's weights, if they are far."""
        if weights_fit_l2(self.problem, self.plan.points * self.plan.depth.points, setup):
            return ""
        ahead = self.code.pointer("ahead", weights + self.strides["kernels"])
        return f"prefetch({ahead} += {ceil_div(self.width.low * self.tile.columns, self.plan.product_rows)});"

    def _finish(self, block: Block, panel: Index, epilogue: Epilogue) -> None:
        code, width = self.code, self.width
        for c, finish in epilogue.strips(code, block_at(panel * width, width, self.filters)):
            for t, patch, z in self.each_patch(block):
                sample, *start = self.locate(patch)
                plane = code.let("plane", sample * self.depth + block.slices.begin + z)
                self.transform_products("outputs", t * width + c % width, self.outputs[0])
                for i in code.loop("i", self.outputs[0], pragma=NO_UNROLL):
                    for j in code.loop("j", self.outputs[1], pragma=UNROLL):
                        offsets = i * self.dilations[0], j * self.dilations[1]
                        for _ in code.when(all_of(map(is_within, start, offsets, self.sizes))):
                            finish(ravel(plane, map(Index.__add__, start, offsets), self.sizes), f"cells[{i}][{j}]")

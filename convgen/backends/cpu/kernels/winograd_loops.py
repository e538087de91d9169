"""The jobs of a Winograd plan, for all three passes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from convgen.backends.cpu.kernels.axes import axis_sizes, is_within
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code, RowPointers, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.epilogue import Epilogue, suits_nontemporal
from convgen.backends.cpu.kernels.index import (
    Index,
    Integer,
    Range,
    all_of,
    as_index,
    between,
    block_at,
    choose,
    count_of,
    minimum,
    product,
    ravel,
)
from convgen.backends.cpu.kernels.job import Job, helper, main_job, private, side_job
from convgen.backends.cpu.kernels.packing import Panels, pack
from convgen.backends.cpu.kernels.partial_sums import sum_weight_gradients
from convgen.backends.cpu.kernels.tiles import Factor
from convgen.backends.cpu.kernels.toom_cook import Side, statements
from convgen.backends.cpu.kernels.weight_gradient import WeightSplit, add_or_store, split_sum, sums_for, weight_split
from convgen.backends.cpu.kernels.winograd import ItemSplit, WinogradPlan, axis_patches, item_split, weights_fit_l2
from convgen.backends.cpu.machine import Setup
from convgen.graph.alignment import ALIGNMENT, aligned
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, WeightGradient
from convgen.graph.tensor import Tensor, per_channel
from convgen.util.arithmetic import ceil_div

_SOON_READ = 8  # transformed weights are read at once, so they must be this much larger to skip the caches


def jobs(kernel: Kernel, op: Conv, problem: ConvProblem, plan: WinogradPlan, setup: Setup) -> list[Job]:
    head, width = kernel.members[0], plan.tile.vectors * setup.lanes
    panels, packing = pack(head, op, problem, width, setup)
    patch_size, patch = (
        ceil_div(n, setup.lanes) * setup.lanes for n in (plan.steps(problem.channels), problem.channels)
    )
    strides = _point_strides(
        kernels=(plan.steps(problem.channels) + plan.in_int16) * width,  # the last row has the scales
        inputs=plan.block * patch_size,
        products=plan.block * width,
    )
    sizes = {name: plan.points * strides[name] for name in ("inputs", "products")}
    if plan.in_int16:  # each patch is rounded while it is still in the L1 cache
        strides |= _point_strides(unrounded=patch)
        sizes |= {"unrounded": plan.points * strides["unrounded"], "scales": plan.block * aligned(plan.points)}
    loops = partial(_Loops, problem, plan, strides)
    kernels = {"kernels": helper(head, "kernels", per_channel(panels.count * plan.points * strides["kernels"]))}
    store = "store_nontemporal" if suits_nontemporal(kernels["kernels"].shape.size // _SOON_READ, setup) else "store"
    balancing = [_largest_weights(head, op)] if plan.in_int16 else []
    gains = {name: tensor for job in balancing for name, tensor in job.writes.items()}
    transform = side_job(
        head,
        "winograd_weights",
        f"Transforms the weights, into panels of {width} filters for each point.",
        lambda code: (_Loops.round_weights if plan.in_int16 else _Loops.transform_weights)(loops(code), panels, store),
        {"weights": panels.weights, **gains},
        kernels,
    )
    band = ceil_div(plan.block, axis_patches(problem.columns, plan.columns)) * plan.rows.outputs
    epilogue = Epilogue(kernel, setup, ahead=band * problem.columns.result_size)
    main = epilogue.jobs(
        _algorithm(plan),
        lambda code: loops(code).convolve(epilogue, patch_size),
        {"source": op.source, **kernels, **gains},
        [_note(plan), plan.tile.describe("patches", setup)],
        spaces={name: private(head, name, size) for name, size in sizes.items()},
        converts={"source"},
        support=_transforms(plan, setup, "inputs", "outputs"),
        wanted_samples=plan.samples,
    )
    return [*packing, *balancing, replace(transform, support=_transforms(plan, setup, "kernel")), *main]


def _largest_weights(head: Tensor, op: Conv) -> Job:
    """For each channel of the source. The transpose has those along the weights' last axis."""
    taps, rows, columns = op.window.taps, op.weights.shape.width, op.weights.shape.channels

    def body(code: Code) -> None:
        channels, filters = code.constants(CHANNELS=rows, FILTERS=columns)
        for (number,) in code.parallel(number=count_of(filters, code.lanes) if op.transposed else channels):
            code.declare("vec", "largest", "splat(LEAST_NORM)")
            if op.transposed:
                c = code.let("c", number * code.lanes)
                for row in code.loop("row", channels * taps):
                    code.line(f"largest = clamp_min(largest, magnitude({load(code['weights'] + row * filters + c)}));")
                code.store(code["gains"] + c, "largest", code.lanes_at(c, filters))
                continue
            for tap in code.loop("tap", taps):
                for c, lanes in code.vectors(filters):
                    weights = load(code["weights"] + ravel(tap, (number, c), (channels, filters)))
                    code.line(f"largest = clamp_min(largest, magnitude(first_lanes({weights}, {lanes}, 0)));")
            code.line(f"{code['gains'][number]} = max_of_lanes(largest);")

    gains = {"gains": helper(head, "gains", per_channel(op.source.shape.channels))}
    comment = "Finds each channel's largest weight."
    return side_job(head, "largest_weights", comment, body, {"weights": op.weights}, gains)


def weight_jobs(
    kernel: Kernel, op: WeightGradient, problem: ConvProblem, plan: WinogradPlan, setup: Setup
) -> list[Job]:
    split = None if plan.per_share else weight_split(problem, setup)
    items = item_split(problem, plan.tile, split.sharers if split else 1, setup)
    (result,), width, part = kernel.members, plan.tile.vectors * setup.lanes, items.part
    # More sharers would each read only a few of the channels.
    prefetches = setup.has_many_threads and (split.sharers <= 2 if split else not setup.splits_samples)
    rows = plan.block + plan.in_int16  # the last has the scales
    strides = _point_strides(inputs=rows * part, gradients=rows * width, products=part * width)
    sizes = strides | {"inputs": ceil_div(problem.channels, part) // items.bands * strides["inputs"]}
    target, sharing = sums_for(result, problem, plan.per_share, setup)
    job = main_job(
        kernel,
        _algorithm(plan),
        lambda code: _Loops(problem, plan, strides, code).weight_gradient(items, split, prefetches),
        {"image": op.image, "windows": op.windows},
        {"result": target} | {name: private(result, name, plan.points * size) for name, size in sizes.items()},
        [_note(plan), plan.tile.describe("channels", setup)],
        converts={"image", "windows"},
        support=_transforms(plan, setup, "inputs", "output_grads", "kernel_grad"),
        wanted_samples=plan.samples,
        **sharing,
    )
    return [job, sum_weight_gradients(result, target)] if target is not result else [job]


def _point_strides(**sizes: int) -> dict[str, int]:
    """Odd numbers of cache lines, so that a patch's points fall into different cache sets."""
    return {name: (ceil_div(size, ALIGNMENT) | 1) * ALIGNMENT for name, size in sizes.items()}


def _transforms(plan: WinogradPlan, setup: Setup, *sides: Side) -> dict[str, list[str]]:
    precision = setup.options.precision
    return {f.function(side): statements(f, side, precision) for side in sides for f in (plan.rows, plan.columns)}


def _algorithm(plan: WinogradPlan) -> str:
    return "Winograd int16" if plan.in_int16 else "Winograd"


def _note(plan: WinogradPlan) -> str:
    y, x = plan.rows, plan.columns
    direct = y.outputs * y.taps * x.outputs * x.taps
    return f"Winograd F({y.outputs}x{x.outputs}, {y.taps}x{x.taps}): {plan.points} products, not {direct}."


class _Loops:
    """Pairs are (rows, columns). In the C, `cells` has a vector for each point of a patch."""

    def __init__(self, problem: ConvProblem, plan: WinogradPlan, strides: dict[str, int], code: Code) -> None:
        def pair(name: str, values: Iterable[int]) -> list[Index]:
            return [code.constant(f"{name}_{axis}", value) for axis, value in zip("YX", values, strict=True)]

        self.code, self.problem, self.plan, self.tile = code, problem, plan, plan.tile
        filterings, width = (plan.rows, plan.columns), plan.tile.vectors * code.lanes.low
        self.sizes = list(axis_sizes(code, [axis.result_size for axis in problem.axes]).values())
        self.source_sizes = list(axis_sizes(code, [axis.source_size for axis in problem.axes], "SOURCE_").values())
        _, self.channels, self.filters = problem.constants(code)
        self.panels, self.width = code.constants(PANELS=ceil_div(problem.filters, width), PANEL_WIDTH=width)
        self.taps = pair("TAPS", (each.taps for each in filterings))
        self.points = pair("POINTS", (each.points for each in filterings))
        self.outputs = pair("OUTPUTS", (each.outputs for each in filterings))
        self.patches = pair("PATCHES", map(axis_patches, problem.axes, filterings))
        self.dilations = pair("DILATION", (axis.tap_step for axis in problem.axes))
        self.all_points, self.block = code.constants(POINTS=plan.points, BLOCK=plan.block)
        self.all_patches = code.samples * self.patches[0] * self.patches[1]
        self.strides = {
            name: code.constant(f"{name.removesuffix('s').upper()}_STRIDE", size) for name, size in strides.items()
        }

    def transform_weights(self, panels: Panels, store: str) -> None:
        code = self.code
        for panel, c in code.parallel(panel=self.panels, c=self.channels):
            for lane in code.loop("lane", self.width, code.lanes, NO_UNROLL):
                self._load_kernel(panels, panel, c, lane)
                self._store_rows("kernel", "kernels", panel * self.all_points, c * self.width + lane, store)

    def round_weights(self, panels: Panels, store: str) -> None:
        """Transforms them twice: for each point's norms, and then to round them. A copy would leave the cache."""
        code, stride, pairs = self.code, self.strides["kernels"], self._pairs()
        for panel, vector in code.parallel(panel=self.panels, vector=self.tile.vectors):
            lane = code.let("lane", vector * code.lanes)
            to = code.pointer("to", code["kernels"] + panel * self.all_points * stride + lane, "")
            code.declare("vec", "squares", "{{0}}", f"[{self.all_points}]")
            for c in code.loop("c", self.channels, pragma=NO_UNROLL):
                self._load_kernel(panels, panel, c, lane)
                for point, cell in self._transform_rows("kernel"):
                    code.line(f"squares[{point}] += {cell} * {cell};")
            code.declare("vec", "multipliers", size=f"[{self.all_points}]")
            code.call("point_multipliers", "multipliers", "squares", self.all_points, to + pairs * self.width, stride)
            for pair in code.loop("pair", pairs, pragma=NO_UNROLL):
                code.declare("mask", "integers", size=f"[2][{self.all_points}]")
                for half in code.loop("half", minimum(2, self.channels - pair * 2), pragma=NO_UNROLL):
                    self._load_kernel(panels, panel, code.let("c", pair * 2 + half), lane)
                    for point, cell in self._transform_rows("kernel"):
                        code.line(f"integers[{half}][{point}] = to_int16({cell}, multipliers[{point}]);")
                for _ in code.when(pair * 2 + 1 >= self.channels):
                    code.line("memset(integers[1], 0, sizeof integers[1]);")
                for point in code.loop("point", self.all_points):
                    both = f"pair_lanes(integers[0][{point}], integers[1][{point}])"
                    code.call(store, to + point * stride + pair * self.width, both)

    def _pairs(self) -> Index:
        return self.code.constant("PAIRS", self.plan.steps(self.problem.channels))

    def _load_kernel(self, panels: Panels, panel: Index, c: Index, lane: Index) -> None:
        """Into `cells`, with its columns transformed."""
        scaling = ""
        if self.plan.in_int16:
            scaling = " * " + self.code.vector("gain", f"splat(1 / {self.code['gains'][c]})")
        self._declare_cells()
        for j in self.code.loop("j", self.taps[1], pragma=UNROLL):
            for i in self._transform_column("kernel", j, self.taps[0]):
                row = panels.at(self.code, panel, (i * self.taps[1] + j) * self.channels + c)
                self.code.line(f"cells[{i}][{j}] = load({row.start + lane}){scaling};")

    def convolve(self, epilogue: Epilogue, patch_size: int) -> None:
        code, tile, width = self.code, self.tile, self.width
        patch_stride, patches = code.constant("PATCH_STRIDE", patch_size), code.let("patches", self.all_patches)
        items = count_of(patches, self.block) * self.panels
        mine, run_begin = code.split(items), code.run_begin(items)
        setup, scale_stride = epilogue.setup, code.constant("SCALE_STRIDE", aligned(self.plan.points))
        has_more_blocks = setup.options.batch * product(self.patches).low > setup.options.threads * self.plan.block
        prefetches = setup.has_many_threads and not setup.splits_samples and has_more_blocks
        for item in code.loop("item", mine):
            first, panel = code.let("block", item // self.panels * self.block), code.let("panel", item % self.panels)
            count = code.let("count", block_at(first, self.block, patches).length.within(1, self.plan.block))
            for _ in code.when(panel.equals(0) | item.equals(run_begin)):
                for t in code.loop("t", count):
                    array, offset = ("unrounded", as_index(0)) if self.plan.in_int16 else ("inputs", t * patch_stride)
                    self._transform_patch("source", first + t, between(0, self.channels), array, offset)
                    if self.plan.in_int16:
                        matrix = code[array], self.all_points, self.channels, self.strides[array]
                        pairs = code["inputs"] + t * patch_stride, self.strides["inputs"]
                        code.call("quantize_rows", *matrix, *pairs, code["scales"] + t * scale_stride)
            for point in code.loop("point", self.all_points, pragma=NO_UNROLL):
                if prefetches:
                    step = panel * self.all_points + point
                    self._prefetch_block("source", first + self.block, step, self.panels * self.all_points)
                weights, prefetch = self._point("kernels", panel * self.all_points + point), ""
                steps, scales = self.channels, None
                if self.plan.in_int16:
                    steps = self._pairs()
                    scales = code["scales"] + point, weights + steps * width
                if not weights_fit_l2(self.problem, self.plan.points, epilogue.setup):  # prefetch the next point's
                    ahead = code.pointer("ahead", weights + self.strides["kernels"])
                    prefetch = f"prefetch({ahead} += {ceil_div(width.low * tile.columns, self.plan.block)});"
                for t in code.loop("t", count, tile.constants(code)[1], NO_UNROLL):
                    tile.zero(code)
                    inputs = Factor(self._point("inputs", point) + t * patch_stride, 1, column=patch_stride)
                    tile.accumulate(code, steps, inputs, Factor(weights, width), prefetch)
                    self._store_products(point, t, scales, scale_stride)
            for c, finish in epilogue.strips(code, block_at(panel * width, width, self.filters)):
                for t in code.loop("t", count):
                    sample, *start = self._locate(first + t)
                    self._transform_products("outputs", t * width + c % width, self.outputs[0])
                    for i in code.loop("i", self.outputs[0], pragma=NO_UNROLL):
                        for j in code.loop("j", self.outputs[1], pragma=UNROLL):
                            offsets = i * self.dilations[0], j * self.dilations[1]
                            for _ in code.when(all_of(map(is_within, start, offsets, self.sizes))):
                                pixel = ravel(sample, map(Index.__add__, start, offsets), self.sizes)
                                finish(pixel, f"cells[{i}][{j}]")

    def weight_gradient(self, items: ItemSplit, split: WeightSplit | None, prefetches: bool) -> None:
        """A panel of filters, or a part of the channels, is transformed at its first item."""
        code, tile, width = self.code, self.tile, self.width
        size, parts = code.constants(PART=items.part, PARTS=ceil_div(self.channels.low, items.part) // items.bands)
        bands = code.constant("BANDS", items.bands)
        results = bands * self.panels * parts
        for block, mine, result, adds in split_sum(code, self.all_patches, self.block, results, split):
            count = code.let("count", block.length)
            for item in code.loop("item", mine):
                band, panel, part = code.unravel(item, band=bands, panel=self.panels, part=parts)
                channels = block_at(code.let("first_channel", (band * parts + part) * size), size, self.channels)
                filters = block_at(code.let("first_filter", panel * width), width, self.filters)
                own_inputs = part * self.all_points * self.strides["inputs"]
                is_new = item - mine.begin < parts
                is_new_part = code.let("is_new_part", is_new | panel.equals(0) if items.bands > 1 else is_new)
                is_new_panel = code.let("is_new_panel", part.equals(0) | item.equals(mine.begin))
                for _ in code.when(is_new_part):
                    for t in code.loop("t", count):
                        self._transform_patch("image", block.begin + t, channels, "inputs", own_inputs + t * size)
                for _ in code.when(is_new_panel):
                    for t in code.loop("t", count):
                        self._transform_patch("windows", block.begin + t, filters, "gradients", t * width)
                for point in code.loop("point", self.all_points, pragma=NO_UNROLL):
                    for name in ("image", "windows") if prefetches else ():
                        step = (item - mine.begin) * self.all_points + point
                        self._prefetch_block(name, block.end, step, mine.length * self.all_points)
                    inputs, gradients = self._point("inputs", point) + own_inputs, self._point("gradients", point)
                    steps, scales = count, None
                    if self.plan.in_int16:
                        steps, scales = (count + 1) // 2, (inputs + self.block * size, gradients + self.block * width)
                        for _ in code.when(is_new_part):
                            code.call("quantize_columns", inputs, count, channels.length, size, scales[0])
                        for _ in code.when(is_new_panel):
                            code.call("quantize_columns", gradients, count, filters.length, width, scales[1])
                    for c in code.loop("c", channels.length, tile.constants(code)[1], NO_UNROLL):
                        tile.zero(code)
                        tile.accumulate(code, steps, Factor(inputs + c, size, column=1), Factor(gradients, width))
                        self._store_products(point, c, scales)
                for row in code.loop("row", channels.length):
                    for c, lanes in code.vectors(self.filters, filters, NO_UNROLL):
                        self._transform_products("kernel_grad", row * width + (c - filters.begin), self.taps[0])
                        for i, j in code.nest("ij", self.taps, UNROLL):
                            at = ravel(i, (j, channels.begin + row, c), (self.taps[1], self.channels, self.filters))
                            add_or_store(code, result + at, f"cells[{i}][{j}]", lanes, adds)

    def _prefetch_block(self, tensor: str, first: Index, step: Index, steps: Index) -> None:
        """Outside a sample loop, nothing else prefetches the next block. Its patches reach a row further down."""
        sizes = (*self.sizes, self.filters) if tensor == "windows" else (*self.source_sizes, self.channels)
        size, patches = product(sizes), product(self.patches)
        ahead = self.code.let("next_patch", first + (self.patches[1] if self.sizes[0].low > 1 else 0))
        per_patch = ceil_div(size.low, patches.low)
        start = self.code[tensor] + ahead // patches * size + ahead % patches * per_patch
        self.code.call("prefetch_slice", start, f"{self.block * per_patch} * sizeof *{self.code[tensor]}", step, steps)

    def _point(self, array: str, point: Index) -> Index:
        return self.code[array] + point * self.strides[array]

    def _declare_cells(self) -> None:
        self.code.declare("vec", "cells", size=f"[{self.points[0]}][{self.points[1]}]")

    def _locate(self, patch: Index) -> list[Index]:
        """A patch's sample, and the row and column of its first result. Patches of a dilated kernel interleave."""
        code, (rows, columns), patch = self.code, self.patches, self.code.let("patch", patch)
        found = [code.let("sample", (patch // (rows * columns)).within(0, code.samples.high - 1))]
        numbers = patch // columns % rows, patch % columns
        for name, number, outputs, dilation in zip("yx", numbers, self.outputs, self.dilations, strict=True):
            found.append(code.let(name, number // dilation * outputs * dilation + number % dilation))
        return found

    def _transform_patch(self, tensor: str, patch: Index, channels: Range, array: str, offset: Index) -> None:
        """Of the convolution's input, or of its result's gradient. Cells outside the tensor count as zero."""
        code, is_input, (down, across) = self.code, tensor != "windows", self.dilations
        side: Side = "inputs" if is_input else "output_grads"
        (height, width), (rows, columns) = (self.source_sizes, self.points) if is_input else (self.sizes, self.outputs)
        top, left = (axis.phases[0].origin * is_input for axis in self.problem.axes)
        pixel_stride, (sample, y, x) = self.channels if is_input else self.filters, self._locate(patch)
        zeros, pointers = code.zeros(tensor, columns * across * pixel_stride), RowPointers(code, tensor, rows)
        for i in code.loop("i", rows, pragma=UNROLL):
            start = code[tensor] + ravel(sample, (y + i * down + top, x + left), (height, width)) * pixel_stride
            code.line(f"{pointers[i]} = {choose(is_within(y, i * down + top, height), start, zeros)};")
        for c in code.loop("c", channels, code.lanes, NO_UNROLL):
            scaling = f" * {code.vector('gains_here', load(code['gains'] + c))}" if "gains" in code.parameters else ""
            self._declare_cells()
            for j in code.loop("j", columns, pragma=UNROLL):
                for is_inside in code.branches(is_within(x, j * across + left, width)):
                    for i in (
                        self._transform_column(side, j, rows)
                        if is_inside
                        else code.loop("i", self.points[0], 1, UNROLL)
                    ):
                        cell = load(pointers[i] + j * across * pixel_stride + c) + scaling if is_inside else "splat(0)"
                        code.line(f"cells[{i}][{j}] = {cell};")
            self._store_rows(side, array, 0, offset + (c - channels.begin))

    def _transform_column(self, side: Side, j: Index, rows: Index) -> Iterator[Index]:
        """Yields the rows, to load column `j` of `cells`, and then transforms it."""
        yield from self.code.loop("i", rows, pragma=UNROLL)
        self.code.call(self.plan.rows.function(side), f"&cells[0][{j}]", self.points[1])

    def _store_rows(
        self, side: Side, array: str, first_point: Index | int, offset: Index, store: str = "store"
    ) -> None:
        """Transforms each row of `cells`, and stores its points."""
        code, stride = self.code, self.strides[array]
        to = code.pointer("to", code[array] + stride * first_point + offset, "")
        for point, cell in self._transform_rows(side):
            code.call(store, to + point * stride, cell)

    def _transform_rows(self, side: Side) -> Iterator[tuple[Index, str]]:
        """Transforms each row of `cells`, and yields its points."""
        for i in self.code.loop("i", self.points[0], pragma=UNROLL):
            self.code.call(self.plan.columns.function(side), f"cells[{i}]", 1)
            for j in self.code.loop("j", self.points[1], pragma=UNROLL):
                yield i * self.points[1] + j, f"cells[{i}][{j}]"

    def _store_products(
        self, point: Index, first_row: Index, scales: tuple[Index, Index] | None, step: Integer = 1
    ) -> None:
        """Integer sums have `scales` for their rows, `step` apart, and for their columns."""
        for _, j, v in self.tile.each(self.code):
            row, lane, value = first_row + j, v * self.code.lanes, f"sums[0][{j}][{v}]"
            if scales:
                value = f"from_int32({value}, {scales[0][row * step]}, {load(scales[1] + lane)})"
            self.code.call("store", self._point("products", point) + row * self.width + lane, value)

    def _transform_products(self, side: Side, offset: Index, rows: Index) -> None:
        """Back into the first `rows` rows of `cells`."""
        code, start = self.code, self.code.pointer("from", self.code["products"] + offset)
        self._declare_cells()
        for j in code.loop("j", self.points[1], pragma=UNROLL):
            for i in self._transform_column(side, j, self.points[0]):
                code.line(f"cells[{i}][{j}] = load({start + (i * self.points[1] + j) * self.strides['products']});")
        for i in code.loop("i", rows, pragma=UNROLL):
            code.call(self.plan.columns.function(side), f"cells[{i}]", 1)

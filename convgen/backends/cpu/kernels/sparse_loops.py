"""The jobs of a sparse plan, for both gradients of a convolution that feeds a max-pool."""

from collections.abc import Sequence

from convgen.backends.cpu.kernels.axes import window_reads
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code, RowPointers, load
from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.index import Index, Range, between, call, ravel
from convgen.backends.cpu.kernels.job import Job, helper, main_job, per_share, private, side_job
from convgen.backends.cpu.kernels.padding import pad
from convgen.backends.cpu.kernels.partial_sums import part_layout, sum_weight_gradients
from convgen.backends.cpu.kernels.sparse import SparsePlan, filters_at_once, patch_size, reach, run_lanes
from convgen.backends.cpu.machine import Setup
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, WeightGradient
from convgen.graph.tensor import DType, Tensor, per_channel
from convgen.util.arithmetic import ceil_div

_NOTE = "Sparse: it visits only the max-pool's argmax indices."


def data_jobs(kernel: Kernel, op: Conv, plan: SparsePlan, setup: Setup) -> list[Job]:
    """A pooled pixel sees a patch of the image. Each filter adds its kernel there, shifted to where the maximum was.

    Each of the pool's columns has its own shifted kernel. Its rows share one, between rows of zeros: a maximum
    further down starts reading earlier. A wide patch goes through the registers in several parts.
    """
    head, domain, tile, epilogue = kernel.members[0], kernel.domain, plan.tile, Epilogue(kernel, setup)
    (rows, columns), (pool_rows, pool_columns) = op.window.axes_in(2), plan.pool.window.axes_in(2)
    (patch_height, patch_width), part_width = patch_size(op, plan.pool), tile.columns * setup.lanes
    layout = {
        "CHANNELS": domain.channels,
        "FILTERS": op.source.shape.channels,
        "POOL_WIDTH": pool_columns.kernel,
        "PART_WIDTH": part_width,
        "PARTS": ceil_div(patch_width * domain.channels, part_width),
        "MARGIN": reach(rows, pool_rows) * part_width,
        "KERNEL_STRIDE": patch_height * part_width,
    }
    layout["PART_STRIDE"] = layout["MARGIN"] + layout["FILTERS"] * pool_columns.kernel * layout["KERNEL_STRIDE"]
    shifted = helper(head, "shifted_kernels", per_channel(layout["PARTS"] * layout["PART_STRIDE"]))
    # The image of sums has room for every patch, with both paddings.
    top, left = rows.before + pool_rows.before * rows.stride, columns.before + pool_columns.before * columns.stride
    down, across = pool_rows.stride * rows.stride, pool_columns.stride * columns.stride
    row_size = max(left + domain.width, (pool_columns.windows - 1) * across + patch_width) * domain.channels
    size = max(top + domain.height, (pool_rows.windows - 1) * down + patch_height) * row_size + part_width

    def shift_kernels(code: Code) -> None:
        channels, filters, pool_width, width, parts, margin, kernel_stride, stride = code.constants(**layout)
        kernel_height, kernel_width = code.constants(KERNEL_HEIGHT=rows.kernel, KERNEL_WIDTH=columns.kernel)
        for part in code.loop("part", code.split(parts, "my_parts")) if margin.value else ():
            code.line(f"clear({code['shifted'] + part * stride}, {margin});")
        for f, cell in code.parallel(filter=filters, cell=pool_width):
            own = code.pointer("own", code["shifted"] + margin + (f * pool_width + cell) * kernel_stride, "")
            for part in code.loop("part", parts):
                code.line(f"clear({own + part * stride}, {kernel_stride});")
            for kx, c in code.nest(["kx", "c"], [kernel_width, channels]):
                along = (cell * (pool_columns.dilation * columns.stride) + kx * columns.dilation) * channels + c
                to = code.pointer("to", own + along // width * stride + along % width, "")
                for ky in code.loop("ky", kernel_height, pragma=UNROLL):
                    weight = code["weights"][ravel(ky, (kx, c, f), (kernel_width, channels, filters))]
                    code.line(f"{to[ky * rows.dilation * width]} = {weight};")

    def add_patch(code: Code, values: Index, part: Index, block: Range, patch: Index) -> None:
        channels, filters, pool_width, width, _, margin, kernel_stride, stride = code.constants(**layout)
        row_stride, pooled_width = code.constants(ROW_STRIDE=row_size, POOLED_WIDTH=pool_columns.windows)
        tile.zero(code, "vec")
        filter_stride = pool_width * kernel_stride
        own = code.pointer("own", code["shifted"] + part * stride + margin + block.begin * filter_stride)
        for f in code.loop("filter", block, pragma=NO_UNROLL, moves=[(own, filter_stride)]):
            at = patch * filters + f
            code.line(f"const real value = {values[at]}, *kernel = FORGOTTEN({own} + {code['offsets'][at]});")
            for i, j, _ in tile.each(code):
                code.line(f"sums[{i}][{j}][0] += value * load({Index('kernel') + i * width + j * code.lanes});")
        corner = patch // pooled_width * down * row_stride + patch % pooled_width * across * channels
        to = code.pointer("to", code["image"] + corner + part * width, "")
        for i, j, _ in tile.each(code):
            code.call("add_to", to + i * row_stride + j * code.lanes, f"sums[{i}][{j}][0]")

    def body(code: Code) -> None:
        channels, filters, _, _, parts, *_ = code.constants(**layout)
        height, width, row_stride = code.constants(HEIGHT=domain.height, WIDTH=domain.width, ROW_STRIDE=row_size)
        cell_strides = -pool_rows.dilation * rows.stride * part_width, layout["KERNEL_STRIDE"]
        for (sample,) in code.parallel(sample=code.samples):
            values = _locate_maxima(code, plan, sample, cell_strides, ())
            code.call("clear", "image", size)
            for part in code.loop("part", parts):
                for block in code.blocks("first_filter", filters, filters_at_once(plan.pool, tile, setup)):
                    for patch in code.loop("patch", plan.pool.window.positions, pragma=NO_UNROLL):
                        add_patch(code, values, part, block, patch)
            for y in code.loop("y", height):
                for c, finish in epilogue.strips(code):
                    for x in code.loop("x", width):
                        value = load(code["image"] + (y + top) * row_stride + (x + left) * channels + c)
                        finish(ravel(sample, (y, x), (height, width)), value)

    comment = "Lays each filter's kernel into a patch, once for each of the pool's columns."
    shifting = side_job(head, "shift_kernels", comment, shift_kernels, {"weights": op.weights}, {"shifted": shifted})
    reads = {"gradient": plan.pool.source, "indices": plan.pool.indices, "shifted": shifted}
    spaces = {"offsets": _offsets(head, plan, setup), "image": private(head, "sums", size)}
    notes = [_NOTE, "Each adds its filter's kernel to a patch of the image, in registers."]
    return [shifting, *epilogue.jobs("sparse", body, reads, notes, spaces=spaces, converts={"indices"})]


def weight_jobs(kernel: Kernel, op: WeightGradient, plan: SparsePlan, setup: Setup) -> list[Job]:
    """Each maximum adds its window of the image, as contiguous runs, to its filter's sums."""
    (result,), tile = kernel.members, plan.tile
    (rows, columns), (pool_rows, pool_columns) = op.window.axes_in(2), plan.pool.window.axes_in(2)
    image, padding = pad(op.image, window_reads(op.window), result)
    channels, tile_width = result.shape.width, tile.columns * plan.lanes
    run, row_size = columns.kernel * channels, image.shape.width * channels
    spaces = {"offsets": _offsets(result, plan, setup)}
    if stride := plan.im2col_stride:
        run_count, length = 1, (rows.kernel - 1) * stride + run
        down, across = rows.stride * stride, image.shape.height * stride
        spaces["columns"] = private(result, "columns", columns.windows * across + tile_width + setup.lanes)
    else:
        run_count, length, down, across = rows.kernel, run, rows.stride * row_size, columns.stride * channels
    run_size = ceil_div(length, tile_width) * tile_width

    layout = {"FILTERS": result.shape.channels, "RUNS": run_count, "RUN_STRIDE": run_size, "RUN_LANES": plan.lanes}
    layout["ROW_STRIDE"], vector = rows.dilation * row_size, "loose_vec" if plan.lanes == setup.lanes else "run_vec"

    def sum_tile(code: Code, source: Index, values: Index, band: Range, f: Index, r: Index, k: Index) -> None:
        """The tile's rows are runs from `r` on, its columns their vectors from `k` on, and `v` the filters."""
        filters, runs, run_stride, lanes, row_stride = code.constants(**layout)
        tile.zero(code, vector)
        row = filters * pool_columns.windows
        for at in code.loop("at", between(band.begin * row + f, band.end * row), filters, NO_UNROLL):
            windows = RowPointers(code, "image", tile.constants(code)[2])
            for v in code.loop("v", windows.count, pragma=UNROLL):
                code.line(f"{windows[v]} = FORGOTTEN({source + r * row_stride + k} + {code['offsets'][at + v]});")
            for i, j, v in tile.each(code):
                seen = windows[v] + i * row_stride + j * lanes
                code.line(f"sums[{i}][{j}][{v}] += {values[at + v]} * *(const {vector} *)({seen});")
        for i, j, v in tile.each(code):
            to = code["result"] + ravel(f + v, (r + i, k + j * lanes), (runs, run_stride))
            code.line(f"*({vector} *)({to}) += sums[{i}][{j}][{v}];")

    def body(code: Code) -> None:
        filters, runs, run_stride, lanes, row_stride = code.constants(**layout)
        tile_rows, tile_columns, tile_filters = tile.constants(code)
        first = -pool_rows.before * down - pool_columns.before * across
        pixel_strides = pool_rows.stride * down, pool_columns.stride * across, first
        cell_strides = pool_rows.dilation * down, pool_columns.dilation * across
        if plan.lanes < setup.lanes:
            code.line(f"typedef VECTOR(real, {lanes}) run_vec;")
        for (sample,) in code.parallel(sample=code.samples):
            source = code["image"] + sample * image.shape.size
            if stride:
                code.line("// A copy for each column of windows. Each row overwrites what hangs over from the last.")
                for x, y in code.nest("xy", [columns.windows, image.shape.height]):
                    for k in code.loop("k", stride, code.lanes, UNROLL):
                        to, start = x * across + y * stride + k, y * row_stride + x * (columns.stride * channels) + k
                        code.call(
                            "memcpy", code["columns"] + to, source + start, run_lanes(run, setup) * setup.real_bytes
                        )
                source = code["columns"]
            values = _locate_maxima(code, plan, sample, cell_strides, pixel_strides)
            for band in code.blocks("band", pool_rows.windows, max(1, setup.l1_reals // 2 // pixel_strides[0])):
                for f in code.loop("filter", filters, tile_filters, NO_UNROLL):
                    for r in code.loop("run", runs, tile_rows, NO_UNROLL):
                        for k in code.loop("k", run_stride, tile_columns * lanes, NO_UNROLL):
                            sum_tile(code, source, values, band, f, r, k)

    def transpose_parts(code: Code) -> None:
        """The shares' sums lie filter by filter."""
        height, filters, length = code.constants(KERNEL_HEIGHT=rows.kernel, FILTERS=result.shape.channels, RUN=run)
        for (ky,) in code.parallel(ky=height):
            for f, k in code.nest(["filter", "k"], [filters, length]):
                first = code["parts"] + f * (run_count * run_size) + ky * (stride or run_size) + k
                total = call("sum_of_parts", first, *part_layout(code, parts))
                code.line(f"{code['result'][ravel(ky, (k, f), (length, filters))]} = {total};")

    parts = per_share(result, f"{result.role}_parts", result.shape.channels * run_count * run_size, setup)
    reads = {"image": image, "gradient": plan.pool.source, "indices": plan.pool.indices}
    writes = {"result": parts, **spaces}
    job = main_job(kernel, "sparse", body, reads, writes, [_NOTE], converts={"indices"}, overread=tile_width)
    return [*padding, job, sum_weight_gradients(result, parts, transpose_parts)]


def _offsets(owner: Tensor, plan: SparsePlan, setup: Setup) -> Tensor:
    return private(owner, "offsets", plan.pool.source.shape.size + setup.lanes, DType.INT32)


def _locate_maxima(code: Code, plan: SparsePlan, sample: Index, cells: Sequence[int], pixels: Sequence[int]) -> Index:
    """Turns a sample's indices into `offsets`, and gives its gradient.

    `cells` are the strides between the pool's rows and columns. `pixels` are the pooled pixels', and their origin.
    """
    pooled = plan.pool.source.shape
    height, width = code.constants(POOLED_HEIGHT=pooled.height, POOLED_WIDTH=pooled.width)
    filters = code.constant("FILTERS", pooled.channels)
    pool_width, row = code.constant("POOL_WIDTH", plan.pool.window.axes_in(2)[1].kernel), width * filters
    for y in code.loop("y", height):
        for c, lanes in code.vectors(row):  # a row's pixels and filters are one run of lanes
            indices = load(code["indices"] + (sample * height + y) * row + c)
            offsets = f"cell_offsets({indices}, {lanes}, {pool_width}, {cells[0]}, {cells[1]})"
            if pixels:
                down, across, first = pixels
                offsets += f" + pixel_offsets({c}, {filters}, {across}, {y * down + first})"
            code.line(f"store_integers({code['offsets'] + y * row + c}, {offsets});")
    return code["gradient"] if sample.value == 0 else code.pointer("values", code["gradient"] + sample * height * row)

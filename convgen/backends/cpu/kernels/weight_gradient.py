"""Direct plans for a weight gradient: a tile of weights in registers, summed over pixels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple, TypeAlias

from convgen.backends.cpu.kernels import tiles
from convgen.backends.cpu.kernels.axes import axis_sizes, kernel_size
from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.index import (
    Index,
    Range,
    as_index,
    between,
    block_at,
    call,
    count_of,
    maximum,
    minimum,
    product,
    ravel,
)
from convgen.backends.cpu.kernels.job import Job, PartialSums, main_job, partial_sums, per_share
from convgen.backends.cpu.kernels.padding import pad
from convgen.backends.cpu.kernels.partial_sums import part_layout, sum_weight_gradients
from convgen.backends.cpu.kernels.tiles import FMA, LOOP_CYCLES, Factor, MultiplyAdd, Tile
from convgen.backends.cpu.machine import Setup
from convgen.graph.alignment import aligned
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import WeightGradient
from convgen.graph.tensor import Shape, Tensor
from convgen.util.arithmetic import ceil_div

_ALWAYS = as_index(1)
_Work: TypeAlias = tuple[Range, Range, Index, Index]


@dataclass(frozen=True)
class WeightGradientPlan:
    """With `per_share`, each share sums its own samples into its own copy. Otherwise see `weight_split`."""

    tile: Tile
    fold: int
    per_share: bool
    cycles: float  # per sample


class WeightSplit(NamedTuple):
    """Groups of `sharers` threads split the batch's pixels. Within a group, they split a copy of the weights."""

    copies: int
    sharers: int
    stride: int  # from one copy to the next


def affords_copies(problem: ConvProblem, copies: int, shares: int, setup: Setup) -> bool:
    """Whether a share's part of so many copies of the weights is less traffic, and memory, than its operands are."""
    operands = setup.options.batch * problem.pixels * problem.groups * (problem.channels + problem.filters)
    return 4 * problem.weights * copies / shares <= operands / copies


@cache
def weight_split(problem: ConvProblem, setup: Setup) -> WeightSplit:
    threads = setup.options.threads
    counts = (threads // sharers for sharers in range(1, threads))
    copies = next((count for count in counts if affords_copies(problem, count, threads, setup)), 1)
    return WeightSplit(copies, threads // copies, aligned(problem.weights))


def sums_for(result: Tensor, problem: ConvProblem, has_copies: bool, setup: Setup) -> tuple[Tensor, dict[str, Any]]:
    """Where the job leaves its sums, and its fields that say how it is shared."""
    role = f"{result.role}_parts"
    if has_copies:
        return per_share(result, role, problem.weights, setup), {}
    copies = weight_split(problem, setup).copies
    target = partial_sums(result, role, problem.weights, PartialSums(copies)) if copies > 1 else result
    return target, {"whole_batch": True, "shares": setup.options.threads}


def _runs(problem: ConvProblem) -> tuple[int, int]:
    """How many contiguous runs of the image one kernel row reads, and how long each is."""
    width = problem.kernel_width
    return (1, width * problem.channels) if problem.taps_adjoin else (width, problem.channels)


def _pixel_rows(problem: ConvProblem) -> tuple[int, int]:
    """The windows' rows and columns. Where pixels follow each other evenly, each is a row of its own."""
    width = 1 if problem.is_matrix_product else problem.columns.result_size
    return problem.pixels // width, width


def band_rows(problem: ConvProblem, setup: Setup) -> int:
    """Rows enough to pay for storing a tile, and more while their operands fit the L1 cache."""
    pixels = max(128, setup.l1_reals // 2 // (problem.groups * (problem.channels + problem.filters)))
    return ceil_div(pixels, _pixel_rows(problem)[1])


@cache
def candidates(
    problem: ConvProblem, has_copies: bool, setup: Setup, multiply_add: MultiplyAdd = FMA
) -> list[WeightGradientPlan]:
    plans = []
    for fold in problem.folds(setup) if has_copies else [1]:
        folded = problem.folded(fold)
        for tile in tiles.tiles(kernel_size(folded.rows), _runs(folded)[1], folded.filters, setup, multiply_add):
            plans.append(WeightGradientPlan(tile, fold, has_copies, _cycles(folded, tile, has_copies, setup)))
    return tiles.best_of_each_kind(plans, lambda p: (p.fold, p.tile.vectors, p.tile.rows > 1), lambda p: p.cycles)


def _cycles(problem: ConvProblem, tile: Tile, has_copies: bool, setup: Setup) -> float:
    (runs, run), (height, width) = _runs(problem), _pixel_rows(problem)
    kernel_height = kernel_size(problem.rows)
    items = problem.kernel_rows // kernel_height * ceil_div(kernel_height, tile.rows)
    items *= runs * ceil_div(run, tile.columns)
    sharers = weight_split(problem, setup).sharers if setup.has_many_threads and not has_copies else 1
    count = problem.groups * ceil_div(problem.filters, tile.vectors * setup.lanes) * ceil_div(items, sharers) * sharers
    rows_at_once = min(
        band_rows(problem, setup), height * (problem.wanted_samples(setup) if has_copies else setup.options.batch)
    )
    in_l1 = rows_at_once * width * problem.groups * (problem.channels + problem.filters) <= setup.l1_reals
    row = width * tile.step_cycles(setup, in_l1) + (LOOP_CYCLES if width > 1 else 0)
    return count * height * (row + tile.epilogue_cycles / rows_at_once)


def jobs(
    kernel: Kernel, op: WeightGradient, original: ConvProblem, plan: WeightGradientPlan, setup: Setup
) -> list[Job]:
    (result,), problem, tile = kernel.members, original.folded(plan.fold), plan.tile
    image, padding = pad(op.image, original.axes, result)
    target, sharing = sums_for(result, problem, plan.per_share, setup)
    tap_rows = (tile.rows - 1) * problem.rows.tap_step * image.shape.width * image.shape.channels
    main = main_job(
        kernel,
        "direct",
        partial(_body, problem, plan, image.shape, setup),
        {"image": image, "windows": op.windows},
        {"result": target},
        [tile.describe("weights", setup), *([tiles.fold_note(plan.fold)] if plan.fold > 1 else [])],
        wanted_samples=original.wanted_samples(setup),
        band_unit=int(original.is_matrix_product and plan.fold == 1 and plan.per_share and problem.pixels > 1),
        overread=tap_rows + tile.columns + tile.vectors * setup.lanes,
        **sharing,
    )
    unfold = partial(_unfold, original, plan.fold, target) if plan.fold > 1 else None
    return [*padding, main, *([sum_weight_gradients(result, target, unfold)] if target is not result else [])]


def split_sum(code: Code, terms: Index, block: Index, results: Index, split: WeightSplit | None) -> Iterator[_Work]:
    """Yields each block of this share's terms, its results, their copy, and whether that already holds sums.

    With no `split`, shares split only the terms. With one, even no terms make a block, which writes the zeros.
    """
    copy = code["result"]
    if not split:
        yield from (
            (each, between(0, results), copy, _ALWAYS) for each in code.blocks("block", code.split(terms), block)
        )
        return
    if split.copies == 1:
        mine, own_terms = code.split(results), between(0, terms)
    else:
        copies, sharers, stride = code.constants(COPIES=split.copies, SHARERS=split.sharers, PART_STRIDE=split.stride)
        index = Index("share.index", 0, symbols=code["share"].symbols)
        number = code.let("copy", index // sharers)
        code.line(f"if ({number >= copies}) return;")
        own_terms = code.part("terms", terms, call("share_of", number, copies))
        mine, copy = code.part("mine", results, call("share_of", index % sharers, sharers)), copy + number * stride
    first = own_terms.begin + 1
    for begin in code.loop("block", between(own_terms.begin, maximum(own_terms.end, first)), block):
        yield block_at(begin, block, own_terms.end), mine, copy, begin >= first


def _body(problem: ConvProblem, plan: WeightGradientPlan, image: Shape, setup: Setup, code: Code) -> None:
    """A tile of weights stays in registers over a band of rows, and the band stays in cache over all tiles."""
    tile, (tile_rows, tile_columns, tile_vectors) = plan.tile, plan.tile.constants(code)
    (groups, _, filters), band = problem.constants(code), code.constant("BAND", band_rows(problem, setup))
    runs, run, height, width = map(
        code.constant, ("RUNS", "RUN", "ROWS", "WIDTH"), _runs(problem) + _pixel_rows(problem)
    )
    length, segments = tiles.segments(code, width.low, problem.groups * (problem.channels + problem.filters), setup)
    *planes, (_, kernel_height), _ = axis_sizes(code, list(map(kernel_size, problem.axes)), "KERNEL_").items()
    items = {f"k{letter}": size for letter, size in planes}
    items |= {"row_tile": count_of(kernel_height, tile_rows), "run": runs, "run_tile": count_of(run, tile_columns)}
    panels = code.constant("PANELS", ceil_div(problem.filters, tile.vectors * setup.lanes))
    # The strides, in the image, between neighbouring taps and between neighbouring windows.
    sizes = image.spatial_in(len(problem.axes))
    strides = [prod(sizes[at + 1 :]) * image.channels for at in range(len(sizes))]
    tap_strides = [axis.tap_step * stride for axis, stride in zip(problem.axes, strides, strict=True)]
    window_strides = [image.size, *(axis.stride * stride for axis, stride in zip(problem.axes, strides, strict=True))]
    pixel_stride = code.constant("PIXEL_STRIDE", window_strides[-1])
    row_stride = pixel_stride if problem.is_matrix_product else code.constant("ROW_STRIDE", window_strides[-2])

    def row_offset(row: Index) -> Index:
        """Rows lie evenly, but for a gap at the end of each plane and sample."""
        offset, count = row * row_stride, 1
        for at in reversed(range(0 if problem.is_matrix_product else len(sizes) - 1)):
            count *= problem.axes[at].result_size
            offset += row // count * (window_strides[at] - problem.axes[at].result_size * window_strides[at + 1])
        return offset

    def stretches(pieces: Range) -> Iterator[tuple[Index, Index, Index]]:
        """The row, first pixel and length of each stretch of evenly spaced pixels. A matrix product has only one."""
        if problem.is_matrix_product:
            yield pieces.begin, as_index(0), pieces.length
            return
        for piece in code.loop("row" if segments.value == 1 else "piece", pieces, pragma=NO_UNROLL):
            row, start = code.let("row", piece // segments), code.let("start", piece % segments * length)
            yield row, start, minimum(length, width - start)

    code.limit_samples(setup.options.batch)
    all_pieces = code.pixels(height) * segments
    split = None if plan.per_share else weight_split(problem, setup)
    for pieces, mine, result, adds in split_sum(code, all_pieces, band, product(items.values()), split):
        for group, panel, item in code.nest(["group", "panel", "item"], [groups, panels, mine]):
            *outer, row_tile, run_number, run_tile = code.unravel(item, **items)
            ky, first_term = code.let("ky", row_tile * tile_rows), code.let("first_term", run_tile * tile_columns)
            first_filter = code.let("first_filter", panel * tile_vectors * code.lanes)
            corner = sum(map(Index.__mul__, (*outer, ky, run_number), tap_strides), code["image"] + group * run)
            # A tile takes a few values from each pixel of a wide image, which defeats the processor's own prefetching.
            is_wide = problem.channels > problem.filters and image.size > setup.l2_reals // 4
            if problem.is_matrix_product and is_wide and not code.has_band:
                step, steps = (group * panels + panel) * mine.length + item - mine.begin, groups * panels * mine.length
                next_band = code["image"] + (pieces.begin + band) * row_stride
                code.call("prefetch_slice", next_band, band * row_stride * setup.real_bytes, step, steps)
            tile.zero(code)
            for row, start, pixels in stretches(pieces):
                a = Factor(
                    corner + first_term + row_offset(row) + start * pixel_stride, pixel_stride, tap_strides[-2], 1
                )
                b = code["windows"] + ravel(row, (start, group, first_filter), (width, groups, filters))
                tile.accumulate(code, pixels, a, Factor(b, groups * filters))
            tile.spill(code)
            in_use = minimum(tile_rows, kernel_height - ky), minimum(tile_columns, run - first_term)
            for i, j in code.nest("ij", in_use):
                place = (*outer, ky + i, run_number, first_term + j, group, first_filter)
                to = result + ravel(0, place, (*dict(planes).values(), kernel_height, runs, run, groups, filters))
                for v in code.loop("v", tile_vectors, pragma=UNROLL):
                    for _ in code.when(first_filter + v * code.lanes < filters):
                        lanes = code.lanes_at(first_filter + v * code.lanes, filters)
                        add_or_store(code, to + v * code.lanes, f"tile[{i}][{j}][{v}]", lanes, adds)


def add_or_store(code: Code, to: Index, vector: str, lanes: Index, adds: Index = _ALWAYS) -> None:
    if adds.value != 0:
        to = code.pointer("to", to, "")
        vector += f" + load({to})" if adds.value else f" + ({adds} ? load({to}) : splat(0))"
    code.store(to, vector, lanes)


def _unfold(original: ConvProblem, folded_pixels: int, parts: Tensor, code: Code) -> None:
    """Turns the folded weight gradient into the real one, by summing over shares and each weight's shifted copies."""
    fold, filters, rows = code.constants(FOLD=folded_pixels, FILTERS=original.filters, KERNEL_ROWS=original.kernel_rows)
    run, folded_run = code.constants(RUN=_runs(original)[1], FOLDED_RUN=_runs(original.folded(folded_pixels))[1])
    pixel_stride = code.constant("PIXEL_STRIDE", original.columns.stride * original.channels)
    copies, stride = part_layout(code, parts)
    for row, k in code.parallel(row=rows, k=run):
        for c, lanes in code.vectors(filters):
            code.declare("vec", "sum", "splat(0)")
            for part, pixel in code.nest(["part", "pixel"], [copies, fold]):
                at = ravel(row, (k + pixel * pixel_stride, pixel, c), (folded_run, fold, filters))
                code.line(f"sum += load({code['parts'] + part * stride + at});")
            code.store(code["result"] + ravel(row, (k, c), (run, filters)), "sum", lanes)

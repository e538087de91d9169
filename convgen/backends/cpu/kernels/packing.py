"""Lays weights out as one contiguous panel for each tile's filters, in the order that the tile reads them."""

from dataclasses import dataclass
from functools import partial
from itertools import product

from convgen.backends.cpu.kernels.code import Code, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.index import Index, Integer, as_index, choose, count_of, is_index, ravel
from convgen.backends.cpu.kernels.job import Job, helper, side_job
from convgen.backends.cpu.kernels.tiles import Factor
from convgen.backends.cpu.machine import Setup
from convgen.graph.primitives import Conv
from convgen.graph.tensor import Tensor, per_channel
from convgen.util.arithmetic import ceil_div


@dataclass(frozen=True)
class Panels:
    """Each group has `count` panels of `width` filters, with a row for each term of the sums."""

    weights: Tensor
    count: int
    width: int
    panel_stride: int
    row_stride: int

    def at(self, code: Code, panel: Index, row: Integer, parameter: str = "weights") -> Factor:
        panel_stride, row_stride = code.constants(PANEL_STRIDE=self.panel_stride, WEIGHT_STRIDE=self.row_stride)
        return Factor(code[parameter] + panel * panel_stride + as_index(row) * row_stride, row_stride)


def pack(
    head: Tensor, op: Conv, problem: ConvProblem, width: int, setup: Setup, fold: int = 1, rarely_read: bool = True
) -> tuple[Panels, list[Job]]:
    """Weights that already lie in the right order, and are `rarely_read`, stay where they are and need no job."""
    folded = problem.folded(fold)
    count, size = ceil_div(folded.filters, width), folded.kernel_rows * folded.kernel_width * problem.channels * width
    is_in_order = not op.transposed and fold == 1 and problem.groups == 1 and (rarely_read or problem.filters == width)
    if is_in_order or not problem.weights:  # a transpose has no taps where every window sees only padding
        return Panels(op.weights, count, width, width, problem.filters), []

    panels = Panels(helper(head, "panels", per_channel(problem.groups * count * size)), count, width, size, width)
    orders = ([tap for phase in axis.phases for tap in phase.taps] for axis in problem.axes)
    sizes = [axis.kernel for axis in op.window.axes_in(len(problem.axes))]
    cells = [ravel(0, taps, sizes).low for taps in product(*orders)]
    action, body = "Copies the weights", partial(_copied, problem, panels)
    if fold > 1:
        action, body = "Widens the kernel with zeros", partial(_folded, problem, fold, op.transposed, panels, cells)
    elif op.transposed:
        action, body = (
            "Rotates the kernel and swaps channels with filters",
            partial(_transposed, problem, panels, cells),
        )
    comment = f"{action}, into panels of {width} filters."
    return panels, [side_job(head, "pack_weights", comment, body, {"weights": op.weights}, {"packed": panels.weights})]


def _copied(problem: ConvProblem, panels: Panels, code: Code) -> None:
    groups, filters, count = code.constants(GROUPS=problem.groups, FILTERS=problem.filters, PANELS=panels.count)
    rows, width = code.constants(ROWS=panels.panel_stride // panels.width, PANEL_WIDTH=panels.width)
    for group, panel in code.parallel(group=groups, panel=count):
        for row in code.loop("row", rows):
            for lane in code.loop("lane", width, code.lanes):
                source = code["weights"] + ravel(row, (group, panel * width + lane), (groups, filters))
                code.call("store", panels.at(code, group * count + panel, row, "packed").start + lane, load(source))


def _transposed(problem: ConvProblem, panels: Panels, cells: list[int], code: Code) -> None:
    (groups, channels, filters), width = problem.constants(code), code.constant("PANEL_WIDTH", panels.width)
    for tap, group, vector in code.parallel(tap=len(cells), group=groups, vector=count_of(filters, code.lanes)):
        cell, first = code.lookup("cell", cells, tap), code.let("filter", vector * code.lanes)
        for c, lanes in code.vectors(channels):
            source = code.pointer("from", code["weights"] + ravel(cell, (first, group, c), (filters, groups, channels)))
            row = panels.at(code, group * panels.count + first // width, tap * channels + c, "packed")
            to = code.pointer("to", row.start + first % width, "")
            code.call("transpose_block", source, groups * channels, code.lanes_at(first, filters), lanes, to, width)


def _folded(problem: ConvProblem, fold: int, transposed: bool, panels: Panels, cells: list[int], code: Code) -> None:
    (_, channels, filters), panel_width = problem.constants(code), code.constant("PANEL_WIDTH", panels.width)
    rows, width = code.constants(KERNEL_ROWS=problem.kernel_rows, KERNEL_WIDTH=problem.kernel_width)
    folded_width = code.constant("FOLDED_WIDTH", problem.folded(fold).kernel_width)
    for ky, kx in code.parallel(ky=rows, kx=folded_width):
        for pixel in code.loop("pixel", code.constant("FOLD", fold)):
            own_kx = code.let("own_kx", kx - pixel * problem.columns.stride)
            is_own = code.let("is_own", is_index(own_kx, width))
            cell = code.lookup("cell", cells, code.let("tap", choose(is_own, ky * width + own_kx, 0)))
            for f, c in code.nest(["filter", "c"], [filters, channels]):
                lane = pixel * filters + f
                row = panels.at(code, lane // panel_width, (ky * folded_width + kx) * channels + c, "packed")
                at = cell * channels * filters + (f * channels + c if transposed else c * filters + f)
                code.line(f"{row.start[lane % panel_width]} = {is_own} ? {code['weights'][at]} : 0;")

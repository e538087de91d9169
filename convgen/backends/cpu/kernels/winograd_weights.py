"""The jobs that transform the weights for a Winograd plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from convgen.backends.cpu.kernels.code import NO_UNROLL, UNROLL, Code, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.epilogue import suits_nontemporal
from convgen.backends.cpu.kernels.index import (
    Index,
    Integer,
    count_of,
    minimum,
    ravel,
)
from convgen.backends.cpu.kernels.job import Job, helper, side_job
from convgen.backends.cpu.kernels.packing import Panels, pack
from convgen.backends.cpu.kernels.winograd import WinogradPlan
from convgen.backends.cpu.kernels.winograd_patches import PatchLoops, transforms
from convgen.backends.cpu.machine import Setup
from convgen.graph.primitives import Conv
from convgen.graph.tensor import Tensor, per_channel

_SOON_READ = 8  # transformed weights are read at once, so they must be this much larger to skip the caches


def jobs(
    head: Tensor, op: Conv, problem: ConvProblem, plan: WinogradPlan, strides: dict[str, int], setup: Setup
) -> tuple[dict[str, Tensor], list[Job]]:
    """With what the convolution reads of their results."""
    width = plan.tile.vectors * setup.lanes
    panels, packing = pack(head, op, problem, width, setup)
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
    return kernels | gains, [*packing, *balancing, replace(transform, support=transforms(plan, setup, "kernel"))]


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


class _Loops(PatchLoops):
    def transform_weights(self, panels: Panels, store: str) -> None:
        code = self.code
        for panel, c in code.parallel(panel=self.panels, c=self.channels):
            for lane in code.loop("lane", self.width, code.lanes, NO_UNROLL):
                weight = partial(self._weight, panels, panel, c, lane)
                cell = self._transform_depth(weight) if self.plan.transforms_depth else weight
                for z in code.loop("z", self.depth_points, pragma=NO_UNROLL):
                    self._transform_columns(partial(cell, z))
                    offset = ravel(z, (c, lane), (self.channels, self.width))
                    self.store_rows("kernel", "kernels", panel * self.all_points, offset, store)

    def _transform_depth(self, weight: Callable[..., str]) -> Callable[..., str]:
        """Gives the transformed value at each point, row and column."""
        code, (rows, columns) = self.code, self.taps
        code.declare("vec", "slices", size=f"[{self.depth_points}][{rows}][{columns}]")
        for i, j in code.nest("ij", self.taps, UNROLL):
            for z in code.loop("z", self.depth_taps, pragma=UNROLL):
                code.line(f"slices[{z}][{i}][{j}] = {weight(z, i, j)};")
            code.call(self.plan.depth.function("kernel"), f"&slices[0][{i}][{j}]", rows * columns)
        return "slices[{}][{}][{}]".format

    def round_weights(self, panels: Panels, store: str) -> None:
        """Transforms them twice: for each point's norms, and then to round them. A copy would leave the cache."""
        code, stride, pairs = self.code, self.strides["kernels"], self.pairs()
        for panel, vector in code.parallel(panel=self.panels, vector=self.tile.vectors):
            lane = code.let("lane", vector * code.lanes)
            to = code.pointer("to", code["kernels"] + panel * self.all_points * stride + lane, "")
            code.declare("vec", "squares", "{{0}}", f"[{self.all_points}]")
            for c in code.loop("c", self.channels, pragma=NO_UNROLL):
                self._load_kernel(panels, panel, c, lane)
                for point, cell in self.transform_rows("kernel"):
                    code.line(f"squares[{point}] += {cell} * {cell};")
            code.declare("vec", "multipliers", size=f"[{self.all_points}]")
            code.call("point_multipliers", "multipliers", "squares", self.all_points, to + pairs * self.width, stride)
            for pair in code.loop("pair", pairs, pragma=NO_UNROLL):
                code.declare("mask", "integers", size=f"[2][{self.all_points}]")
                for half in code.loop("half", minimum(2, self.channels - pair * 2), pragma=NO_UNROLL):
                    self._load_kernel(panels, panel, code.let("c", pair * 2 + half), lane)
                    for point, cell in self.transform_rows("kernel"):
                        code.line(f"integers[{half}][{point}] = to_int16({cell}, multipliers[{point}]);")
                for _ in code.when(pair * 2 + 1 >= self.channels):
                    code.line("memset(integers[1], 0, sizeof integers[1]);")
                for point in code.loop("point", self.all_points):
                    both = f"pair_lanes(integers[0][{point}], integers[1][{point}])"
                    code.call(store, to + point * stride + pair * self.width, both)

    def _load_kernel(self, panels: Panels, panel: Index, c: Index, lane: Index) -> None:
        """Of an image, divided by its channel's gain."""
        gain = self.code.vector("gain", f"splat(1 / {self.code['gains'][c]})")
        self._transform_columns(lambda i, j: f"{self._weight(panels, panel, c, lane, 0, i, j)} * {gain}")

    def _weight(self, panels: Panels, panel: Index, c: Index, lane: Index, z: Integer, i: Index, j: Index) -> str:
        return load(panels.at(self.code, panel, ravel(z, (i, j, c), (*self.taps, self.channels))).start + lane)

    def _transform_columns(self, weight: Callable[[Index, Index], str]) -> None:
        """Of one slice of a kernel, into `cells`."""
        self.declare_cells()
        for j in self.code.loop("j", self.taps[1], pragma=UNROLL):
            for i in self.transform_column("kernel", j, self.taps[0]):
                self.code.line(f"cells[{i}][{j}] = {weight(i, j)};")

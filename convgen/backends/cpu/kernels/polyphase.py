"""Winograd plans for a strided convolution, in all three passes.

With the stride phases of its image moved into the channels (space to depth), it has stride 1 and a kernel that is
shorter by that factor. A first layer also gets channels enough to fill a vector.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from convgen.backends.cpu.kernels import winograd, winograd_conv, winograd_gradient
from convgen.backends.cpu.kernels.axes import axis_sizes, each_row, window_reads
from convgen.backends.cpu.kernels.code import NO_UNROLL, Code, load
from convgen.backends.cpu.kernels.conv_shape import ConvProblem
from convgen.backends.cpu.kernels.epilogue import Epilogue
from convgen.backends.cpu.kernels.index import Index, all_of, as_index, is_index, ravel
from convgen.backends.cpu.kernels.job import Job, helper, side_job
from convgen.backends.cpu.kernels.winograd import WinogradPlan
from convgen.backends.cpu.machine import Setup
from convgen.graph.geometry import Axis, Window
from convgen.graph.passes.fusion import Kernel
from convgen.graph.primitives import Conv, WeightGradient
from convgen.graph.tensor import Primitive, Shape, Tensor
from convgen.util.arithmetic import ceil_div

_MOST_PHASES = 16
_COPY_CYCLES = 4  # for each vector of the image
_PENALTY = 1.2  # direct kernels come nearer to their estimates than Winograd's do


@dataclass(frozen=True)
class PolyphasePlan:
    problem: ConvProblem  # at stride 1
    plan: WinogradPlan
    cycles: float  # per sample


@dataclass(frozen=True)
class PhasedWeights(Primitive):
    """With a zero where a stride phase has no tap."""


def candidates(kernel: Kernel, op: Conv, setup: Setup) -> list[PolyphasePlan]:
    """The zeros among the weights would carry a NaN back in time, so a forward pass that may be causal has none."""
    if not kernel.origin.backward and any(_may_be_causal(axis, op.transposed) for axis in op.window.axes):
        return []
    return _plans(
        op, op.weights.shape, op.transposed, lambda problem: winograd.candidates(problem, False, setup), setup
    )


def _may_be_causal(axis: Axis, transposed: bool) -> bool:
    if transposed:
        return axis.before == 0 and axis.kernel > 1
    return 0 < axis.before >= (axis.kernel - 1) * axis.dilation + 1 - axis.stride


def gradient_candidates(kernel: Kernel, op: WeightGradient, has_copies: bool, setup: Setup) -> list[PolyphasePlan]:
    return _plans(op, kernel.domain, False, lambda each: winograd.gradient_candidates(each, has_copies, setup), setup)


def _plans(
    op: Conv | WeightGradient,
    weights: Shape,
    transposed: bool,
    plans: Callable[[ConvProblem], list[WinogradPlan]],
    setup: Setup,
) -> list[PolyphasePlan]:
    strided, phases = [axis for axis in op.window.axes if axis.stride > 1], _phases(op.window)
    overlaps = all(axis.dilation == 1 and axis.kernel > axis.stride for axis in strided)
    if not (1 < phases <= _MOST_PHASES and overlaps and op.groups == 1) or op.is_exact:
        return []
    window, sizes = _at_stride_1(op.window, transposed), (phases * weights.width, weights.channels)
    problem = ConvProblem(window_reads(window, transposed), 1, *(sizes[::-1] if transposed else sizes))
    run = weights.width * (1 if transposed else op.window.axes[-1].stride)  # that is copied at a time
    copying = _COPY_CYCLES * prod(window.source) * sizes[0] / run * ceil_div(run, setup.lanes)
    copying += setup.packing_share * setup.moving_cycles([replace(weights, spatial=(window.taps, sizes[0]))] * 2)
    return [PolyphasePlan(problem, plan, _PENALTY * plan.cycles + copying) for plan in plans(problem)]


def _phases(window: Window) -> int:
    return prod(axis.stride for axis in window.axes)


def _at_stride_1(window: Window, transposed: bool) -> Window:
    """Over the image with its padding. The transpose must also give the pixels that no window reaches."""
    axes = []
    for axis in window.axes:
        taps = ceil_div(axis.kernel, axis.stride)
        size = axis.windows + (taps - 1) * axis.dilation
        size = max(size, ceil_div(axis.before + axis.size, axis.stride)) if transposed else size
        axes.append(Axis(size, axis.windows, taps, dilation=axis.dilation))
    return Window(tuple(axes))


def jobs(kernel: Kernel, op: Conv, plan: PolyphasePlan, setup: Setup) -> list[Job]:
    head, window = kernel.members[0], _at_stride_1(op.window, op.transposed)
    weights = Tensor(_phased_shape(op.weights.shape, op.window), PhasedWeights(), head.origin, "phased_weights")
    rearranging = _move_taps(op.weights, weights, _cells(op.window), head)
    if not op.transposed:
        source, copying = _space_to_depth(op.source, op.window, head)
        inner = replace(op, source=source, weights=weights, window=window)
        return [rearranging, copying, *winograd_conv.jobs(kernel, inner, plan.problem, plan.plan, setup)]
    inner = replace(op, weights=weights, window=window)
    phases = Tensor(Shape(window.source, weights.shape.width), inner, head.origin, "phases")
    products = winograd_conv.jobs(_alone(phases), inner, plan.problem, plan.plan, setup)
    return [rearranging, *products, *_depth_to_space(kernel, phases, op.window, setup)]


def weight_jobs(kernel: Kernel, op: WeightGradient, plan: PolyphasePlan, setup: Setup) -> list[Job]:
    (result,) = kernel.members
    image, copying = _space_to_depth(op.image, op.window, result)
    inner = replace(op, image=image, window=_at_stride_1(op.window, transposed=False))
    phased = Tensor(_phased_shape(result.shape, op.window), inner, result.origin, f"phased_{result.role}")
    cells = _cells(op.window)
    gathering = _move_taps(phased, result, [cells.index(cell) for cell in range(op.window.taps)], result)
    products = winograd_gradient.jobs(_alone(phased), inner, plan.problem, plan.plan, setup)
    return [copying, *products, replace(gathering, runs_late=False)]


def _alone(head: Tensor) -> Kernel:
    return Kernel(head.shape, head, (), (), (head,), {})


def _phased_shape(weights: Shape, window: Window) -> Shape:
    return replace(weights, spatial=(_at_stride_1(window, False).taps, _phases(window) * weights.width))


def _cells(window: Window) -> list[int]:
    """For each tap at stride 1 and each stride phase, its cell of the strided kernel, or -1."""
    axes, cells = window.axes, []
    for taps in product(*(range(ceil_div(axis.kernel, axis.stride)) for axis in axes)):
        for phases in product(*(range(axis.stride) for axis in axes)):
            place = [tap * axis.stride + phase for tap, phase, axis in zip(taps, phases, axes, strict=True)]
            is_inside = all(at < axis.kernel for at, axis in zip(place, axes, strict=True))
            cells.append(ravel(0, place, [axis.kernel for axis in axes]).low if is_inside else -1)
    return cells


def _move_taps(source: Tensor, result: Tensor, origins: list[int], owner: Tensor) -> Job:
    """Each matrix of channels by filters comes from its place in `origins`."""

    def body(code: Code) -> None:
        size = code.constant("SIZE", result.shape.size // len(origins))
        for (number,) in code.parallel(number=len(origins)):
            origin, to = code.lookup("origin", origins, number), code["result"] + number * size
            for exists in code.branches(origin >= 0):
                code.call(*(("copy", to, code["source"] + origin * size, size) if exists else ("clear", to, size)))

    comment = "Reorders the taps, between a strided kernel and one over its stride phases."
    return side_job(owner, "reorder_taps", comment, body, {"source": source}, {"result": result})


def _space_to_depth(image: Tensor, window: Window, reader: Tensor) -> tuple[Tensor, Job]:
    rank, channels = max(2, len(window.axes)), image.shape.channels
    *outer, last = window.axes_in(rank)
    phased = helper(reader, "phases", Shape(_at_stride_1(window, False).source, _phases(window) * channels))

    def body(code: Code) -> None:
        sizes, length = axis_sizes(code, phased.shape.spatial_in(rank)), code.constant("RUN", last.stride * channels)
        for row, sample, place, _ in each_row(code, sizes):
            for number in code.loop("phase", prod(axis.stride for axis in outer), pragma=NO_UNROLL):
                phases = code.unravel(
                    number, **{f"phase_{name}": a.stride for name, a in zip(sizes, outer, strict=False)}
                )
                seen = [at * a.stride + phase - a.before for at, phase, a in zip(place, phases, outer, strict=True)]
                has_row = code.let("has_row", all_of(is_index(at, a.size) for at, a in zip(seen, outer, strict=True)))
                first = code.let("first_pixel", ravel(sample, seen, [axis.size for axis in outer]) * last.size)
                for x in code.loop("x", sizes["x"], pragma=NO_UNROLL):
                    start = code.let("start", x * last.stride - last.before)
                    to = code["phases"] + (row * sizes["x"] + x) * phased.shape.channels + number * length
                    copy_run(code, code.pointer("to", to, ""), first, start, has_row, length)

    def copy_run(code: Code, to: Index, first: Index, start: Index, has_row: Index, length: Index) -> None:
        for is_whole in code.branches(all_of([has_row, start >= 0, start < last.size - last.stride + 1])):
            for pixel in [as_index(0)] if is_whole else code.loop("pixel", last.stride, pragma=NO_UNROLL):
                for c, lanes in code.vectors(length if is_whole else as_index(channels)):
                    value = load(code["source"] + (first + start + pixel) * channels + c)
                    if not is_whole:
                        value = f"{all_of([has_row, is_index(start + pixel, last.size)])} ? {value} : splat(0)"
                    code.store(to + pixel * channels + c, value, lanes)

    comment = f"Pads, and moves the stride phases into the channels: {image.shape} -> {phased.shape}"
    job = side_job(reader, "space_to_depth", comment, body, {"source": image}, {"phases": phased})
    return phased, replace(job, converts={"source"})


def _depth_to_space(kernel: Kernel, phases: Tensor, window: Window, setup: Setup) -> list[Job]:
    """With the kernel's epilogue."""
    axes, epilogue = window.axes_in(max(2, len(window.axes))), Epilogue(kernel, setup, ahead=kernel.domain.width)

    def body(code: Code) -> None:
        sizes = axis_sizes(code, [axis.size for axis in axes])
        for row, sample, place, _ in each_row(code, sizes):
            for c, finish in epilogue.strips(code):
                for x in code.loop("x", sizes["x"], pragma=NO_UNROLL):
                    padded = [(at + axis.before, axis.stride) for at, axis in zip((*place, x), axes, strict=True)]
                    pixel = ravel(sample, (at // stride for at, stride in padded), phases.shape.spatial_in(len(axes)))
                    phase = ravel(pixel, (at % stride for at, stride in padded), (axis.stride for axis in axes))
                    finish(row * sizes["x"] + x, load(code["phases"] + phase * kernel.domain.channels + c))

    job, *others = epilogue.jobs(
        "depth to space", body, {"phases": phases}, ["Takes the stride phases out of the channels."]
    )
    return [replace(job, name=f"{job.name}_depth_to_space", operation=f"{job.operation}_depth_to_space"), *others]

"""Copies of a tensor with zeros around it, so that the loops that multiply need no bounds checks."""

from collections.abc import Sequence
from dataclasses import replace

from convgen.backends.cpu.kernels.axes import axis_sizes, each_row
from convgen.backends.cpu.kernels.code import Code
from convgen.backends.cpu.kernels.index import all_of, is_index, ravel
from convgen.backends.cpu.kernels.job import Job, helper, side_job
from convgen.graph.geometry import AxisReads
from convgen.graph.tensor import Shape, Tensor


def padded_shape(shape: Shape, axes: Sequence[AxisReads]) -> Shape:
    return replace(shape, spatial=tuple(axis.source_size + sum(axis.halo) for axis in axes))


def pad(source: Tensor, axes: Sequence[AxisReads], reader: Tensor) -> tuple[Tensor, list[Job]]:
    """`source` with the halo that the windows reach into, and the job that makes it, if it has one."""
    shape = source.shape
    if all(axis.halo == (0, 0) for axis in axes):
        return source, []
    padded = helper(reader, "padded", padded_shape(shape, axes))

    def body(code: Code) -> None:
        *sizes, width = axis_sizes(code, shape.spatial_in(len(axes))).values()
        left, right = map(code.constant, ("LEFT", "RIGHT"), (halo * shape.channels for halo in axes[-1].halo))
        length = code.constant("ROW", width.low * shape.channels)
        for row, sample, place, _ in each_row(code, axis_sizes(code, padded.shape.spatial_in(len(axes)), "PADDED_")):
            inner = [coordinate - axis.halo[0] for coordinate, axis in zip(place, axes, strict=False)]
            to = code.pointer("to", code["padded"] + row * (left + length + right), "")
            for is_inside in code.branches(all_of(map(is_index, inner, sizes))):
                if not is_inside or left.value:
                    code.call("clear", to, left if is_inside else left + length + right)
                if is_inside:
                    code.call("copy", to + left, code["source"] + ravel(sample, inner, sizes) * length, length)
                if is_inside and right.value:
                    code.call("clear", to + left + length, right)

    comment = f"Surrounds with zeros: {shape} -> {padded.shape}"
    return padded, [side_job(reader, "pad", comment, body, {"source": source}, {"padded": padded})]

"""Copies of a tensor with zeros around it, so that the loops that multiply need no bounds checks."""

from dataclasses import replace

from convgen.backends.cpu.kernels.job import Job, helper
from convgen.graph.geometry import AxisReads
from convgen.graph.tensor import Shape, Tensor


def padded_shape(shape: Shape, rows: AxisReads, columns: AxisReads) -> Shape:
    return replace(shape, spatial=(shape.height + sum(rows.halo), shape.width + sum(columns.halo)))


def pad(source: Tensor, rows: AxisReads, columns: AxisReads, reader: Tensor) -> tuple[Tensor, list[Job]]:
    """`source` with the halo that the sweeps reach into, and the job that makes it, if it has one."""
    shape = source.shape
    if padded_shape(shape, rows, columns) == shape:
        return source, []
    padded = helper(reader, "padded", padded_shape(shape, rows, columns))
    left, right = columns.halo
    constants = {
        "HEIGHT": shape.height,
        "PADDED_HEIGHT": padded.shape.height,
        "TOP": rows.halo[0],
        "LEFT": left * shape.channels,
        "ROW": shape.width * shape.channels,
        "RIGHT": right * shape.channels,
    }
    name, comments = f"{reader.origin.name}_pad", [f"Surrounds with zeros: {shape} -> {padded.shape}"]
    return padded, [Job(name, comments, "pad", constants, {"source": source}, {"padded": padded}, prepares=True)]

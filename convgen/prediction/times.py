"""Gives each result for sound the times of its window."""

from collections.abc import Sequence
from dataclasses import replace

from convgen.data.schema import ModelSpec
from convgen.errors import Error
from convgen.prediction.records import Chunk


def with_stride(spec: ModelSpec, seconds: float | None) -> ModelSpec:
    if seconds is None:
        return spec
    if not spec.rate or spec.inputs:
        raise Error("--stride is for a model whose one input is sound")
    if not 0.5 < seconds * spec.rate < 2**62:
        raise Error(f"--stride takes the seconds from one window to the next, from {1 / spec.rate:g} up")
    return replace(spec, stride=round(seconds * spec.rate))


def with_times(chunk: Chunk, names: Sequence[str], spec: ModelSpec) -> Chunk:
    """The row of an array is a whole window."""
    if not spec.rate or spec.inputs:
        return chunk
    from convgen.data.readers.recordings import WindowName

    whole = 0.0, spec.input_shape[1] / spec.rate
    times = [name.times if isinstance(name, WindowName) else whole for name in names]
    return chunk.with_columns(["start", "end"], times, float)

"""Cuts one axis of an image into tiles on which a model gives the same outputs as on the whole image.

A tile starts at a multiple of the model's strides, and its length leaves the same remainder as the image's. Each layer
then pads, rounds and crops a tile as it does the image, and only cells near a tile's ends differ. Those are not used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor, lcm

from convgen.errors import Error
from convgen.language import Definition, Layer
from convgen.report.summary import rows_of


@dataclass(frozen=True)
class Tiles:
    """Along one axis."""

    length: int  # of each, in pixels
    starts: Sequence[int]  # in pixels
    offsets: Sequence[float]  # where each one's output starts in the whole output, in cells
    cuts: Sequence[float]  # where one's output gives way to the next one's, in cells of the whole output


def strides_of(definition: Definition, axis: int) -> dict[str, Fraction]:
    """For each layer, the input's pixels between two of its cells."""
    strides: dict[str, Fraction] = {}
    for layer in definition.layers:
        sources = [strides[name] for name in layer.inputs if name in strides]
        if like := layer.kind == "upsample" and layer.arguments["like"]:
            strides[layer.name] = strides.get(like.name, Fraction(1))
        elif layer.output.spatial:
            own = Fraction(layer.geometry[axis].stride).limit_denominator(1000) if len(layer.geometry) == 2 else 1
            strides[layer.name] = next(iter(sources), Fraction(1)) * own
    return strides


def period_of(strides: dict[str, Fraction]) -> int:
    """A shift by so many pixels moves every layer's output by whole cells."""
    return lcm(*(stride.numerator for stride in strides.values()))


def tiles_of(
    resized: Callable[[int], Definition], axis: int, length: int, strides: dict[str, Fraction], sides: Sequence[int]
) -> Tiles:
    """`resized` gives the model for a length. Tiles are about as long as one of `sides`, or else the whole axis."""
    whole, single = resized(length), Tiles(length, [0], [0], [])
    if not (margins := _margins(whole, axis, strides)):
        return single
    period, stride = period_of(strides), strides[whole.output.name]
    # A few more cells are right than are used, so that outputs can be interpolated across a cut.
    before, after = (margin + ceil(1 / stride) + 1 for margin in margins)
    overlap = ceil(length - (whole.output_shape[1 + axis] - before - after) * stride)
    least = 2 * (max(overlap, 0) + period)
    fitting = (side + (length - side) % period for side in (*sides, max(2 * least, sides[0])))
    usable = [side for side in fitting if least <= side < length]
    side = max((side for side in usable if side < sides[-1] + period), default=min(usable, default=length))
    if side == length or not _grows_evenly(resized, side, whole, axis, strides):
        return single
    starts = [*range(0, length - side, (side - overlap) // period * period), length - side]
    offsets = [int(start / stride) for start in starts]
    return Tiles(side, starts, offsets, [offset + before for offset in offsets[1:]])


def _grows_evenly(
    resized: Callable[[int], Definition], side: int, whole: Definition, axis: int, strides: dict[str, Fraction]
) -> bool:
    """False where a layer has a size of its own, as with `upsample size=`."""
    try:
        tile = resized(side)
    except Error:
        return False
    growth = whole.input_shape[1 + axis] - side
    return all(
        (large.shape[1 + axis] - small.shape[1 + axis]) * strides[large.name] == growth
        for large, small in zip(whole.layers, tile.layers, strict=True)
    )


def _margins(whole: Definition, axis: int, strides: dict[str, Fraction]) -> tuple[int, int] | None:
    """How many output cells at each end of a tile may be wrong. None where outputs depend on the whole axis."""
    if any(row.field is None or row.layer.kind == "reshape" for row in rows_of(whole)):
        return None
    sizes = {layer.name: layer.shape[1 + axis] for layer in whole.layers}
    right = {whole.layers[0].name: (0, whole.input_shape[1 + axis])}  # the start and stop of each layer's right cells
    for layer in whole.layers[1:]:
        source = layer.inputs[0]
        start, stop = max(right[name][0] for name in layer.inputs), min(right[name][1] for name in layer.inputs)
        if layer.kind == "upsample":
            factor = strides[source] / strides[layer.name]
            if not _upsamples_evenly(layer, sizes[source], sizes[layer.name], factor):
                return None
            start, stop = ceil((start + 2) * factor), floor((stop - 2) * factor)
        elif layer.kind == "crop":
            stop -= sizes[source] - sizes[layer.name]
        elif layer.geometry:
            slide = layer.geometry[axis]
            extent, pad = int(slide.extent), (slide.padding or (0, 0))[0]
            if layer.kind in ("deconv", "pixel_shuffle"):
                times = round(1 / slide.stride)
                start, stop = (start + extent - 1) * times - pad, stop * times - pad
            else:
                start, stop = ceil((start + pad) / slide.stride), floor((stop + pad - extent) / slide.stride) + 1
        right[layer.name] = max(start, 0), min(stop, sizes[layer.name])
    start, stop = right[whole.output.name]
    return start, sizes[whole.output.name] - stop


def _upsamples_evenly(layer: Layer, old: int, new: int, factor: Fraction) -> bool:
    """Whether it reads its input by the same pattern all along the axis, whatever the axis's length."""
    if layer.arguments["align_corners"]:
        return new - 1 == (old - 1) * factor
    misfit = abs(new - old * factor) * factor.denominator
    return misfit <= (1 if layer.arguments["mode"] == "nearest" else 0)

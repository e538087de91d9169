"""Brings images of different depths into one unit: the value of a white pixel."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.readers.images.decoded import Images
from convgen.data.readers.images.options import ImageOptions
from convgen.data.readers.images.transform import ImageTransform
from convgen.data.storage import converted, joined
from convgen.runtime.engine import Array

_WHITE_OF_16_BITS = 65535
_OVERSHOOT = 0.05  # resampling leaves floats so far outside 0 to 1


def decided(images: Images, options: ImageOptions, channels: int) -> ImageOptions:
    """Fills in what the training images settle. The deepest of them give the unit."""
    facts = images.facts
    if options.transparency is None and channels in (2, 4) and (facts["bands"] == channels).all():
        options = replace(options, transparency=False)
    if options.white or options.raw:
        return options
    if white := _whites(facts, options).max():
        return replace(options, white=int(white) if white.is_integer() else float(white))
    if facts["is_float"].all() and _are_shares(images.pixels).all():
        return replace(options, white=1)
    return replace(options, raw="deep")


def as_inputs(images: Images, transform: ImageTransform, name: Callable[[int], str]) -> tuple[Array, dict[int, str]]:
    """The pixels in the model's unit and shape, and a message for each row that cannot be."""
    if transform.version == 1:
        pixels, faults = images.pixels, dict[int, str]()
    else:
        pixels, faults = in_unit(images, transform.image, name)
        if transform.image.transparency is False and transform.shape[0] in (2, 4) and not transform.image.bands:
            for row in np.flatnonzero(images.facts["bands"] % 2).tolist():
                faults[row] = (
                    f"{name(row)} lacks the last of the {transform.shape[0]} bands that the model takes. "
                    "If that band is transparency, write `image transparency=true`"
                )
    if transform.channels_last and len(pixels):
        shape = transform.flat_shape[::-1]  # LxC, for an input of CxL
        pixels = converted(pixels, lambda block: np.moveaxis(block, 1, -1).reshape(-1, *shape).swapaxes(1, -1))
    return pixels.reshape(-1, *(transform.flat_shape or transform.shape)), faults


def in_unit(images: Images, options: ImageOptions, name: Callable[[int], str]) -> tuple[Array, dict[int, str]]:
    """With no `white`, the numbers stay as they are."""
    facts, pixels, white = images.facts, images.pixels, options.white
    whites, faults = _whites(facts, options), {}
    if not white:
        for row in np.flatnonzero((whites == 255) & (options.raw == "deep")).tolist():
            faults[row] = (
                f"{name(row)} has 8 bits, but the model learnt from floats or wide integers, which have no white to "
                "scale it to. If its numbers are in the same units, write `image raw=all`"
            )
        return pixels, faults
    unknown = whites == 0
    if white != 1 and (floats := unknown & facts["is_float"]).any():
        whites[floats & _are_shares(pixels)] = 1
    is_own_unit = np.where(facts["is_float"], white == 1, white == _WHITE_OF_16_BITS)
    whites[unknown & is_own_unit] = white
    for row in np.flatnonzero(whites == 0).tolist():
        faults[row] = (
            f"{name(row)} holds numbers from {pixels[row].min():g} to {pixels[row].max():g} and does not say which is "
            f"white, but the model's images run from 0 to {white:g}. Write `image file_white=` and the number that "
            "is white in it, or `image raw=all` to keep all files' numbers as they are"
        )
    if faults:
        whites[whites == 0] = white
    if (whites == white).all():
        return pixels, faults
    dtype, sizes = np.result_type(pixels.dtype, np.float32), [len(block) for block in blocks(pixels)]
    by_block = zip(blocks(pixels), np.split(whites.reshape(-1, 1, 1, 1), np.cumsum(sizes)[:-1]), strict=True)
    return joined(((block * np.float64(white) / own).astype(dtype) for block, own in by_block), len(pixels)), faults


def _whites(facts: Array, options: ImageOptions) -> Array:
    """Each page's, or 0."""
    is_deep = (facts["white"] == 0) | (facts["white"] > 255)
    return np.where(is_deep, options.file_white or facts["white"], facts["white"])


def _are_shares(pixels: Array) -> Array:
    """For each page, whether it runs from 0 to 1, as float images do by convention."""
    return np.concatenate([(np.abs(block - 0.5) <= 0.5 + _OVERSHOOT).all(axis=(1, 2, 3)) for block in blocks(pixels)])

"""Brings images of different depths into one unit: the value of a white pixel."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.readers.images.decoded import Images
from convgen.data.readers.images.options import ImageOptions
from convgen.data.readers.images.transform import ImageTransform
from convgen.data.storage import concatenate_blocks, map_blocks
from convgen.runtime.engine import Array

_WHITE_OF_16_BITS = 65535
_OVERSHOOT = 0.05  # resampling leaves floats so far outside 0 to 1


def inferred_options(images: Images, options: ImageOptions, channels: int) -> ImageOptions:
    """Infers the unset options from the training images. Those with the most bits give the unit."""
    info = images.info
    if options.transparency is None and channels in (2, 4) and (info["bands"] == channels).all():
        options = replace(options, transparency=False)
    if options.white or options.raw:
        return options
    if white := _whites(info, options).max():
        return replace(options, white=int(white) if white.is_integer() else float(white))
    if info["is_float"].all() and _are_0_to_1(images.pixels).all():
        return replace(options, white=1)
    return replace(options, raw="deep")


def as_inputs(images: Images, transform: ImageTransform, name: Callable[[int], str]) -> tuple[Array, dict[int, str]]:
    """The pixels in the model's unit and shape, and a message for each row that cannot be."""
    pixels, errors = rescaled(images, transform.image, name)
    if transform.image.transparency is False and transform.shape[0] in (2, 4) and not transform.image.bands:
        hint = "If that band is transparency, write `image transparency=true`"
        for row in np.flatnonzero(images.info["bands"] % 2).tolist():
            errors[row] = f"{name(row)} lacks the last of the {transform.shape[0]} bands that the model takes. {hint}"
    if transform.channels_last and len(pixels):
        shape = transform.flat_shape[::-1]  # LxC, for an input of CxL
        pixels = map_blocks(pixels, lambda block: np.moveaxis(block, 1, -1).reshape(-1, *shape).swapaxes(1, -1))
    return pixels.reshape(-1, *(transform.flat_shape or transform.shape)), errors


def rescaled(images: Images, options: ImageOptions, name: Callable[[int], str]) -> tuple[Array, dict[int, str]]:
    """With no `white`, the numbers stay as they are."""
    info, pixels, white = images.info, images.pixels, options.white
    whites, errors = _whites(info, options), {}
    if not white:
        for row in np.flatnonzero((whites == 255) & (options.raw == "deep")).tolist():
            errors[row] = (
                f"{name(row)} has 8 bits, but the model learnt from floats or wide integers, which have no white to "
                "scale it to. If its numbers are in the same units, write `image raw=all`"
            )
        return pixels, errors
    unknown = whites == 0
    if white != 1 and (floats := unknown & info["is_float"]).any():
        whites[floats & _are_0_to_1(pixels)] = 1
    is_own_unit = np.where(info["is_float"], white == 1, white == _WHITE_OF_16_BITS)
    whites[unknown & is_own_unit] = white
    for row in np.flatnonzero(whites == 0).tolist():
        errors[row] = (
            f"{name(row)} holds numbers from {pixels[row].min():g} to {pixels[row].max():g} and does not say which is "
            f"white, but the model's images run from 0 to {white:g}. Write `image file_white=` and the number that "
            "is white in it, or `image raw=all` to keep all files' numbers as they are"
        )
    if errors:
        whites[whites == 0] = white
    if (whites == white).all():
        return pixels, errors
    dtype, lengths = np.result_type(pixels.dtype, np.float32), [len(block) for block in blocks(pixels)]
    by_block = zip(blocks(pixels), np.split(whites.reshape(-1, 1, 1, 1), np.cumsum(lengths)[:-1]), strict=True)
    scaled = ((block * np.float64(white) / own).astype(dtype) for block, own in by_block)
    return concatenate_blocks(scaled, len(pixels)), errors


def _whites(info: Array, options: ImageOptions) -> Array:
    """Each page's white, or 0 if it has none."""
    is_deep = (info["white"] == 0) | (info["white"] > 255)
    return np.where(is_deep, options.file_white or info["white"], info["white"])


def _are_0_to_1(pixels: Array) -> Array:
    """For each page, whether it runs from 0 to 1, as float images do by convention."""
    return np.concatenate([(np.abs(block - 0.5) <= 0.5 + _OVERSHOOT).all(axis=(1, 2, 3)) for block in blocks(pixels)])

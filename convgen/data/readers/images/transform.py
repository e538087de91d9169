"""How images become a model's inputs: which part it sees, at what size, and in what unit (the value of white)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import isqrt, prod
from typing import Literal, TypeAlias

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.cache import concatenate_blocks, map_blocks
from convgen.data.readers.images.decoded import Images
from convgen.data.reshaping import OVERSHOOT
from convgen.data.schema import VERSION, Colour, ImageOptions, ModelSpec, Resize, combined, sizes
from convgen.errors import Error
from convgen.runtime.engine import Array

Box: TypeAlias = tuple[float, float, float, float]
Margins: TypeAlias = tuple[int, int]

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels
_LEAST_SIDE = 8  # for an input with fewer axes to be taken for a grey image
LEAST_KEPT = 0.66  # of an image, for `resize auto` to crop it: 4:3 and 3:2 photos are cropped to a square
_WHITE_OF_16_BITS = 65535


@dataclass(frozen=True)
class ImageTransform:
    """How files become arrays of `shape`. A crop keeps the largest centred box in the proportions of `input_size`."""

    shape: tuple[int, ...]  # channels, rows, columns
    resize: Resize
    input_size: tuple[int, ...]  # rows and columns of the model's input, so that a target shows what its input shows
    role: Literal["inputs", "targets", "masks", "two-class masks"] = "inputs"
    image: ImageOptions = field(default_factory=ImageOptions)
    version: int = VERSION
    palette: tuple[Colour, ...] = ()  # what masks' indices stand for, in version 1
    flat_shape: tuple[int, ...] = ()  # the model's input, where that has fewer axes than `shape`
    channels_last: bool = False  # in that input

    @staticmethod
    def of_inputs(spec: ModelSpec, where: object) -> "ImageTransform":
        options, given = _options(spec), spec.input_shape
        flat_shape = given if len(given) < 3 else ()
        is_last = spec.channel_axis == "last" and bool(flat_shape)
        ordered = given[::-1] if is_last else given
        shape = (flat_shape and options.shape) or ((isqrt(given[0]),) * 2 if len(given) == 1 else ordered)
        shape = (1, *shape) if len(shape) == 2 else shape
        is_too_small = flat_shape and not options.shape and min(shape[1:], default=0) < _LEAST_SIDE
        if len(given) == 4:
            raise Error(
                f"{where} holds images, but the model takes volumes of {sizes(given)}. A table cannot name volumes, "
                "and a model with several inputs or outputs takes them as arrays, such as those of a .npz file"
            )
        if len(shape) != 3 or prod(shape) != prod(given) or is_too_small:
            raise Error(
                f"{where} holds images, but the model's input is {sizes(given)}. Give it an input such as 3x64x64, "
                "which `flatten` may follow, or say which image a flat input holds, as in `image shape=3x32x32`"
            )
        if (version := spec.schema.version) == 1:  # its bytes are neither scaled nor checked
            options = replace(options, white=None, raw="all", transparency=None, pages="samples")
        return ImageTransform(shape, spec.resize, shape[1:], "inputs", options, version, (), flat_shape, is_last)

    @property
    def is_mask(self) -> bool:
        return self.role in ("masks", "two-class masks")

    def for_decoding(self) -> "ImageTransform":
        """The transform without the options that apply after decoding, so that they are not in the cache's key."""
        image = replace(self.image, white=None, raw=None, file_white=None, targets=None, target_white=None)
        if self.shape[0] % 2 == 0 and not image.transparency:
            image = replace(image, transparency=None)
        return replace(self, image=image, channels_last=False)

    def box(self, width: int, height: int) -> Box:
        """The left, top, right and bottom of what the model sees, in the image's pixels. Padding lies outside it."""
        rows, columns = self.input_size
        if central := self.central_crop(width, height):
            (scaled_width, scaled_height), (x, y) = central
            across, down = width / scaled_width, height / scaled_height
            return x * across, y * down, min((x + columns) * across, width), min((y + rows) * down, height)
        if self.resize == "stretch":
            return 0, 0, width, height
        ratio = (width * rows) / (height * columns)
        if self.resize == "pad" or (self.resize == "auto" and min(ratio, 1 / ratio) < LEAST_KEPT):
            pixel = max(width / columns, height / rows)
            spares = columns - width / pixel, rows - height / pixel
            left, top = (-((spare + 1e-6) // 2) * pixel for spare in spares)
            return left, top, left + columns * pixel, top + rows * pixel
        kept_width, kept_height = min(width, height * columns / rows), min(height, width * rows / columns)
        # By whole pixels of the input, so that a plain crop stays sharp and a larger target is cut alike.
        pixel = kept_width / columns
        left, top = ((spare / pixel + 1e-6) // 2 * pixel for spare in (width - kept_width, height - kept_height))
        return left, top, min(left + kept_width, width), min(top + kept_height, height)

    def central_crop(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]] | None:
        """For `crop_share`: the whole image's new width and height, and the crop's corner there, rounded as by timm."""
        (rows, columns), share = self.input_size, self.image.crop_share
        if not share or self.resize not in ("crop", "stretch"):
            return None
        scaled = int(columns / share), int(rows / share)
        if self.resize == "crop":
            scaled = max(scaled[0], scaled[1] * width // height), max(scaled[1], scaled[0] * height // width)
        return scaled, (round((scaled[0] - columns) / 2), round((scaled[1] - rows) / 2))

    def placement(self, width: int, height: int) -> tuple[Box, tuple[int, int], tuple[Margins, Margins]]:
        """The part of the image that is used, its new width and height, and the padding of rows and columns."""
        (left, top, right, bottom), (_, rows, columns) = self.box(width, height), self.shape
        across, down = _margins(left, right, width, columns), _margins(top, bottom, height, rows)
        inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        return inside, (columns - sum(across), rows - sum(down)), (down, across)

    def frame(self, width: int, height: int) -> Box:
        """Where the whole image lies, in the pixels of the result. A crop's reaches past the result's edges."""
        (left, top, right, bottom), (columns, rows), ((above, _), (before, _)) = self.placement(width, height)
        across, down = columns / (right - left), rows / (bottom - top)
        x, y = before - left * across, above - top * down
        return x, y, x + width * across, y + height * down


def _margins(start: float, end: float, length: int, count: int) -> Margins:
    """How many of `count` pixels from `start` to `end` lie before and after an image. It keeps at least one."""
    pixel = (end - start) / count
    before = min(max(0, round(-start / pixel)), count - 1)
    return before, min(max(0, round((end - length) / pixel)), count - 1 - before)


def _options(spec: ModelSpec) -> ImageOptions:
    options = combined(spec.image, spec.schema.image)
    are_means_of_bytes = spec.input_mean and all(mean == 0 or 1 < mean <= 255 for mean in spec.input_mean)
    if options.raw == "all" and not (spec.image.white and spec.image.raw != "all"):
        options = replace(options, white=None)
    elif options.white:
        options = replace(options, raw=None)
    elif not options.raw and spec.lacks_scaling:
        raise Error(
            "the imported model does not say how its pixels were scaled. Import it again with --normalize imagenet, "
            '--normalize "std=255" (for 0 to 1) or --normalize none (for 0 to 255)'
        )
    elif not options.raw and (are_means_of_bytes or spec.is_imported):
        options = replace(options, white=255)
    if spec.target_type == "boxes":  # a mirror would show objects that have no boxes
        return replace(options, padding="zeros", crop_share=None)
    # Blank padding would inflate the score of a map. Mirrored padding is as hard as the image, and its labels are true.
    is_map = spec.gives_map or spec.may_be_autoencoder
    if is_map:  # which must also cover the whole image
        return replace(options, padding="reflect", crop_share=None)
    return replace(options, padding=options.padding or "zeros")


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
    """The pixels scaled to `options.white`, if it is set, and a message for each row that cannot be."""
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
    return np.concatenate([(np.abs(block - 0.5) <= 0.5 + OVERSHOOT).all(axis=(1, 2, 3)) for block in blocks(pixels)])

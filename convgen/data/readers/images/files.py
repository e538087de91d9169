"""Single images: from a file to the model's shape, and from an output back to an image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from hashlib import file_digest
from io import BytesIO
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import Image, ImageOps
from xxhash import xxh3_64, xxh3_64_intdigest

from convgen.data.readers.errors import BadImages
from convgen.data.readers.images.conversion import Bands, resized, stacked
from convgen.data.readers.images.decoded import NO_LEVELS, PAGE_INFO, TYPES, Images, PageInfo, PageName, default_palette
from convgen.data.readers.images.formats import Page, memory_for, opened_image, pages_in
from convgen.data.readers.images.mask_pixels import read_mask, target_info
from convgen.data.readers.images.transform import ImageTransform, as_inputs
from convgen.data.schema import Schema
from convgen.errors import reported_as
from convgen.runtime.engine import Array

_DecodedPage: TypeAlias = tuple[Array, Array, PageInfo]  # its pixels, its rows of `Images.levels`, and its metadata

_SPARE_DETAIL = 2  # a JPEG may be decoded at only so many times its final size


def read_images(paths: Sequence[str], transform: ImageTransform, orientations: Sequence[int] | None = None) -> Images:
    """Every page of each file. EXIF `orientations` are for the files that have none of their own."""
    pixels, info, levels, errors = [np.empty((0, *transform.shape), np.uint8)], [], [NO_LEVELS], {}
    for number, path in enumerate(paths):
        try:
            with opened_image(path) as file:
                digest = file_digest(file, xxh3_64).digest()  # type: ignore[call-overload]
                pages = _read_pages(file, transform, 1 if orientations is None else orientations[number])
        except BadImages as error:
            errors[number] = str(error)
            continue
        for page, (values, page_levels, page_info) in enumerate(pages):
            pixels.append(values[None])
            levels.append(page_levels)
            page_hash = xxh3_64_intdigest(digest, page) if page else int.from_bytes(digest)
            info.append((*page_info[:-4], len(page_levels), page, page_hash, TYPES.index(values.dtype)))
    joined = np.empty((len(info), *transform.shape), np.result_type(*{each.dtype for each in pixels}))
    return Images(np.concatenate(pixels, out=joined), np.array(info, PAGE_INFO), np.concatenate(levels), errors)


def page_headers(path: str, transform: ImageTransform) -> list[Page]:
    """A page for each sample in a file. They cannot be loaded, as the file is closed again."""
    with opened_image(path) as file:
        return _pages(file, transform)


def whole_pages(
    path: str, transform: ImageTransform, scaled: Callable[[Sequence[int]], tuple[int, ...]]
) -> Iterator[tuple[PageName, Array]]:
    """Each page in turn, uncropped. `scaled` gives the height and width to read it at, from its own."""
    errors: list[str] = []
    with opened_image(path) as file:
        pages = _pages(file, transform, may_reduce=False)
        for number, page in enumerate(pages):
            name = PageName.of(path, number, len(pages), page.size[::-1])
            size = scaled(name.size)
            own = replace(transform, shape=(transform.shape[0], *size), resize="stretch", input_size=size)
            # A single page is opened again, as a JPEG decodes faster once its final size is known.
            pixels, _, info = _read_page(page, own) if len(pages) > 1 else _read_pages(file, own)[0]
            images = Images(pixels[None], np.array([info], PAGE_INFO), NO_LEVELS)
            inputs, bad_rows = as_inputs(images, own, [name].__getitem__)
            errors += bad_rows.values()
            if not bad_rows:
                yield name, inputs[0]
    if errors:
        raise BadImages(*errors)


def pillow_input(image: Image.Image, name: str, transform: ImageTransform) -> tuple[list[PageName], Array]:
    """An image in memory as a sample, by the same steps as its file would take."""
    file = BytesIO()
    with reported_as(f"cannot read image {name}", ValueError):
        ImageOps.exif_transpose(image).save(file, "TIFF", compression="raw")
        file.seek(0)
        ((pixels, _, info),) = _read_pages(file, transform.for_decoding())
    page = PageName.of(name, 0, 1, (info.height, info.width))
    inputs, errors = as_inputs(Images(pixels[None], np.array([info], PAGE_INFO), NO_LEVELS), transform, lambda _: page)
    if errors:
        raise BadImages(*errors.values())
    return [page], inputs


def image_size(name: str | Path) -> tuple[int, int]:
    """The height and the width that a viewer shows."""
    if isinstance(name, PageName):
        return name.size
    with opened_image(str(name)) as file:
        return pages_in(file, 1)[0].size[::-1]


def _pages(file: IO[bytes], transform: ImageTransform, *, may_reduce: bool = True) -> list[Page]:
    channels, how = transform.shape[0], transform.image.pages
    may_reduce &= not transform.image.interpolation  # which asks for the pixels that another tool computes
    least_side = _SPARE_DETAIL * max(transform.shape[1:]) if may_reduce and not transform.is_mask else 0
    pages = stacked(pages_in(file, None if how else channels, least_side), channels, how)
    return pages[:1] if transform.version == 1 else pages


def _read_pages(file: IO[bytes], transform: ImageTransform, orientation: int = 1) -> list[_DecodedPage]:
    if transform.version == 1:
        from convgen.data.readers.images.version1 import first_page

        return [first_page(file, transform)]
    return [_read_page(page.turned(orientation), transform) for page in _pages(file, transform)]


def _read_page(page: Page, transform: ImageTransform) -> _DecodedPage:
    with memory_for(page.size, page.bands * page.band_bytes):
        return _decode(page, transform)


def _decode(page: Page, transform: ImageTransform) -> _DecodedPage:
    (width, height), (channels, rows, columns) = page.size, transform.shape
    if len(transform.flat_shape) == 1 and not transform.image.shape and width != height and width * height == rows**2:
        raise ValueError(f"its pixels fill the input as they are. If they should, write `image shape={height}x{width}`")
    pixels = page.load()
    is_float = isinstance(pixels, np.ndarray) and pixels.dtype.kind == "f"
    info = PageInfo(width, height, page.white, is_float, page.orientation, page.bands, is_lossy=page.is_lossy)
    if transform.is_mask:
        return read_mask(pixels, page, info, transform)
    if transform.role == "targets":
        info = target_info(pixels, page, info)
    bands = Bands(page, channels, transform.image)
    result = resized(pixels, transform, bands)
    if bands.has_blended:
        info = info._replace(is_blended=True)
        (top, bottom), (left, right) = transform.placement(width, height)[2]
        if result[:, top : rows - bottom, left : columns - right].min() >= (page.white or 1):  # drawn in white alone
            on_black = resized(pixels, transform, Bands(page, channels, transform.image, background=0))
            result = on_black if on_black.any() else result
    if is_float and not np.isfinite(result).all():
        raise ValueError("some of its pixels are NaN or infinite. Fill them in")
    return result, NO_LEVELS, info


def as_pixels(values: Array, black: float, white: float, file_white: int = 255) -> Array:
    """Unsigned integers from 0 to `file_white`, for values from `black` to `white`."""
    fractions = np.nan_to_num((values - black) / (white - black)).clip(0, 1)
    return np.asarray(np.rint(fractions * file_white), np.min_scalar_type(file_white))


def as_image(array: Array, schema: Schema) -> Image.Image:
    """Class numbers in rows and columns make a mask. With channels in front, pixels or targets make a picture."""
    if array.ndim == 2:
        image = Image.fromarray(array.astype(np.uint16 if array.max() > 255 else np.uint8))
        if image.mode == "L":
            colours = default_palette()
            colours[: len(schema.palette)] = np.reshape(schema.palette[:256], (-1, 3))
            image.putpalette(colours.tobytes())
        return image
    is_unscaled = schema.pixel_range == Schema.pixel_range
    limits = (0, schema.image.target_white or 255) if is_unscaled else schema.pixel_range
    pixels = array if array.dtype in (np.uint8, np.uint16) else as_pixels(array, *limits)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))

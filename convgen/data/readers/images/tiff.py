"""The pages of a TIFF file, with any number of bands and any type of sample."""

import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from math import prod
from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags

from convgen.data.readers.errors import import_extra
from convgen.data.readers.images import formats
from convgen.data.readers.images.formats import MAX_BYTES, Page, Pixels, oriented, oriented_size
from convgen.runtime.engine import Array

_Kind = tifffile.PHOTOMETRIC
_PREVIEWS = ("Thumbnail", "Label", "Macro")  # of a scanned slide
_ALPHAS: dict[int, Any] = {1: "premultiplied", 2: "straight"}  # by the ExtraSamples tag
_JPEG = (6, 7)  # values of the Compression tag
_MAX_BANDS = 16  # for the last axis of a saved array to look like bands

# tifffile logs odd tags, and reads the pixels well.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def tiff_pages(file: IO[bytes], channels: int | None) -> list[Page]:
    """Thumbnails, pyramid levels and transparency masks are no pages. Without `channels`, planes are pages."""
    tiff = tifffile.TiffFile(file, _multifile=False)
    refuse_loops(tiff)
    pillow = cache(partial(formats.open_with_pillow, file))
    main = [series for series in tiff.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
    main = [series for series in main if series.name not in _PREVIEWS]
    main = [series for series in main if not series.keyframe.is_subifd] or main or tiff.series[:1]
    found = [each for series in main for each in _pages_of(series, channels, pillow)]
    file.seek(tiff.pages.next_page_offset or 0)
    if not found or any(file.read(tiff.tiff.offsetsize)):  # tifffile passes over a broken link to further pages
        raise ValueError("some of its pages are damaged or missing")
    return [page for _, page in sorted(found, key=lambda each: each[0])]


def refuse_loops(tiff: tifffile.TiffFile) -> None:
    """Each page links to the next. tifffile follows a link back to an earlier one until the memory is full."""
    file, layout, seen = tiff.filehandle, tiff.tiff, set()
    offset = tiff.pages.first.offset if tiff.pages else 0
    with suppress(struct.error):  # the file ends
        while 0 < offset < file.size:
            if offset in seen:
                raise ValueError("its pages are damaged: they link to each other in a loop")
            seen.add(file.seek(offset))
            (tags,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
            file.seek(min(file.tell() + tags * layout.tagsize, file.size))
            (offset,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))


def _pages_of(series: Any, channels: int | None, pillow: Callable[[], Any]) -> Iterator[tuple[int, Page]]:
    """The pages of a series, each with its index in the file."""
    first, planes = series.keyframe, series.size // series.keyframe.size
    whole = cache(partial(_decoded, series))
    if channels and _has_bands_last(series, channels):
        rows, columns, bands = series.shape
        yield first.index, Page((columns, rows), whole, bands, 0, _white(first), first.dtype.itemsize, is_tiff=True)
        return
    tag = first.tags.valueof(ExifTags.Base.Orientation)
    orientation, depth = formats.valid_orientation(tag), first.imagedepth

    def plane(number: int) -> Array:
        """Rows, columns and samples."""
        stored, layer = divmod(number, depth)
        values: Array
        if len(series) < planes or depth > 1:  # ImageJ describes only the first page of a large stack
            values = whole().reshape(-1, *first.shaped)[stored]
        else:
            values = _decoded(series[stored]).reshape(first.shaped)
        values = np.moveaxis(values[:, layer], 0, -1).reshape(first.imagelength, first.imagewidth, -1)
        return _white(first) - values if first.photometric == _Kind.MINISWHITE and _white(first) else values

    def load(numbers: list[int]) -> Pixels:
        if len(numbers) == 1 and len(series) == planes and _needs_pillow(first):
            pillow().seek(series[numbers[0]].index)
            return formats.loaded(pillow().copy())  # which it has turned
        bands = [*map(plane, numbers)]
        return oriented(np.concatenate(bands, axis=2) if len(bands) > 1 else bands[0], orientation)

    size = oriented_size((first.imagewidth, first.imagelength), orientation)
    colours = 3 if first.photometric in (_Kind.RGB, _Kind.YCBCR) else 1
    bands, alpha = first.samplesperpixel, _ALPHAS.get(first.extrasamples[0]) if first.extrasamples else None
    if _needs_pillow(first) and first.photometric not in (_Kind.MINISBLACK, _Kind.MINISWHITE):
        colours, bands = 3, 3 + bool(alpha)
    groups = _planes_by_page(series, planes * depth)
    for numbers in groups:
        stored = series[min(numbers[0] // depth, len(series) - 1)]
        if stored is not None:  # else it lies in another file of an OME set
            page = Page(size, partial(load, numbers), bands * len(numbers), colours, _white(first))
            page.band_bytes, page.alpha, page.orientation = first.dtype.itemsize, alpha, orientation
            page.is_tiff, page.is_lossy = True, first.compression in _JPEG
            yield stored.index, page


def _planes_by_page(series: Any, count: int) -> list[list[int]]:
    """ImageJ and OME files store each channel as a plane of its own, and name that axis."""
    numbers, axis = np.arange(count), series.axes.find("C")
    if axis < 0 or prod(series.shape[: axis + 1]) > count:
        return [[number] for number in range(count)]
    by_axis = numbers.reshape(prod(series.shape[:axis]), series.shape[axis], -1)
    return [[*map(int, row)] for row in by_axis.swapaxes(1, 2).reshape(-1, series.shape[axis])]


def _has_bands_last(series: Any, channels: int) -> bool:
    """tifffile saves an array of rows, columns and bands as a page for each row, and notes the array's shape."""
    if series.kind != "shaped" or series.axes != "QYX":
        return False
    rows, columns, bands = series.shape
    if rows == bands == channels:
        raise ValueError(
            f"it holds an array of {rows}x{columns}x{bands}, whose bands may come first or last. "
            "If they come first, write `image pages=stacked`"
        )
    is_narrow = bands <= _MAX_BANDS and 2 * bands <= min(rows, columns)
    return bool(rows != channels and (is_narrow or bands == channels > 4))


def _white(page: Any) -> int:
    if page.bitspersample < 8 and _needs_pillow(page):
        return 255
    return 2**page.bitspersample - 1 if page.dtype.kind in "ub" and page.dtype.itemsize <= 2 else 0


def _needs_pillow(page: Any) -> bool:
    """Pillow converts colours, and decodes LZW and JPEG with no extra. It gets only pages that it holds in full."""
    if page.is_subifd:  # which it cannot reach
        return False
    if page.dtype.kind in "ub" and page.dtype.itemsize == 1:
        if page.photometric not in (_Kind.MINISBLACK, _Kind.RGB) or page.bitspersample != 8:
            return bool(page.samplesperpixel == 1 or page.photometric != _Kind.MINISWHITE)
        fits = page.samplesperpixel - len(page.extrasamples) == (3 if page.photometric == _Kind.RGB else 1)
        fits = fits and page.extrasamples in ((), (2,)) and page.planarconfig == 1
    else:
        is_plain = page.samplesperpixel == 1 and page.photometric == _Kind.MINISBLACK and page.parent.byteorder == "<"
        fits = is_plain and (page.dtype.name, page.bitspersample) in (("uint16", 16), ("float32", 32), ("int32", 32))
    codecs = tifffile.TIFF
    return bool(fits and not (page.compression in codecs.DECOMPRESSORS and page.predictor in codecs.UNPREDICTORS))


def _decoded(stored: Any) -> Array:
    """A page, or a whole series."""
    if stored.nbytes > MAX_BYTES:
        raise ValueError(f"a page, or a block of pages, has over {MAX_BYTES / 1e9:g} GB. Split the stack or the image")
    try:
        values: Array = stored.asarray(maxworkers=1)
    except (ValueError, ImportError, NotImplementedError) as error:
        if "imagecodecs" in str(error) or isinstance(error, ImportError):
            import_extra("imagecodecs", "images", "its compression")
        raise
    return values

"""Cuts, scales and pads an image to a model's size. Bytes stay bytes, and deeper numbers become floats."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from convgen.data.readers.images.page import Pixels, as_array
from convgen.data.readers.images.transform import Box, ImageTransform
from convgen.runtime.engine import Array

_STRIP_PIXELS = 1 << 20
_LARGE = 16 * _STRIP_PIXELS  # such an image is converted and narrowed a strip at a time, so it is never copied


def resized(
    pixels: Pixels, transform: ImageTransform, convert: Callable[[Pixels], Pixels] = lambda x: x, in_strips: bool = True
) -> Array:
    """Channels, rows and columns. `convert` comes first, and must treat each row by itself."""
    width, height = pixels.size if isinstance(pixels, Image.Image) else pixels.shape[1::-1]
    (left, top, right, bottom), (columns, rows), margins = transform.placement(width, height)
    method = Image.Resampling.NEAREST if transform.is_mask else Image.Resampling.BILINEAR
    if width * height < _LARGE or transform.is_mask or not in_strips:
        result = _resized_part(convert(pixels), (columns, rows), (left, top, right, bottom), method)
    else:
        step, strips = max(1, _STRIP_PIXELS // width), []
        for start in range(0, height, step):
            end = min(start + step, height)
            strip = pixels.crop((0, start, width, end)) if isinstance(pixels, Image.Image) else pixels[start:end]
            strips.append(_resized_part(convert(strip), (columns, end - start), (left, 0, right, end - start), method))
        result = _resized_part(np.concatenate(strips), (columns, rows), (0, top, columns, bottom), method)
    if (rows, columns) != transform.shape[1:]:
        result = np.pad(result, (*margins, (0, 0)), "symmetric" if transform.image.padding == "reflect" else "constant")
    return result.transpose(2, 0, 1)


def _resized_part(pixels: Pixels, size: tuple[int, int], box: Box, method: Image.Resampling) -> Array:
    if isinstance(pixels, Image.Image):
        is_same = pixels.size == size and box == (0, 0, *size)
        return as_array(pixels if is_same else pixels.resize(size, method, box))
    dtype = np.dtype(np.uint8) if pixels.dtype == np.uint8 else np.result_type(pixels.dtype, np.float32)
    left, top = int(box[0]), int(box[1])
    if box == (left, top, left + size[0], top + size[1]):
        return pixels[top : top + size[1], left : left + size[0]].astype(dtype)
    result = np.empty((size[1], size[0], pixels.shape[2]), dtype)
    for number, band in enumerate(np.moveaxis(pixels, 2, 0)):
        if dtype == np.float64:  # Pillow resizes float32, in which a large offset would swallow the detail
            offset = np.median(band[:: max(1, len(band) // 16)])
            result[..., number] = Image.fromarray((band - offset).astype(np.float32)).resize(size, method, box)
            result[..., number] += offset
        else:
            result[..., number] = Image.fromarray(np.ascontiguousarray(band, dtype)).resize(size, method, box)
    return result

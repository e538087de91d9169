"""One image in a file, before it is decoded."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from PIL import Image

from convgen.runtime.engine import Array
from convgen.util.forking import fork_safe_lock

Pixels: TypeAlias = Image.Image | Array  # 8 bits in one of Pillow's modes; or rows, columns and bands of any type

MAX_BYTES = 2_000_000_000  # of one decoded page
MAX_PIXELS = 500_000_000
_LARGE = 200_000_000  # bytes
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_large_page = fork_safe_lock()


@dataclass(slots=True)
class Page:
    size: tuple[int, int]  # the width and height that a viewer shows
    load: Callable[[], Pixels]  # turned as a viewer shows them
    bands: int
    colours: int  # how many of the bands are grey (1) or red, green and blue (3); 0 if none are
    white: int = 255  # 0 for floats, and for signed or 32-bit integers, which have none
    band_bytes: int = 1
    alpha: Literal["straight", "premultiplied"] | None = None  # what the band after the colours is tagged as
    orientation: int = 1  # EXIF's
    is_tiff: bool = False  # whose tags often call a band of data alpha
    is_lossy: bool = False

    @staticmethod
    def plain(size: tuple[int, int], load: Callable[[], Pixels], bands: int, white: int, orientation: int) -> "Page":
        """Grey or RGB, with or without alpha."""
        alpha: Literal["straight"] | None = None if bands % 2 else "straight"
        return Page(size, load, bands, 1 if bands < 3 else 3, white, 1 if white == 255 else 2, alpha, orientation)


def memory_for(size: tuple[int, int], pixel_bytes: int = 1) -> AbstractContextManager[object]:
    """Refuses an image that is too large. Large ones are decoded one at a time."""
    needed = size[0] * size[1] * max(pixel_bytes, MAX_BYTES // MAX_PIXELS)
    if needed > MAX_BYTES:
        raise Image.DecompressionBombError
    return _large_page if needed > _LARGE else nullcontext()


def as_array(image: Image.Image) -> Array:
    """Rows, columns and bands, for a mode with a byte in each band."""
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)


def valid_orientation(tag: Any) -> int:
    return int(tag) if tag in range(1, 9) else 1


def oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation > 4 else size


def oriented(pixels: Pixels, orientation: int) -> Pixels:
    if orientation == 1:
        return pixels
    if isinstance(pixels, Image.Image):
        return pixels.transpose(_TRANSPOSES[orientation])
    upright = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return upright[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]

"""Whether a predicted map is a picture, and how masks and pictures are written so as to keep all their bits."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from convgen.data.readers.images.files import as_image, as_pixels
from convgen.data.readers.images.transform import MODES
from convgen.data.reshaping import OUTLIERS, OVERSHOOT
from convgen.data.schema import Schema
from convgen.data.suffixes import IMAGE_SUFFIXES
from convgen.errors import Error, reported_as
from convgen.runtime.engine import Array

_UINT16_MAX = 65535
_SOFTWARE = "convgen predict"  # written into a file's header, so that a later call can skip its own outputs
_HEADER_BYTES = 512
_PNG_EFFORT = 1  # the default takes four times as long, for files a fifth smaller
_TIFF = (".tif", ".tiff")


@dataclass(frozen=True)
class PixelScale:
    black: float  # in the model's outputs
    white: float
    file_white: int
    is_assumed: bool = False  # the training data did not say what the outputs mean

    def pixels(self, values: Array) -> Array:
        return as_pixels(values, self.black, self.white, self.file_white)

    def fits(self, values: Array) -> bool:
        """False if a picture would clip the values, or round them all to black."""
        span = self.white - self.black
        outside = (values < self.black - OVERSHOOT * span) | (values > self.white + OVERSHOOT * span)
        return bool(outside.mean() <= OUTLIERS and values.max() > self.black + 2 * span / self.file_white)


def pixel_scale(
    schema: Schema, shape: tuple[int, ...], input_white: float | None, file_white: float, has_weights: bool
) -> PixelScale | None:
    """The scale for outputs of `shape`, or None if they are saved as an array.

    Where the training targets do not settle it, it follows the input: `input_white` is what the model gets for a white
    pixel, if files are scaled, and `file_white` is white in the input's file, or 0 for floats.
    """
    kind, is_bounded = schema.kind, schema.pixel_range != Schema.pixel_range
    if len(shape) != 3 or kind == "values" or shape[0] not in (MODES if kind in ("image", "input") else (1, 3)):
        return None
    if schema.image.target_white:
        white = file_white = schema.image.target_white
    elif is_bounded and schema.target_range and schema.target_range != schema.pixel_range:
        white = file_white = 0 if schema.target_range[0] else schema.target_range[1]
    elif kind == "image" or (is_bounded and file_white <= 255):
        white = file_white = 255
    else:
        white = input_white or file_white
    if not 1 < file_white <= _UINT16_MAX:
        return None
    if is_bounded:
        return PixelScale(*schema.pixel_range, max(round(file_white), 255))
    is_assumed = has_weights and kind is None and schema.version > 1
    return PixelScale(0, white, max(round(file_white), 255), is_assumed)


def suffixes_for(result: Array) -> tuple[str, ...]:
    """The formats that can hold a mask (HxW) or a picture (CxHxW), best first."""
    if result.dtype != np.uint8:
        return _TIFF if _is_deep_colour(result) else (".png", *_TIFF)
    return (".png", *_TIFF, ".bmp") if result.ndim == 2 else (".png", *IMAGE_SUFFIXES)


def _is_deep_colour(result: Array) -> bool:
    """Pillow has no mode for 16-bit colour."""
    return result.dtype != np.uint8 and result.ndim == 3 and len(result) > 1


def write_image(result: Array, schema: Schema, path: Path, name: Path) -> None:
    """Writes to `path`, which may be a temporary file. The suffix of the final `name` picks the format."""
    suffix, suffixes = name.suffix.lower(), suffixes_for(result)
    if suffix not in suffixes:
        what = "a mask's class numbers" if result.ndim == 2 else "16 bits"
        raise Error(f"{name} would not keep {what}. End its name in {suffixes[0]}")
    with reported_as(f"cannot write {name}", ValueError, KeyError):
        if _is_deep_colour(result):
            import tifffile

            colours, pixels = "rgb" if len(result) > 2 else "minisblack", np.moveaxis(result, 0, -1)
            tifffile.imwrite(path, pixels, photometric=colours, planarconfig="contig", software=_SOFTWARE)
            return
        header = PngInfo()
        if schema.version > 1:
            header.add_text("Software", _SOFTWARE)
        kind = Image.registered_extensions()[suffix] if suffix != ".png" else "PNG"
        as_image(result, schema).save(path, kind, compress_level=_PNG_EFFORT, quality=95, pnginfo=header)


def is_predicted(path: str) -> bool:
    if path.endswith((".png", ".tif")) and Path(path).is_file():
        with suppress(OSError), Path(path).open("rb") as file:  # an unreadable file is reported later
            return _SOFTWARE.encode() in file.read(_HEADER_BYTES)
    return False

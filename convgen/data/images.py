"""Single images: from a file to what a viewer shows, in the model's shape, and from an output back to a file."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from convgen.data.framing import MODES, Framing
from convgen.data.listing import is_image
from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.runtime.engine import Array

__all__ = ["MODES", "as_image", "image_size", "is_image", "opened", "read_images", "write_image"]

# Pillow warns of odd metadata and of large photos, and reads them well.
warnings.filterwarnings("ignore", module=r"PIL\.")

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_SPARE_DETAIL = 2  # a shortcut may shrink a photo to this many times its final size


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """Whatever goes wrong with the image inside this block is an error that names it."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        kinds = ", ".join(_FORMATS)
        raise Error(f"{path} is damaged, or not an image of a known kind ({kinds}). Replace or remove it") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise Error(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


def read_images(paths: Sequence[str], framing: Framing) -> tuple[Array, Array]:
    """The images as bytes, and the width over the height of each as a viewer shows it."""
    channels, rows, columns = framing.shape
    pixels, aspects = np.empty((len(paths), channels, rows, columns), np.uint8), np.empty(len(paths), np.float32)
    for number, path in enumerate(paths):
        with opened(path) as image:
            aspects[number], framed = _framed(image, framing)
            pixels[number] = np.frombuffer(framed.tobytes(), np.uint8).reshape(rows, columns, -1).transpose(2, 0, 1)
    return pixels, aspects


def image_size(path: str | Path) -> tuple[int, int]:
    """The height and the width that a viewer shows."""
    with opened(str(path)) as image:
        return (image.width, image.height) if _lies_on_its_side(image) else (image.height, image.width)


def _lies_on_its_side(image: Image.Image) -> bool:
    """Pillow itself turns a TIFF."""
    return image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _framed(image: Image.Image, framing: Framing) -> tuple[float, Image.Image]:
    channels, rows, columns = framing.shape
    aspect = image.width / image.height
    least = _SPARE_DETAIL * max(rows, columns)
    if not framing.mask and min(image.size) >= 2 * least:
        image.draft(None, (least, least))
    was_wide = image.width > image.height
    ImageOps.exif_transpose(image, in_place=True)
    if was_wide != (image.width > image.height):
        aspect = 1 / aspect
    image = _indices(image, channels) if framing.mask else _as_seen(image, MODES[channels])
    box = framing.box(*image.size)
    if image.size != (columns, rows) or box != (0, 0, columns, rows):
        method = Image.Resampling.NEAREST if framing.mask else Image.Resampling.BILINEAR
        image = image.resize((columns, rows), method, box)
    return aspect, image


def _as_seen(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.asarray(image, np.float32)
        if image.mode == "F" and not 0 <= values.min() <= values.max() <= 1:
            raise ValueError("its pixels are real numbers outside 0 to 1. Save such data as .npy")
        image = Image.fromarray(_bytes(values if image.mode == "F" else values / 65535))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not mode.endswith("A"):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == mode else image.convert(mode)


def _indices(image: Image.Image, channels: int) -> Image.Image:
    """A mask's own numbers or, for three channels, its colours."""
    if channels == 3:
        return image.convert("RGB")
    values = np.asarray(image.convert("L") if image.mode in ("1", "LA") else image)
    if values.ndim == 3:
        if (values[..., :3] != values[..., :1]).any():
            raise ValueError("this mask has colours, but the first one has class numbers")
        values = values[..., 0]
    if values.dtype != np.uint8:
        values = np.where(values == 65535, 255, values)
        if (values != values.clip(0, 255).round()).any():
            raise ValueError("a mask's class numbers must be whole numbers from 0 to 255")
    return Image.fromarray(values.astype(np.uint8))


def _bytes(shares: Array) -> Array:
    return np.asarray(np.rint(np.nan_to_num(shares).clip(0, 1) * 255), np.uint8)


def as_image(array: Array, schema: Schema) -> Image.Image:
    """One sample's output as a picture or, where it scores classes, as a mask whose indices are the classes.

    Bytes with a channel axis, such as an input, are shown as they are. Whole numbers without one are a mask.
    """
    if array.ndim == 2 and array.dtype.kind in "biu":
        return _mask(array, schema)
    if array.ndim == 2:
        array = array[None]
    if array.ndim != 3:
        raise Error(f"values of shape {array.shape} make no image")
    if array.dtype != np.uint8:
        black, white = (0, 1) if schema.kind == "mask" else schema.pixel_range
        shares = (np.tanh(array / 2) + 1) / 2 if schema.logits else (array - black) / (white - black)
        if schema.kind == "mask" or len(array) not in (MODES if schema.kind else (1, 3)):
            return _mask(array.argmax(axis=0) if len(array) > 1 else shares[0] > 0.5, schema)
        array = _bytes(shares)
    if len(array) not in MODES:
        raise Error(f"{len(array)} channels make no image")
    return Image.fromarray(array[0] if len(array) == 1 else np.moveaxis(array, 0, -1))


def _mask(classes: Array, schema: Schema) -> Image.Image:
    if classes.max() > 255:
        return Image.fromarray(classes.astype(np.uint16))
    image = Image.fromarray(classes.astype(np.uint8))
    # The bits of a class's number, dealt out to red, green and blue from the top, give colours far apart.
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, count=9, bitorder="little")
    colours = (bits.reshape(256, 3, 3) * [[128], [64], [32]]).sum(axis=1)
    colours[: len(schema.palette)] = np.reshape(schema.palette, (-1, 3))
    image.putpalette(colours.astype(np.uint8).tobytes())
    return image


def write_image(path: Path, array: Array, schema: Schema) -> None:
    """Writes `as_image` in the format that the name tells. Only a lossless one, such as PNG, keeps a mask."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        as_image(array, schema).save(path)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error

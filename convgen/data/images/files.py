"""Single images: from a file to what a viewer shows, in the model's shape, and from an output back to a file."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from xxhash import xxh3_64

from convgen.data.images.faults import BadImages
from convgen.data.images.framing import MODES, Framing, Images, NotIndices
from convgen.data.schema import Colour, Schema
from convgen.runtime.engine import Array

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
        raise BadImages(f"{path} is damaged, or not an image of a known kind. Replace or remove it") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise BadImages(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


def read_images(paths: Sequence[str], framing: Framing) -> Images:
    pixels, aspects = np.zeros((len(paths), *framing.shape), np.uint8), np.ones(len(paths), np.float32)
    hashes, faults = np.zeros(len(paths), np.uint64), {}
    for number, path in enumerate(paths):
        try:
            aspects[number], pixels[number] = read_image(path, framing)
            hashes[number] = xxh3_64(Path(path).read_bytes()).intdigest()
        except BadImages as error:
            faults[number] = str(error)
    return Images(pixels, aspects, hashes, faults)


def read_image(path: str, framing: Framing) -> tuple[float, Array]:
    """Its width over its height as a viewer shows it, and its bytes."""
    with opened(path) as image:
        aspect, framed = _framed(image, framing)
        return aspect, framed.transpose(2, 0, 1)


def image_size(path: str | Path) -> tuple[int, int]:
    """The height and the width that a viewer shows."""
    with opened(str(path)) as image:
        return (image.width, image.height) if _lies_on_its_side(image) else (image.height, image.width)


def _lies_on_its_side(image: Image.Image) -> bool:
    """Pillow itself turns a TIFF."""
    return image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _framed(image: Image.Image, framing: Framing) -> tuple[float, Array]:
    channels, rows, columns = framing.shape
    aspect = image.width / image.height
    least = _SPARE_DETAIL * max(rows, columns)
    if not framing.mask and min(image.size) >= 2 * least:
        image.draft(None, (least, least))
    was_wide = image.width > image.height
    ImageOps.exif_transpose(image, in_place=True)
    if was_wide != (image.width > image.height):
        aspect = 1 / aspect
    image = _as_mask(image, framing) if framing.mask else _as_seen(image, MODES[channels])
    box, (columns, rows), margins = framing.placement(*image.size)
    if image.size != (columns, rows) or box != (0, 0, columns, rows):
        method = Image.Resampling.NEAREST if framing.mask else Image.Resampling.BILINEAR
        image = image.resize((columns, rows), method, box)
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(rows, columns, -1)
    if (rows, columns) != framing.shape[1:]:
        pixels = np.pad(pixels, (*margins, (0, 0)), "symmetric" if framing.reflect else "constant")
    return aspect, pixels


def _as_seen(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its pixels are numbers outside 0 to {white}. Save such data as .npy")
        image = Image.fromarray(as_bytes(values, (0, white)))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if not mode.endswith("A"):
            shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            if np.asarray(shown).min() == 255 and image.getbbox():  # drawn in white alone
                shown = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
            image = shown
    return image if image.mode == mode else image.convert(mode)


def _as_mask(image: Image.Image, framing: Framing) -> Image.Image:
    """Its own numbers or, for three channels, its colours."""
    if image.mode in ("LA", "RGBA") or (framing.shape[0] == 3 and image.has_transparency_data):
        image = _painted_part(image)
    if framing.shape[0] == 3:
        return image.convert("RGB")
    if image.mode == "P" and (own := palette_of(image)[: len(framing.palette)]) != framing.palette:
        used = np.flatnonzero(image.histogram()[: len(own)])
        if any(own[index] != framing.palette[index] for index in used):
            raise NotIndices
    values = np.asarray(image.convert("L") if image.mode == "1" else image)
    if values.ndim == 3:
        if (values != values[..., :1]).any():
            raise NotIndices
        values = values[..., 0]
    if values.dtype != np.uint8:
        values = np.where(values == 65535, 255, values)
        if (values != values.clip(0, 255).round()).any():
            raise ValueError("a mask's class numbers must be whole numbers from 0 to 255")
    return Image.fromarray(values.astype(np.uint8))


def _painted_part(mask: Image.Image) -> Image.Image:
    """What is transparent is the background, which is black. Black paint alone must then become white."""
    values = np.array(mask.convert("RGBA"))
    colours, clear = values[..., :3], values[..., 3] < 128
    colours[clear] = 0
    if clear.any() and not colours.any():
        colours[~clear] = 255
    return Image.fromarray(colours)


def palette_of(image: Image.Image) -> tuple[Colour, ...]:
    values = (image.getpalette() or []) if image.mode == "P" else []
    return tuple(zip(values[::3], values[1::3], values[2::3], strict=True))


def as_bytes(values: Array, pixel_range: tuple[float, float]) -> Array:
    """`pixel_range` has the values for black and for white."""
    black, white = pixel_range
    return np.asarray(np.rint(np.nan_to_num((values - black) / (white - black)).clip(0, 1) * 255), np.uint8)


def as_image(array: Array, schema: Schema) -> Image.Image:
    """Class numbers in rows and columns make a mask. With channels in front, bytes or targets make a picture."""
    if array.ndim == 2:
        return _mask(array, schema.palette)
    pixels = array if array.dtype == np.uint8 else as_bytes(array, schema.pixel_range)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))


def _mask(classes: Array, palette: tuple[Colour, ...]) -> Image.Image:
    if classes.max() > 255:
        return Image.fromarray(classes.astype(np.uint16))
    image = Image.fromarray(classes.astype(np.uint8))
    # The bits of a class's number, dealt out to red, green and blue from the top, give colours far apart.
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, count=9, bitorder="little")
    colours = (bits.reshape(256, 3, 3) * [[128], [64], [32]]).sum(axis=1)
    colours[: len(palette)] = np.reshape(palette, (-1, 3))
    image.putpalette(colours.astype(np.uint8).tobytes())
    return image

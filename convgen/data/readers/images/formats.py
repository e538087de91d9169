"""Finds the pages of an image file, with a decoder for each that keeps all its bits."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from typing import IO, Any, Literal, TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from convgen.data.readers.errors import BadImages, cause_of, import_extra
from convgen.runtime.engine import Array
from convgen.util.forking import fork_safe_lock

Pixels: TypeAlias = Image.Image | Array  # 8 bits in one of Pillow's modes; or rows, columns and bands of any type
_Decoder: TypeAlias = tuple[Callable[[], Array], int, int]  # with the bands and white, where Pillow would lose bits

MAX_BYTES = 2_000_000_000  # of one decoded page
MAX_PIXELS = 500_000_000
_SMALL_FILE = 1 << 16  # bytes
_LARGE = 200_000_000  # bytes
# Pillow's names for the EXIF orientations 2 to 8.
_TRANSPOSES = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")

_large_page = fork_safe_lock()
# Pillow warns of odd metadata and of large photos, and reads them well.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Pillow refuses twice its own limit, which is less than a phone's photo has, and only takes a global one.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
# malloc gives blocks of this size back at once. It would keep smaller ones, a large image's worth for each thread.
Image.core.set_block_size(1 << 26)  # type: ignore[attr-defined]

# Pillow knows more, but some of its readers start other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
open_with_pillow: Callable[[IO[bytes] | str], Any] = partial(Image.open, formats=FORMATS)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_REDUCED_FROM = 2_000_000  # pixels: a smaller JPEG gives exactly what its copy in a PNG gives
_HEADER_BYTES = 1 << 16  # within which a file states its depth


@dataclass(slots=True)
class Page:
    """One image in a file, before it is decoded."""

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
    def plain(size: tuple[int, int], load: Callable[[], Pixels], bands: int, white: int, is_lossy: bool) -> "Page":
        """Grey or RGB, with or without alpha."""
        colours, band_bytes = 1 if bands < 3 else 3, 1 if white == 255 else 2
        return Page(size, load, bands, colours, white, band_bytes, None if bands % 2 else "straight", is_lossy=is_lossy)

    def turned(self, orientation: int) -> "Page":
        """The page turned by an EXIF orientation, unless it has one of its own."""
        if orientation == 1 or self.orientation != 1:
            return self
        size = oriented_size(self.size, orientation)
        return replace(self, size=size, load=lambda: oriented(self.load(), orientation), orientation=orientation)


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
        return pixels.transpose(Image.Transpose[_TRANSPOSES[orientation - 2]])
    upright = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return upright[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


@contextmanager
def opened_image(path: str) -> Iterator[IO[bytes]]:
    """Whatever goes wrong with the image inside this block is an error that names it. Decoders raise all kinds."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (faster)
            yield _in_memory_if_small(file)
    except UnidentifiedImageError:
        raise BadImages(f"{path} is damaged, or not an image of a known kind. Replace or remove it") from None
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS // 10**6} megapixels, or {MAX_BYTES // 10**9} GB once decoded"
        raise BadImages(f"{path} is too large: the limit is {limit}. Cut it into tiles") from None
    except Exception as error:
        raise BadImages(f"cannot read the image {path}: {cause_of(error)}") from None


def _in_memory_if_small(file: IO[bytes]) -> IO[bytes]:
    """Each of a decoder's many seeks would be a system call."""
    if len(start := file.read(_SMALL_FILE)) == _SMALL_FILE:
        file.seek(0)
        return file
    (whole := BytesIO(start)).name = file.name
    return whole


def pages_in(file: IO[bytes], channels: int | None, least_side: int = 0) -> list[Page]:
    """`channels` is how many the model has. A large JPEG may be decoded at a smaller size, down to `least_side`."""
    start = _bytes_at(file, 0, 64)
    file.seek(0)
    if start.startswith(_TIFF_STARTS):
        from convgen.data.readers.images.tiff import tiff_pages

        return tiff_pages(file, channels)
    if start[4:8] == b"ftyp" and b"avif" not in start and b"avis" not in start:
        return _heif_pages(file)
    return _pillow_pages(file, least_side)


def orientation_of(image: Image.Image) -> int:
    try:
        return valid_orientation(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # a viewer shows the image in spite of damaged metadata
        return 1


def loaded(image: Image.Image) -> Pixels:
    image.load()
    return np.asarray(image)[..., None] if image.mode.startswith(("I", "F")) else image


def _pillow_pages(file: IO[bytes], least_side: int) -> list[Page]:
    image = open_with_pillow(file)
    size, frames, is_grey = image.size, _frames(image), Image.getmodebase(image.mode) == "L"
    decoder = _DECODERS[image.format](image, file) if image.format in _DECODERS else None
    if decoder and len(frames) > 1:
        raise ValueError("it has several frames of more than 8 bits. Save them as the pages of a TIFF")
    if least_side and len(frames) == 1 and min(size) >= 2 * least_side and size[0] * size[1] > _REDUCED_FROM:
        image.draft(None, (least_side, least_side))
    orientation = _png_orientation(image, file) if image.format == "PNG" else orientation_of(image)
    if decoder:
        decode, bands, white = decoder
    elif image.mode.startswith(("I", "F")):
        bands, white = 1, 0 if image.mode == "F" else 65535
    else:
        bands, white = (1 if is_grey else 3) + image.has_transparency_data, 255

    def load(frame: int) -> Pixels:
        if decoder:
            return decode().reshape(size[1], size[0], -1)
        image.seek(frame)
        pixels = loaded(image.copy() if len(frames) > 1 else image)
        return np.asarray(pixels, np.uint16) if white == 65535 else pixels

    is_lossy = image.format in ("JPEG", "MPO")
    return [Page.plain(size, partial(load, frame), bands, white, is_lossy).turned(orientation) for frame in frames]


def _frames(image: Any) -> list[int]:
    """A camera's MPO file may hold further views, but mostly holds previews and gain maps."""
    if image.format != "MPO":
        return [*range(getattr(image, "n_frames", 1))]
    kinds = [entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]]
    return [number for number, kind in enumerate(kinds) if not number or kind.startswith("Multi-Frame")]


def _png_orientation(image: Any, file: IO[bytes]) -> int:
    """Metadata may follow the pixels, and Pillow decodes them to get there. Few files have any."""
    place = 8
    while len(header := _bytes_at(file, place, 8)) == 8:
        if header[4:] in (b"eXIf", b"iTXt", b"zTXt") or (header[4:] == b"tEXt" and file.read(3) in (b"Raw", b"XML")):
            with memory_for(image.size):
                return orientation_of(open_with_pillow(file))
        place += 12 + int.from_bytes(header[:4])
    return 1


def _png_decoder(image: Any, file: IO[bytes]) -> _Decoder | None:
    """Pillow keeps the high bytes of 16-bit colours. Told that they are little-endian, it keeps the low ones."""
    mode = image.tile[0].args
    if mode not in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return None

    def bytes_as(raw_mode: str) -> Array:
        again = open_with_pillow(file)
        again.tile = [tile._replace(args=raw_mode) for tile in again.tile]
        return as_array(again)

    def decode() -> Array:
        if mode == "LA;16B":
            return bytes_as("RGBA").view(">u2")
        values = bytes_as(mode).astype(np.uint16)
        values <<= 8
        values |= bytes_as(mode[:-1] + "L")
        return values

    return decode, mode.index(";"), 65535


def _pnm_decoder(image: Any, file: IO[bytes]) -> _Decoder | None:
    """Pillow scales the numbers by the largest that the header allows."""
    codec, _, offset, arguments = image.tile[0]
    if codec == "raw" or image.mode == "1" or (white := arguments[-1]) == 255:
        return None
    bands = len(image.getbands())
    count, dtype = image.width * image.height * bands, np.dtype(">u2" if white > 255 else "u1")

    def decode() -> Array:
        content = _bytes_at(file, offset)
        if codec == "ppm_plain":
            return np.array(re.sub(rb"#.*", b"", content).split()[:count]).astype(dtype)
        return np.frombuffer(content, dtype, count)

    return decode, bands, white


def _jpeg2000_decoder(image: Any, file: IO[bytes]) -> _Decoder | None:
    header = _bytes_at(file, 0, _HEADER_BYTES)
    depth = header[header.index(b"\xff\x4f\xff\x51") + 42]  # of the first band, in the SIZ segment
    bits, is_signed = (depth & 127) + 1, depth > 127
    if not is_signed and (bits <= 8 or (bits == 16 and len(image.getbands()) == 1)):
        return None
    return _imagecodecs_decoder("jpeg2k", image, file, 0 if is_signed else 2**bits - 1)


def _avif_decoder(image: Any, file: IO[bytes]) -> _Decoder | None:
    header = _bytes_at(file, 0, _HEADER_BYTES)
    flags = header[header.index(b"av1C") + 6]
    is_deep, has_12_bits = flags & 0x40, flags & 0x20
    return _imagecodecs_decoder("avif", image, file, 4095 if has_12_bits else 1023) if is_deep else None


def _imagecodecs_decoder(codec: str, image: Any, file: IO[bytes], white: int) -> _Decoder:
    decode = getattr(import_extra("imagecodecs", "images", f"{image.format} of more than 8 bits"), f"{codec}_decode")
    return lambda: decode(_bytes_at(file, 0)), len(image.getbands()), white


_DECODERS = {"PNG": _png_decoder, "PPM": _pnm_decoder, "JPEG2000": _jpeg2000_decoder, "AVIF": _avif_decoder}


def _heif_pages(file: IO[bytes]) -> list[Page]:
    """The library orients the pixels, and widens 10 and 12 bits to 16."""
    heif = import_extra("pillow_heif", "images", "HEIC")

    def page_of(image: Any) -> Page:
        bands, is_deep = Image.getmodebands(image.mode.partition(";")[0]), ";16" in image.mode
        orientation = valid_orientation(heif.set_orientation(dict(image.info)))
        shape, white = (image.size[1], image.size[0], bands), 65535 if is_deep else 255
        page = Page.plain(image.size, lambda: np.array(image).reshape(shape), bands, white, is_lossy=False)
        alpha = "premultiplied" if page.alpha and image.premultiplied_alpha else page.alpha
        return replace(page, alpha=alpha, orientation=orientation)

    return [*map(page_of, heif.open_heif(file, convert_hdr_to_8bit=False))]


def _bytes_at(file: IO[bytes], start: int, length: int = -1) -> bytes:
    file.seek(start)
    return file.read(length)

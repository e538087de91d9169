"""The values in one mask file, and what they look like at its full size."""

import numpy as np
from PIL import Image

from convgen.data.readers.images.conversion import resized
from convgen.data.readers.images.decoded import GREY, PageInfo, packed
from convgen.data.readers.images.formats import Page, Pixels, as_array
from convgen.data.readers.images.transform import ImageTransform
from convgen.runtime.engine import Array

_MAX_COLOURS = 4096
_LARGEST = 1 << 24  # float32 holds whole numbers up to here
_JPEG_TINT = 16  # the most that compression sets a grey's red, green and blue apart
_MANY_GREYS = 16
_REACH = 8  # pixels: how far blur and JPEG's ringing spread from an edge
_STRAY_PIXELS = 4
_NO_MASK = "If it holds values to learn, write `image targets=images`"


def read_mask(pixels: Pixels, page: Page, info: PageInfo, transform: ImageTransform) -> tuple[Array, Array, PageInfo]:
    """Its resized greys, indices or packed colours, its rows of `Images.levels`, and the completed info."""
    if isinstance(pixels, Image.Image) and pixels.mode == "P":
        values, palette = np.asarray(pixels), _palette(pixels)
        found = np.flatnonzero(pixels.histogram())
        colours, info = palette[found], info._replace(has_palette=True)
        greys = None if (colours % GREY).any() else (palette // GREY).astype(np.uint8)[values]
    else:
        values, is_colour = _plain_values(pixels, page)
        found, greys = _distinct(values), None if is_colour else values
        if is_colour and len(found) > _MAX_COLOURS:
            raise ValueError(f"it has {len(found):,} colours, but a mask has one for each class. {_NO_MASK}")
        colours = found if is_colour else np.where((found >= 0) & (found <= 255), found * GREY, -1)
    if greys is not None:
        info = info._replace(peak=float(greys.max()))
        if transform.role == "two-class masks" and len(found) > 1 + (not page.is_lossy and greys.min() == 0):
            peak = float(np.median(greys[greys > info.peak / 2])) if page.is_lossy else info.peak
            info = info._replace(peak=peak, has_greys=_has_greys(greys, peak, len(found), page.is_lossy))
    small = resized(values[..., None], transform)
    kept = {*_distinct(small[0]).tolist()}
    is_kept = [value in kept for value in found.tolist()]
    return small, np.stack([found, colours, is_kept], axis=1).astype(np.int32), info


def target_info(pixels: Pixels, page: Page, info: PageInfo) -> PageInfo:
    """What tells a mask from a target image."""
    if isinstance(pixels, Image.Image):
        if pixels.mode == "RGB" and np.ptp(pixels.getpixel((pixels.width // 2, pixels.height // 2)) or 0):
            return info  # one look settles it for most photos
        if pixels.mode == "P":
            used = _palette(pixels)[np.flatnonzero(pixels.histogram())]
            info = info._replace(has_palette=bool((used % GREY).any()))
        pixels = as_array(pixels if info.has_palette or pixels.mode in ("L", "RGB") else pixels.convert("RGB"))
    if info.is_float or pixels.min() < 0 or (pixels[..., 1:] != pixels[..., :1]).any():
        return info
    is_hard = bool(((pixels[..., 0] == 0) | (pixels[..., 0] == page.white)).all())
    return info._replace(peak=float(pixels.max()), is_black_and_white=is_hard)


def _palette(image: Image.Image) -> Array:
    """Each index's packed colour. A transparent one is the background, which is black."""
    strip = image.crop((0, 0, 256, 1))
    strip.putdata(range(256))
    colours = as_array(strip.convert("RGBA"))[0]
    return np.where(colours[:, 3] > 0, packed(colours), 0)


def _plain_values(pixels: Pixels, page: Page) -> tuple[Array, bool]:
    """Greys, or packed colours, and which of the two they are."""
    has_alpha = bool(page.alpha)
    if isinstance(pixels, Image.Image):
        is_grey = pixels.mode in ("1", "L")
        has_alpha = pixels.has_transparency_data and not is_grey
        pixels = as_array(pixels.convert("L" if is_grey else "RGBA" if has_alpha else "RGB"))
    elif pixels.shape[2] - has_alpha not in (1, 3) or pixels.shape[2] - has_alpha != page.colours:
        raise ValueError(f"it has {pixels.shape[2]} bands, but a mask has one, or colours. {_NO_MASK}")
    if has_alpha:
        pixels = _painted_area(pixels[..., :-1], pixels[..., -1])
    if pixels.shape[2] == 3 and (pixels[..., 1:] != pixels[..., :1]).any():
        if page.is_lossy and np.ptp(pixels, axis=2).max() <= _JPEG_TINT:
            return pixels[..., 1], False
        if pixels.dtype != np.uint8 and (page.white != 65535 or (pixels % 257).any()):
            raise ValueError(f"its colours have more than 8 bits. {_NO_MASK}")
        return packed(pixels if pixels.dtype == np.uint8 else pixels // 257).astype(np.float32), True
    values = pixels[..., 0]
    if values.dtype == np.uint8:
        return values, False
    if (values.dtype.kind == "f" and (values != values.round()).any()) or not np.abs(values).max() <= _LARGEST:
        raise ValueError(f"a mask's values must be whole numbers up to {_LARGEST:,}. {_NO_MASK}")
    return values.astype(np.uint8 if 0 <= values.min() <= values.max() <= 255 else np.float32), False


def _painted_area(colours: Array, alpha: Array) -> Array:
    """What is transparent is the background, which is black. Black paint alone must then become white."""
    most = float(alpha.max())
    if alpha.min() == most and (most or (colours != colours[0, 0]).any()):
        return colours
    is_painted = alpha > most / 2
    if (opacities := len(_distinct(alpha))) > 2 and _has_greys(alpha, most, opacities, is_lossy=False):
        raise ValueError("it is painted with several opacities, so its background is unclear. Save it without alpha")
    is_black = is_painted & ~colours.any(axis=2)
    if not is_black.any():
        return np.where(is_painted[..., None], colours, 0)
    if (is_black != is_painted).any():
        raise ValueError("it has both transparent and black parts, which may be two classes. Save it without alpha")
    return is_painted[..., None] * np.uint8(255)


def _distinct(values: Array) -> Array:
    flat = values.reshape(-1)
    return np.unique(np.append(flat[:-1][flat[1:] != flat[:-1]], flat[-1])).astype(np.int64)  # a mask is mostly runs


def _has_greys(greys: Array, peak: float, count: int, is_lossy: bool) -> bool:
    """Whether there is more than black, objects of `peak` and their soft edges. `count` is that of distinct greys."""
    noise = peak / 16 if is_lossy else peak / 32 if count > _MANY_GREYS else 0
    is_between = (greys > noise) & (greys < 0.85 * peak)
    if greys.min() < 0 or np.mean(is_between & (greys > peak / 8)) > 1 / 3:
        return True
    is_bright = greys > peak / 2
    strays = np.count_nonzero(is_between & ~_near(is_bright))
    if strays > _STRAY_PIXELS:
        return True
    # An edge is a slope, and an object is level. Compression leaves it only nearly so, and calls for a wider window.
    side, tolerance = (4, peak / 12) if is_lossy else (2, 0)
    rows, columns = np.nonzero(is_between[: 1 - side, : 1 - side])
    offsets = np.ndindex(side, side)
    windows = np.stack([greys[rows + down, columns + across] for down, across in offsets]).astype(np.float32)
    level = windows[0, (np.ptp(windows, axis=0) <= tolerance) & (windows.min(axis=0) > noise)]
    if is_lossy:
        return bool(level.size)
    values, counts = np.unique(greys[is_between], return_counts=True)
    level_values, level_counts = np.unique(level, return_counts=True)
    return bool((4 * level_counts >= counts[np.searchsorted(values, level_values)]).any())


def _near(marks: Array) -> Array:
    """The pixels in a block with a mark, or in the blocks around one."""
    rows, columns = marks.shape
    whole = np.pad(marks, ((_REACH, _REACH + -rows % _REACH), (_REACH, _REACH + -columns % _REACH)))
    blocks = whole.reshape(len(whole) // _REACH, _REACH, -1, _REACH).max(axis=1).max(axis=2)
    around = np.lib.stride_tricks.sliding_window_view(blocks, (3, 3)).any(axis=(2, 3))
    return np.repeat(np.repeat(around, _REACH, axis=0), _REACH, axis=1)[:rows, :columns]

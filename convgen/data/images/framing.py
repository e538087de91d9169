"""Which part of an image a model sees, and at what size."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from convgen.data.needs import Needs, sizes
from convgen.data.schema import Colour, Resize
from convgen.errors import Error
from convgen.runtime.engine import Array

Box: TypeAlias = tuple[float, float, float, float]
Margins: TypeAlias = tuple[int, int]

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels
_LEAST_KEPT = 0.66  # of an image, for `resize auto` to crop it: 4:3 and 3:2 photos are cropped to a square


class NotIndices(Exception):
    """A mask has colours of its own, so its pixels' numbers do not mean what those of the others do."""


class Images(NamedTuple):
    pixels: Array
    aspects: Array  # each file's width over its height
    hashes: Array  # of each file's bytes
    faults: dict[int, str]  # by the numbers of those that could not be read


@dataclass(frozen=True)
class Framing:
    """How files become arrays of `shape`. Cropping keeps the largest centred part with the proportions of `window`."""

    shape: tuple[int, ...]  # channels, rows, columns
    resize: Resize
    window: tuple[int, ...]  # rows and columns of the model's input, so that a target shows what its input shows
    mask: bool = False
    palette: tuple[Colour, ...] = ()  # what masks' indices stand for
    reflect: bool = False  # whether padding mirrors the image, or is black

    @staticmethod
    def of_inputs(needs: Needs, origin: object) -> "Framing":
        if not fits_images(needs.input_shape):
            raise Error(
                f"{origin} holds images, but the model's input is {sizes(needs.input_shape)}. "
                "Images need an input such as 3x64x64, or 1x64x64 for grey; `flatten` may follow it"
            )
        reflect = needs.gives_map or needs.may_copy_input or needs.schema.kind in ("mask", "image", "input")
        return Framing(needs.input_shape, needs.resize, needs.input_shape[1:], reflect=reflect)

    def box(self, width: int, height: int) -> Box:
        """The left, top, right and bottom of what the model sees, in the image's pixels. Padding lies outside it."""
        rows, columns = self.window
        if self.resize == "stretch":
            return 0, 0, width, height
        ratio = (width * rows) / (height * columns)
        if self.resize == "pad" or (self.resize == "auto" and min(ratio, 1 / ratio) < _LEAST_KEPT):
            pixel = max(width / columns, height / rows)
            spares = columns - width / pixel, rows - height / pixel
            left, top = (-((spare + 1e-6) // 2) * pixel for spare in spares)
            return left, top, left + columns * pixel, top + rows * pixel
        kept_width, kept_height = min(width, height * columns / rows), min(height, width * rows / columns)
        # By whole pixels of the input, so that a plain crop stays sharp and a larger target is cut alike.
        pixel = kept_width / columns
        left, top = ((spare / pixel + 1e-6) // 2 * pixel for spare in (width - kept_width, height - kept_height))
        return left, top, min(left + kept_width, width), min(top + kept_height, height)

    def placement(self, width: int, height: int) -> tuple[Box, tuple[int, int], tuple[Margins, Margins]]:
        """The part of the image that is used, its new width and height, and the padding of rows and columns."""
        (left, top, right, bottom), (_, rows, columns) = self.box(width, height), self.shape
        across, down = _margins(left, right, width, columns), _margins(top, bottom, height, rows)
        inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        return inside, (columns - sum(across), rows - sum(down)), (down, across)


def _margins(start: float, end: float, length: int, count: int) -> Margins:
    """How many of `count` pixels from `start` to `end` lie before and after an image. It keeps at least one."""
    pixel = (end - start) / count
    before = min(max(0, round(-start / pixel)), count - 1)
    return before, min(max(0, round((end - length) / pixel)), count - 1 - before)


def fits_images(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in MODES

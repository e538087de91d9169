"""The colours of masks. A packed colour is one number for red, green and blue."""

import numpy as np

from convgen.data.schema import Colour
from convgen.runtime.engine import Array

GREY = 0x010101  # times a grey, its packed colour


def packed(colours: object) -> Array:
    """Red, green and blue lie along the last axis."""
    red, green, blue = np.moveaxis(np.asarray(colours, np.int32)[..., :3], -1, 0)
    numbers: Array = red << 16 | green << 8 | blue
    return numbers


def unpacked(colours: Array) -> tuple[Colour, ...]:
    return tuple((each >> 16, each >> 8 & 255, each & 255) for each in colours.tolist())


def default_palette() -> Array:
    """VOC's: the bits of a class's number, dealt out to red, green and blue from the top, give colours far apart."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, count=9, bitorder="little")
    return np.asarray((bits.reshape(256, 3, 3) * [[128], [64], [32]]).sum(axis=1), np.uint8)

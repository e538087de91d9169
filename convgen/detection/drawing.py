"""Draws boxes on an image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from convgen.runtime.engine import Array

COLOURS = ("#e6194b", "#0a7dff", "#00a843", "#f57c00", "#911eb4", "#008b8b", "#d81bb0", "#8a5a20", "#5c7c00", "#000075")


class Mark(NamedTuple):
    edges: Sequence[float]
    colour: str
    text: str = ""


def as_rgb(pixels: Array) -> Image.Image:
    """The first three channels, or the first alone. Any but bytes are scaled to their own range."""
    channels = pixels[: 3 if len(pixels) >= 3 else 1]
    if channels.dtype != np.uint8:
        channels = ((channels - channels.min()) * (255 / (float(np.ptp(channels)) or 1))).astype(np.uint8)
    return Image.fromarray(np.moveaxis(np.broadcast_to(channels, (3, *channels.shape[1:])), 0, -1))


def draw(image: Image.Image, marks: Sequence[Mark]) -> Image.Image:
    """In place. The first marks lie on top."""
    pen, width = ImageDraw.Draw(image), max(1, round(max(image.size) / 400))
    font = ImageFont.load_default(max(10, 6 * width))
    for (left, top, right, bottom), colour, text in reversed(marks):
        pen.rectangle((left, top, right, bottom), outline=colour, width=width)
        if text := " ".join(text.split()):
            _, _, across, down = font.getbbox(text)
            x, y = max(0, min(left, image.width - across - 2 * width)), max(0, top - down - width)
            pen.rectangle((x, y, x + across + 2 * width, y + down + width), fill=colour)
            pen.text((x + width, y), text, fill="white", font=font)
    return image

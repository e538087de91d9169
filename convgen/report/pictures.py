"""Samples, filters and feature maps as small pictures, each a data URL."""

from io import BytesIO
from math import ceil

import numpy as np
from matplotlib import colormaps
from PIL import Image

from convgen.data.readers.images.files import as_image
from convgen.data.schema import Schema
from convgen.report import theme
from convgen.runtime.engine import Array

_MAX_SIDE = 224  # pixels
_MAX_SIGNALS = 6
_MAX_POINTS = 2000


def image(array: Array, schema: Schema) -> str:
    """A mask, or a map in the targets' units."""
    is_deep = (schema.image.target_white or 0) > 255 or (schema.kind == "input" and schema.image.raw)
    if array.ndim == 3 and (len(array) > 4 or is_deep):  # 16-bit images seldom fill their range
        return sample(array)
    return _url(as_image(array, schema))


def sample(array: Array, *limits: Array) -> str:
    """Any 1-D or 2-D map. Unless it is uint8, it is scaled to the joint range of itself and `limits`."""
    if array.ndim == 2:
        return signals(array)
    channels = array[: 3 if len(array) >= 3 else 1]
    if array.dtype != np.uint8:
        channels = (255 * _normalized(channels, *limits)).round().astype(np.uint8)
    return image(channels, Schema())


def heatmap(array: Array, colours: str = "viridis", *limits: Array) -> str:
    return _url(Image.fromarray(colormaps[colours](_normalized(array, *limits), bytes=True)[..., :3]))


def signed(array: Array, largest: float) -> str:
    """Red for positive and blue for negative values. Three channels are drawn as RGB, with zero as mid-grey."""
    limits = np.array([-largest, largest])
    return sample(array, limits) if array.ndim == 3 else heatmap(array, "RdBu_r", limits)


def signals(channels: Array, targets: Array | None = None, is_wide: bool = False) -> str:
    """A line for each of the first channels, drawn over its target."""
    step = ceil(channels.shape[1] / _MAX_POINTS)
    width, height = (9, 0.85) if is_wide else (3.3, 1)
    with theme.new_figure(width, height, fitted=False) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xmargin=0)
        axes.set_axis_off()
        if targets is not None:
            axes.plot(targets[:_MAX_SIGNALS, ::step].T, color=theme.GREY, linewidth=1.4)
        axes.set_prop_cycle(color=[theme.BLUE, theme.ORANGE, theme.GREEN, theme.PURPLE, theme.RED])
        axes.plot(channels[:_MAX_SIGNALS, ::step].T, linewidth=0.8)
        return theme.as_svg(figure)


def _normalized(values: Array, *limits: Array) -> Array:
    values, *others = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (values, *limits))
    low, high = min(each.min() for each in (values, *others)), max(each.max() for each in (values, *others))
    return np.asarray((values - low) / (high - low or 1))


def _url(picture: Image.Image) -> str:
    if picture.mode.startswith("I"):  # a mask of more classes than a palette holds
        return heatmap(np.asarray(picture), "nipy_spectral", np.zeros(1))
    if max(picture.size) > 4 * min(picture.size):  # a strip: the page stretches it
        picture = picture.resize([min(side, 2 * _MAX_SIDE) for side in picture.size])
    else:
        picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    file = BytesIO()
    picture.save(file, "PNG")
    return theme.data_url("image/png", file.getvalue())

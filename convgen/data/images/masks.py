"""From the pixels of mask files to class numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from convgen.data.arrays import blocks
from convgen.data.images.decoding import Decoded, cached_images
from convgen.data.images.faults import BadImages
from convgen.data.images.framing import Framing, NotIndices
from convgen.data.names import listed
from convgen.data.needs import Needs
from convgen.data.schema import Colour, Schema
from convgen.data.storage import converted
from convgen.errors import Error
from convgen.progress import note
from convgen.runtime.engine import Array

_GREY = 0x010101
_MOST_EDGES = 1 / 3  # of such a mask's pixels
_PALETTES_SEEN = 8  # a mask that lacks a class may have a shorter one
_SOFT_LEVELS = 16  # a black and white mask with more than these was smoothed or compressed


def read_masks(source: Path, paths: Sequence[str], needs: Needs) -> tuple[Decoded, Schema]:
    """By their indices or greys where they all agree on those, and otherwise by their colours."""
    from convgen.data.images.files import opened, palette_of

    own: tuple[Colour, ...] = ()
    for path in paths[:: len(paths) // _PALETTES_SEEN + 1]:
        with suppress(BadImages), opened(path) as image:  # they are all named below
            own = max(own, palette_of(image)[: needs.classes], key=len)
    size = needs.output_shape[1:]
    framing = Framing((1, *size), needs.resize, needs.input_shape[1:], True, own and (needs.schema.palette or own))
    framing = replace(framing, reflect=True)
    try:
        masks = cached_images(source, paths, framing, "targets")
    except NotIndices:
        masks, own = cached_images(source, paths, replace(framing, shape=(3, *size), palette=()), "targets"), ()
    classes, schema = _classes(masks.pixels, paths, own, needs)
    return replace(masks, pixels=classes), schema


def _classes(pixels: Array, paths: Sequence[str], own: tuple[Colour, ...], needs: Needs) -> tuple[Array, Schema]:
    """Indices and greys are class numbers. Where they cannot be, each colour or grey is a class, darkest first."""
    colours, classes, known = _colours(pixels), needs.classes, needs.schema.palette
    if len(colours) == 1 and not needs.known:
        note(f"all pixels of all masks, such as {paths[0]}, are of one class, so there is nothing to learn")
    levels = colours // _GREY if not (colours % _GREY).any() else None
    if levels is not None and ((levels < classes) | (levels == needs.ignore)).all():
        indices = pixels if pixels.shape[1] == 1 else converted(pixels, lambda block: block[:, :1])
        return indices, Schema("mask", palette=known or own)
    if levels is not None and classes == 2 and levels[-1] > 127 and _are_soft(levels, paths[0]):
        some = next(blocks(pixels))
        if ((some > 31) & (some < 224)).mean() > _MOST_EDGES:
            raise Error(
                f"{paths[0]} is more grey than a mask of two classes. "
                "If the greys are values to learn, name their folder or column `targets`"
            )
        return converted(pixels, lambda block: (block[:, :1] > 127).view(np.uint8)), _schema([0, 255 * _GREY])
    palette = [red << 16 | green << 8 | blue for red, green, blue in known] or colours.tolist()
    if levels is None:
        fits = len(palette) <= min(classes, 256)
    else:  # 1 to 3, or 0, 1 and 255, are class numbers with a mistake
        fits = len(palette) == classes and not ((levels > 0) & (levels < classes)).any()
    if not fits or not np.isin(colours, palette).all():
        strange = np.setdiff1d(colours, palette[:classes] if levels is None else np.arange(classes) * _GREY)
        raise _misfit(pixels, paths, strange, levels, needs)
    order = np.argsort(palette, kind="stable").astype(np.uint8)
    ascending = np.sort(palette)
    return converted(pixels, lambda block: order[np.searchsorted(ascending, _packed(block))]), _schema(palette)


def _packed(block: Array) -> Array:
    """A number for each pixel's colour."""
    wide = block.astype(np.int32)
    packed: Array = wide * _GREY if block.shape[1] == 1 else wide[:, :1] << 16 | wide[:, 1:2] << 8 | wide[:, 2:]
    return packed


def _colours(pixels: Array) -> Array:
    found = np.empty(0, np.int32)
    for block in blocks(pixels):
        values = block.reshape(-1) if block.shape[1] == 1 else _packed(block).reshape(-1)
        changes = values[np.flatnonzero(values[1:] != values[:-1])]  # a mask is mostly runs
        found = np.union1d(found, np.append(changes, values[-1]))
        if len(found) > 256:
            break
    return found * _GREY if pixels.shape[1] == 1 else found


def _are_soft(levels: Array, first: str) -> bool:
    return len(levels) > _SOFT_LEVELS or levels.tolist() == [255] or first.lower().endswith((".jpg", ".jpeg"))


def _schema(colours: list[int]) -> Schema:
    return Schema("mask", palette=tuple((each >> 16, each >> 8 & 255, each & 255) for each in colours))


def _misfit(pixels: Array, paths: Sequence[str], strange: Array, levels: Array | None, needs: Needs) -> Error:
    if needs.ignore is not None:
        strange = strange[strange != needs.ignore * _GREY]
    found = zip(paths, (np.intersect1d(_colours(mask), strange) for mask in pixels[:, None]), strict=True)
    (path, colour), *others = ((path, int(wrong[0])) for path, wrong in found if wrong.size)
    if levels is None:
        return BadImages(
            f"the mask {path} has the colour #{colour:06x}, which is none of the model's {needs.classes} classes. "
            "Each colour is a class, so masks must have hard edges and no JPEG compression",
            *(f"{path} has #{colour:06x}" for path, colour in others),
        )
    counted = levels[levels != needs.ignore]
    hint = ""
    if counted[0] >= 1 and counted[-1] == needs.classes:
        hint = ". They look 1-based: subtract 1, or give the model one more output"
    elif len(strange) == 1 and needs.ignore is None:
        hint = f". To leave such pixels out, write `loss cross_entropy ignore={colour // _GREY}`"
    return BadImages(
        f"masks must hold class numbers from 0 to {needs.classes - 1}, but {path} has {colour // _GREY}. "
        f"Together they hold {listed([*map(str, levels)])}{hint}",
        *(f"{path} has {colour // _GREY}" for path, colour in others),
    )

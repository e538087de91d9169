"""Describes the inputs that exported C expects, from the schema that is stored with the weights."""

from collections.abc import Iterator, Sequence
from math import isqrt, prod
from textwrap import wrap

from convgen.backends.common.line_breaking import LINE, listed
from convgen.data.readers.images.transform import LEAST_KEPT
from convgen.data.schema import Schema, is_named
from convgen.exporters.c.text import string_literal

_MOST_LISTED = 100  # names in a comment
_CHANNELS = {1: "grey", 2: "grey and alpha", 3: "red, green and blue", 4: "red, green, blue and alpha"}


def input_names(schema: Schema, shape: tuple[int, ...]) -> tuple[str, ...]:
    """A table's column for each input. There are none where a column names images, or has many numbers in a cell."""
    return schema.feature_columns if len(schema.feature_columns) == prod(shape) else ()


def input_comment(schema: Schema, shape: tuple[int, ...]) -> list[str]:
    lines = [line for sentence in _sentences(schema, shape) for line in _wrapped(sentence)]
    names = input_names(schema, shape)
    if schema.window.stride and not names:
        return [*lines, names_comment("The log's columns, in the order of the channels", schema.feature_columns)]
    return [*lines, names_comment("The table's columns, in the order of the inputs", names)] if names else lines


def names_comment(title: str, names: Sequence[str]) -> str:
    """As string literals, which can neither end a comment nor continue it."""
    shown = [*map(string_literal, names[:_MOST_LISTED])]
    if len(names) > _MOST_LISTED:
        shown.append(f"and {len(names) - _MOST_LISTED:,} more")
    return listed(f"// {title}: ", shown, hanging="//   ")


def text_layout(schema: Schema, shape: tuple[int, ...]) -> dict[str, object]:
    """Which text files the example reads: only those whose numbers can be matched to the inputs in one way."""
    names, size = input_names(schema, shape), prod(shape)
    wanted = set(names)
    is_reordered = bool(schema.columns) and names != tuple(name for name in schema.columns if name in wanted)
    has_header = is_named(schema.columns) if schema.table.header is None else schema.table.header
    lengths = {1, shape[-1], prod(shape[1:])} if len(shape) > 1 else {1}
    if len(shape) > 1 and shape[0] > 1:
        lengths -= {shape[0], shape[0] * shape[-1]}  # a pixel or a row with its channels interleaved is as long
    return {
        "takes_header": bool(names) and (has_header or is_reordered),
        "needs_header": is_reordered,
        "line_lengths": sorted(lengths | {size}, reverse=True),
    }


def _wrapped(sentence: str) -> list[str]:
    return wrap(sentence, LINE, initial_indent="// ", subsequent_indent="// ")


def _sentences(schema: Schema, shape: tuple[int, ...]) -> Iterator[str]:
    if len(shape) > 1 and shape[0] > 1:
        parts = "pixels" if len(shape) > 2 else "readings"
        yield f"Each channel is whole before the next begins, so interleaved {parts} must be taken apart first."
        if schema.channel_axis == "last":
            yield "That holds although the training data had its channels last."
    image = schema.image
    if image.white:
        yield f"A pixel runs from 0 for black to {image.white:g} for white."
    elif image.raw:
        yield "Pixels keep the numbers that their file has."
    else:
        yield "Numbers are in the training data's own units, such as 0 to 255 for 8-bit images."
    yield "Do not normalise them: that is part of the network."
    if (image.white or image.raw or len(shape) == 3) and len(shape) < 4 and not input_names(schema, shape):
        yield from _image_sentences(schema, shape)


def _image_sentences(schema: Schema, input_shape: tuple[int, ...]) -> Iterator[str]:
    image, shape = schema.image, input_shape
    if len(shape) < 3:
        shape = (1, *(image.shape or ((isqrt(shape[0]),) * 2 if len(shape) == 1 else shape)))[-3:]
        if prod(shape) != prod(input_shape):
            return
        order = "[height][width][channels]" if schema.channel_axis == "last" else "[channels][height][width]"
        yield f"It holds an image with {shape[0]} channel{'s' * (shape[0] > 1)}, as {order}."
    if image.bands:
        yield f"The channels are an image's bands {', '.join(map(str, image.bands))}, counted from 0."
    elif image.pages == "stacked":
        yield "The channels are the bands of an image's pages, in order."
    elif shape[0] in _CHANNELS and not (shape[0] % 2 == 0 and image.transparency is False):
        yield f"From an image, the channels are {_CHANNELS[shape[0]]}."
    else:
        yield "The channels are an image's bands, in order."
    size = f"{shape[1]} rows of {shape[2]}"
    mirrors = image.padding == "reflect" if image.padding else schema.kind in ("mask", "image", "input")
    crop = f"cropped to its largest centred part of the right proportions, and scaled to {size}"
    pad = f"scaled to fit inside {size}, centred, and padded {'by mirroring it' if mirrors else 'with zeros'}"
    share = image.crop_share and schema.resize in ("crop", "stretch")
    resizing = {
        "crop": crop,
        "pad": pad,
        "stretch": f"stretched to {size}",
        "auto": f"{crop}, if that keeps {LEAST_KEPT:.0%} of it. Otherwise it is {pad}",
    }
    yield (
        f"An image is turned as its EXIF tag says. Then (`resize {schema.resize}`) it is {resizing[schema.resize]}. "
        + f"Only the central {image.crop_share} of each side is used. " * bool(share)
        + f"Scaling is {image.interpolation or 'bilinear'}, with antialiasing, as in Pillow."
    )

"""The `image` and `mask` lines: what the numbers in image files mean."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeAlias, TypeVar

from convgen.layers.arguments import LARGEST, ArgType, Natural, Positive, UserShape, either, integer, list_of
from convgen.layers.signature import Options

_Options = TypeVar("_Options", "ImageOptions", "MaskOptions")


def _colour(value: object) -> tuple[int, ...] | None:
    if isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value):
        return tuple(bytes.fromhex(value[1:]))
    return list_of(integer(0, 255), 3)(value)


Bands: TypeAlias = Annotated[tuple[int, ...], ArgType("band numbers from 0, such as [0, 1, 2]", list_of(integer(0)))]
Values: TypeAlias = Annotated[tuple[int, ...], ArgType("whole numbers, such as [0, 128]", list_of(integer(-LARGEST)))]
Colours: TypeAlias = Annotated[
    tuple[tuple[int, int, int], ...], ArgType("colours, such as [[0, 0, 0], [128, 0, 0]]", list_of(_colour))
]
Void: TypeAlias = Annotated[
    int | tuple[int, int, int], ArgType("a number, or a colour such as [0, 0, 0]", either(integer(-LARGEST), _colour))
]


@dataclass(frozen=True)
class ImageOptions(Options):
    """None leaves a field to be inferred."""

    white: Positive | None = None  # the value that the model gets for a white pixel
    raw: Literal["all", "deep"] | None = None  # which files keep their numbers: all, or those of more than 8 bits
    file_white: Positive | None = None  # the value that is white in input files of more than 8 bits
    bands: Bands | None = None  # those that the model gets
    transparency: bool | None = None  # whether the band after the grey or the colours is transparency, or data
    pages: Literal["samples", "stacked"] | None = None
    padding: Literal["zeros", "reflect"] | None = None
    shape: UserShape | None = None  # of the image that a flat input holds
    targets: Literal["masks", "images"] | None = None
    target_white: Positive | None = None  # as `white`, for target images


@dataclass(frozen=True)
class MaskOptions(Options):
    """One of the first four fields is the encoding. With none of them, it is inferred."""

    threshold: Natural | None = None  # values above it are class 1
    numbers: bool | None = None  # greys and palette indices are class numbers
    values: Values | None = None  # each class's grey or index
    colors: Colours | None = None  # each class's colour
    void: Void | None = None  # the value or colour of pixels that the loss ignores
    orientation: Literal["shown", "stored"] | None = None  # how a mask with no EXIF turn lies on a photo with one

    @property
    def has_encoding(self) -> bool:
        return self.threshold is not None or bool(self.numbers or self.values or self.colors)

    @property
    def ignore(self) -> int | None:
        """The label of void pixels, which the loss ignores unless it states another."""
        return None if self.void is None else 255


def combined(stated: _Options, known: _Options) -> _Options:
    """What the model file states comes before what was stored with the weights."""
    return replace(known, **{name: value for name, value in vars(stated).items() if value is not None})

"""Data augmentation, compiled into the training program so that it runs on any target.

Geometric transforms compose into one grid sample, which also applies to targets that are maps. Photometric ones follow,
and change only the input. This module handles 1-D and 2-D inputs only, and treats a 1-D signal as an image of one row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from math import log, radians, tan
from typing import Annotated, Literal, TypeAlias

from convgen.errors import Error
from convgen.graph.builder import Builder
from convgen.graph.expr import CHANNEL, Expr, Operand, clamp_max, exp, floor, select, sqrt
from convgen.graph.network import AUGMENTING, noise
from convgen.graph.primitives import GridSample, Over
from convgen.graph.tensor import Origin, Shape, Tensor
from convgen.layers.arguments import ArgType, Fraction, Margin, PerAxis, Size, StatementError, format_shape, number
from convgen.layers.context import graph_shape
from convgen.layers.signature import Call, Registry

AUGMENTATIONS = Registry()
_FIRST_STREAM = 2**20  # of random numbers; dropout layers use the streams below it
_MAX_PIXELS = 2**23  # up to here, float32 represents every pixel's centre exactly

Point: TypeAlias = tuple[Expr, Expr]  # (y, x) in input pixels, relative to the centre
Area: TypeAlias = Annotated[float, ArgType("a number above 0, up to 1", number(lambda value: 0 < value <= 1))]
Ratio: TypeAlias = Annotated[float, ArgType("a number from 1 to 100", number(lambda value: 1 <= value <= 100))]
Angle: TypeAlias = Annotated[float, ArgType("a number from 0 to 180", number(lambda value: 0 <= value <= 180))]


@dataclass
class Augmenter:
    """The `augment` lines for one input shape. A geometric transform maps an output point to its source point."""

    shape: tuple[int, ...]
    build: Builder = field(default_factory=lambda: Builder(Origin("augment")))
    geometric: list[Callable[[Expr, Expr], Point]] = field(default_factory=list)
    interpolates: bool = False
    keeps_targets: bool = False
    photometric: list[Callable[[Tensor, Tensor], Expr]] = field(default_factory=list)  # (sample, input mean)
    _streams: Iterator[int] = field(default_factory=lambda: count(_FIRST_STREAM))

    def height_width(self, name: str) -> tuple[int, int]:
        if len(self.shape) == 1:
            message = f"`{name}` needs an image or a signal, but the input is flat"
            raise StatementError(message, "give the input its shape, as in `input 1x28x28; flatten`")
        return graph_shape(self.shape).height, graph_shape(self.shape).width

    def per_axis(self, name: str, size: PerAxis, row: int) -> tuple[int, ...]:
        """A size as (y, x). `row` is the y value for a signal."""
        rank = len(self.shape) - 1
        sizes = (size,) * rank if isinstance(size, int) else size
        if len(sizes) != rank:
            message = f"`{name}` has {len(sizes)} sizes for an input of {format_shape(self.shape)}"
            raise StatementError(message, "give one number")
        return (row, *sizes)[-2:]

    def uniform(self, low: Operand, high: Operand) -> Expr:
        return noise(next(self._streams)) * (high - low) + low

    def per_sample(self, value: Expr, identity: float, role: str) -> Tensor:
        """A random parameter. Steps outside a training run get `identity`, which leaves the sample unchanged."""
        return self.build.map(select(AUGMENTING > 0, value, identity), role)

    def grid(self, shape: Shape) -> Point:
        """The centres of a map's pixels. They are laid out along the channel axis, which kernels vectorise."""
        if shape.pixels > _MAX_PIXELS:
            raise Error(f"`augment` transforms at most {_MAX_PIXELS:,} pixels, not {shape.pixels:,}. Use tiles")
        build, (height, width) = self.build, self.height_width("")
        pixel = build.map(CHANNEL, "pixel", Shape((), shape.pixels, batched=False))
        row = floor((pixel + 0.5) / shape.width)
        return (
            build.map((row - (shape.height - 1) / 2) * (height / shape.height), "row"),
            build.map((pixel - row * shape.width - (shape.width - 1) / 2) * (width / shape.width), "column"),
        )

    def warp(self, source: Tensor, interpolate: bool) -> Tensor:
        if not self.geometric:
            return source
        build, shape, (height, width) = self.build, source.shape, self.height_width("")
        y, x = self.grid(shape)
        for transform in reversed(self.geometric):
            y, x = transform(y, x)
        grid_shape = Shape((), shape.pixels)
        rows = build.map(y * (shape.height / height) + (shape.height - 1) / 2, "source_y", grid_shape)
        columns = build.map(x * (shape.width / width) + (shape.width - 1) / 2, "source_x", grid_shape)
        sample = GridSample(source, (rows, columns), interpolate and self.interpolates)
        return build.tensor(shape, sample, f"warped_{source.role}")


def augmenter_for(calls: Sequence[Call], shape: tuple[int, ...]) -> Augmenter:
    aug = Augmenter(shape)
    for call in calls:
        call(aug)
    return aug


def augmented(
    aug: Augmenter, inputs: Tensor, mean: Tensor, map_targets: Tensor | None, are_classes: bool
) -> dict[Tensor, Tensor]:
    """Maps the input and target tensors to their augmented replacements."""
    sample = aug.warp(inputs, interpolate=True)
    for transform in aug.photometric:
        sample = aug.build.map(transform(sample, mean))
    replacements = {inputs: sample}
    if map_targets:
        replacements[map_targets] = aug.warp(map_targets, interpolate=not are_classes)
    return {old: new for old, new in replacements.items() if new is not old}


@AUGMENTATIONS
def none(aug: Augmenter) -> None:
    """No augmentation. As an option, it disables the file's `augment` lines."""


@AUGMENTATIONS
def flip(aug: Augmenter, direction: Literal["horizontal", "vertical", "both"] = "horizontal") -> None:
    """Mirrors half of the samples: `horizontal`, `vertical`, or `both`, each independently. It reverses a signal."""
    aug.height_width("flip")

    def sign(axis: str) -> Operand:
        flipped = select(aug.uniform(0, 1) < 0.5, -1, 1)
        return aug.per_sample(flipped, 1, f"{axis}_sign") if direction in (axis, "both") else 1

    dy, dx = sign("vertical"), sign("horizontal")
    aug.geometric.append(lambda y, x: (y * dy, x * dx))


@AUGMENTATIONS
def shift(aug: Augmenter, pixels: Margin) -> None:
    """Translates by up to `pixels` whole pixels along each axis, with replicate padding."""
    aug.height_width("shift")
    dy, dx = (
        aug.per_sample(clamp_max(floor(aug.uniform(-limit, limit + 1)), limit), 0, role)
        for limit, role in zip(aug.per_axis("shift", pixels, row=0), ("dy", "dx"), strict=True)
    )
    aug.geometric.append(lambda y, x: (y + dy, x + dx))


@AUGMENTATIONS
def crop(aug: Augmenter, area: Area = 0.5, *, ratio: Ratio = 1.33) -> None:
    """A random resized crop: from `area` to all of the sample, and up to `ratio` times too wide or too tall."""
    height, width = aug.height_width("crop")
    scale, aspect = aug.uniform(area, 1), exp(aug.uniform(-log(ratio), log(ratio)))
    fractions = (scale, scale) if height == 1 else (sqrt(scale / aspect), sqrt(scale * aspect))
    scale_y, scale_x = (aug.per_sample(clamp_max(side, 1), 1, "scale") for side in fractions)
    dy = aug.per_sample((1 - scale_y) * aug.uniform(-height / 2, height / 2), 0, "dy")
    dx = aug.per_sample((1 - scale_x) * aug.uniform(-width / 2, width / 2), 0, "dx")
    aug.geometric.append(lambda y, x: (y * scale_y + dy, x * scale_x + dx))
    aug.interpolates = True


@AUGMENTATIONS
def rotate(aug: Augmenter, degrees: Angle) -> None:
    """Rotates an image about its centre by up to `degrees`, either way."""
    if aug.height_width("rotate")[0] == 1:
        raise StatementError(
            f"`rotate` needs an image, but the input is {format_shape(aug.shape)}", "use `shift` or `crop`"
        )
    # Kernels have no sine. Draws tan(angle / 4), which is nearly uniform in the angle, then doubles the angle twice.
    limit = tan(radians(degrees) / 4)
    tangent = aug.per_sample(aug.uniform(-limit, limit), 0, "tangent")
    square = tangent * tangent
    half_cosine, half_sine = (1 - square) / (1 + square), 2 * tangent / (1 + square)
    cosine = aug.build.map(1 - 2 * half_sine * half_sine, "cosine")
    sine = aug.build.map(2 * half_sine * half_cosine, "sine")
    aug.geometric.append(lambda y, x: (y * cosine + x * sine, x * cosine - y * sine))
    aug.interpolates = True


@AUGMENTATIONS
def cutout(aug: Augmenter, size: Size) -> None:
    """Fills a box of this size, centred on any pixel, with the input's mean. It may hang over the edge."""
    build, shape = aug.build, graph_shape(aug.shape)
    height_width, box = aug.height_width("cutout"), aug.per_axis("cutout", size, row=1)
    inside: Expr = select(AUGMENTING > 0, 1, 0)
    for position, side, length in zip(aug.grid(shape), height_width, box, strict=True):
        centre = clamp_max(floor(aug.uniform(0, side)), side - 1)
        start = build.map(centre - (length // 2 + side / 2), "start")  # the box's outer edge
        inside = select(position > start, select(position < start + length, inside, 0), 0)
    mask = build.reshape(build.map(inside, "cutout_mask"), replace(shape, channels=1))
    aug.photometric.append(lambda sample, mean: select(mask > 0, mean, sample))


@AUGMENTATIONS
def brightness(aug: Augmenter, amount: Fraction = 0.2) -> None:
    """Multiplies a sample by a factor within `amount` of 1. Values are not clipped."""
    factor = aug.per_sample(aug.uniform(1 - amount, 1 + amount), 1, "brightness")
    aug.photometric.append(lambda sample, _: sample * factor)


@AUGMENTATIONS
def contrast(aug: Augmenter, amount: Fraction = 0.2) -> None:
    """Scales a sample's deviations from its own mean by a factor within `amount` of 1."""
    gain = aug.per_sample(aug.uniform(-amount, amount), 0, "contrast")

    def transform(sample: Tensor, _: Tensor) -> Expr:
        size = sample.shape.size
        total = aug.build.sum(aug.build.reshape(sample, Shape((), size)), Over.CHANNELS)
        return sample + (sample - aug.build.map(total / size, "mean")) * gain

    aug.photometric.append(transform)


@AUGMENTATIONS
def keep_targets(aug: Augmenter) -> None:
    """Declares that flat targets, such as an age, are invariant to geometric transforms. Coordinates are not."""
    aug.keeps_targets = True

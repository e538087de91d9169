"""Random changes to training samples. They are part of the training program, so they run on any target.

Moves compose into one resampling, which map targets share. Changes of values come after it, and leave targets alone.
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
from convgen.layers.arguments import ArgType, Fraction, Margin, Size, StatementError, format_shape, number
from convgen.layers.context import graph_shape
from convgen.layers.signature import Call, Registry

AUGMENTATIONS = Registry()
_FIRST_STREAM = 2**20  # past those of any model's dropout layers
_MOST_PIXELS = 2**23  # float32 holds the centre of every pixel up to here

Point: TypeAlias = tuple[Expr, Expr]  # row and column, in the input's pixels, from its centre
Area: TypeAlias = Annotated[float, ArgType("a number above 0, up to 1", number(lambda value: 0 < value <= 1))]
Ratio: TypeAlias = Annotated[float, ArgType("a number from 1 to 100", number(lambda value: 1 <= value <= 100))]
Angle: TypeAlias = Annotated[float, ArgType("a number from 0 to 180", number(lambda value: 0 <= value <= 180))]


@dataclass
class Augmenter:
    """What the `augment` lines do to samples of one shape. A move says where each pixel comes from."""

    shape: tuple[int, ...]
    build: Builder = field(default_factory=lambda: Builder(Origin("augment")))
    geometric: list[Callable[[Expr, Expr], Point]] = field(default_factory=list)
    between_pixels: bool = False
    keeps_targets: bool = False
    photometric: list[Callable[[Tensor, Tensor], Expr]] = field(default_factory=list)  # of the sample and `input.mean`
    _streams: Iterator[int] = field(default_factory=lambda: count(_FIRST_STREAM))

    def sides(self, name: str) -> tuple[int, int]:
        if len(self.shape) == 1:
            message = f"`{name}` needs an image or a signal, but the input is flat"
            raise StatementError(message, "give the input its shape, as in `input 1x28x28; flatten`")
        return graph_shape(self.shape).height, graph_shape(self.shape).width

    def per_axis(self, name: str, size: int | tuple[int, ...], row: int) -> tuple[int, int]:
        """`row` serves for the one row of a signal."""
        axes = len(self.shape) - 1
        sizes = (size,) * axes if isinstance(size, int) else size
        if len(sizes) != axes:
            raise StatementError(
                f"`{name}` has {len(sizes)} sizes for an input of {format_shape(self.shape)}", "give one number"
            )
        down, across = (row, *sizes)[-2:]
        return down, across

    def draw(self, low: Operand, high: Operand) -> Expr:
        return noise(next(self._streams)) * (high - low) + low

    def per_sample(self, value: Expr, neutral: float, role: str) -> Tensor:
        """Steps outside a training run get the `neutral` value, which leaves a sample as it is."""
        return self.build.map(select(AUGMENTING > 0, value, neutral), role)

    def grid(self, shape: Shape) -> Point:
        """The centre of each of a map's pixels. They lie along the channels, where vectors run."""
        if shape.pixels > _MOST_PIXELS:
            raise Error(f"`augment` moves or hides at most {_MOST_PIXELS:,} pixels, not {shape.pixels:,}. Use tiles")
        build, (height, width) = self.build, self.sides("")
        pixel = build.map(CHANNEL, "pixel", Shape((), shape.pixels, batched=False))
        row = floor((pixel + 0.5) / shape.width)
        return (
            build.map((row - (shape.height - 1) / 2) * (height / shape.height), "row"),
            build.map((pixel - row * shape.width - (shape.width - 1) / 2) * (width / shape.width), "column"),
        )

    def moved(self, source: Tensor, blends: bool) -> Tensor:
        if not self.geometric:
            return source
        build, shape, (height, width) = self.build, source.shape, self.sides("")
        y, x = self.grid(shape)
        for move in reversed(self.geometric):
            y, x = move(y, x)
        places = Shape((), shape.pixels)
        rows = build.map(y * (shape.height / height) + (shape.height - 1) / 2, "from_row", places)
        columns = build.map(x * (shape.width / width) + (shape.width - 1) / 2, "from_column", places)
        return build.tensor(
            shape, GridSample(source, (rows, columns), blends and self.between_pixels), f"moved_{source.role}"
        )


def augmenter_for(calls: Sequence[Call], shape: tuple[int, ...]) -> Augmenter:
    augmenter = Augmenter(shape)
    for call in calls:
        call(augmenter)
    return augmenter


def augmented(
    augmenter: Augmenter, inputs: Tensor, mean: Tensor, map_targets: Tensor | None, are_classes: bool
) -> dict[Tensor, Tensor]:
    """What training reads in place of the inputs and the targets."""
    sample = augmenter.moved(inputs, blends=True)
    for change in augmenter.photometric:
        sample = augmenter.build.map(change(sample, mean))
    swaps = {inputs: sample}
    if map_targets:
        swaps[map_targets] = augmenter.moved(map_targets, blends=not are_classes)
    return {old: new for old, new in swaps.items() if new is not old}


@AUGMENTATIONS
def none(augmenter: Augmenter) -> None:
    """Nothing. As an option, it turns the file's lines off."""


@AUGMENTATIONS
def flip(augmenter: Augmenter, direction: Literal["horizontal", "vertical", "both"] = "horizontal") -> None:
    """Mirrors half of the samples: `horizontal`, `vertical`, or `both`, each by its own draw. It reverses a signal."""
    augmenter.sides("flip")

    def sign(axis: str) -> Operand:
        flipped = select(augmenter.draw(0, 1) < 0.5, -1, 1)
        return augmenter.per_sample(flipped, 1, f"{axis}_sign") if direction in (axis, "both") else 1

    down, across = sign("vertical"), sign("horizontal")
    augmenter.geometric.append(lambda y, x: (y * down, x * across))


@AUGMENTATIONS
def shift(augmenter: Augmenter, pixels: Margin) -> None:
    """Moves by up to so many whole pixels along each axis. The edge is repeated into the gap."""
    augmenter.sides("shift")
    down, across = (
        augmenter.per_sample(clamp_max(floor(augmenter.draw(-most, most + 1)), most), 0, role)
        for most, role in zip(augmenter.per_axis("shift", pixels, row=0), ("down", "across"), strict=True)
    )
    augmenter.geometric.append(lambda y, x: (y + down, x + across))


@AUGMENTATIONS
def crop(augmenter: Augmenter, area: Area = 0.5, *, ratio: Ratio = 1.33) -> None:
    """A random resized crop: from `area` to all of the sample, and up to `ratio` times too wide or too tall."""
    height, width = augmenter.sides("crop")
    share, stretch = augmenter.draw(area, 1), exp(augmenter.draw(-log(ratio), log(ratio)))
    shares = (share, share) if height == 1 else (sqrt(share / stretch), sqrt(share * stretch))
    tall, wide = (augmenter.per_sample(clamp_max(side, 1), 1, "side") for side in shares)
    down = augmenter.per_sample((1 - tall) * augmenter.draw(-height / 2, height / 2), 0, "down")
    across = augmenter.per_sample((1 - wide) * augmenter.draw(-width / 2, width / 2), 0, "across")
    augmenter.geometric.append(lambda y, x: (y * tall + down, x * wide + across))
    augmenter.between_pixels = True


@AUGMENTATIONS
def rotate(augmenter: Augmenter, degrees: Angle) -> None:
    """Turns an image about its centre by up to so much, either way."""
    if augmenter.sides("rotate")[0] == 1:
        raise StatementError(
            f"`rotate` needs an image, but the input is {format_shape(augmenter.shape)}", "use `shift` or `crop`"
        )
    # Kernels have no sine. The tangent of a quarter of the angle is near enough to even, and two doublings follow.
    most = tan(radians(degrees) / 4)
    tangent = augmenter.per_sample(augmenter.draw(-most, most), 0, "tangent")
    square = tangent * tangent
    half_cosine, half_sine = (1 - square) / (1 + square), 2 * tangent / (1 + square)
    cosine = augmenter.build.map(1 - 2 * half_sine * half_sine, "cosine")
    sine = augmenter.build.map(2 * half_sine * half_cosine, "sine")
    augmenter.geometric.append(lambda y, x: (y * cosine + x * sine, x * cosine - y * sine))
    augmenter.between_pixels = True


@AUGMENTATIONS
def cutout(augmenter: Augmenter, size: Size) -> None:
    """Fills a box of this size, centred on any pixel, with the input's mean. It may hang over the edge."""
    build, shape = augmenter.build, graph_shape(augmenter.shape)
    sides, box = augmenter.sides("cutout"), augmenter.per_axis("cutout", size, row=1)
    hidden: Expr = select(AUGMENTING > 0, 1, 0)
    for place, side, length in zip(augmenter.grid(shape), sides, box, strict=True):
        centre = clamp_max(floor(augmenter.draw(0, side)), side - 1)
        start = build.map(centre - (length // 2 + side / 2), "start")  # half a pixel before the first
        hidden = select(place > start, select(place < start + length, hidden, 0), 0)
    mask = build.reshape(build.map(hidden, "hidden"), replace(shape, channels=1))
    augmenter.photometric.append(lambda sample, mean: select(mask > 0, mean, sample))


@AUGMENTATIONS
def brightness(augmenter: Augmenter, amount: Fraction = 0.2) -> None:
    """Multiplies a sample by a factor within `amount` of 1. Values are not clipped."""
    factor = augmenter.per_sample(augmenter.draw(1 - amount, 1 + amount), 1, "brightness")
    augmenter.photometric.append(lambda sample, _: sample * factor)


@AUGMENTATIONS
def contrast(augmenter: Augmenter, amount: Fraction = 0.2) -> None:
    """Likewise for the distances from the sample's own mean."""
    gain = augmenter.per_sample(augmenter.draw(-amount, amount), 0, "contrast")

    def change(sample: Tensor, _: Tensor) -> Expr:
        size = sample.shape.size
        total = augmenter.build.sum(augmenter.build.reshape(sample, Shape((), size)), Over.CHANNELS)
        return sample + (sample - augmenter.build.map(total / size, "mean")) * gain

    augmenter.photometric.append(change)


@AUGMENTATIONS
def keep_targets(augmenter: Augmenter) -> None:
    """States that flat target values, such as an age, hold however a sample is moved. Coordinates do not."""
    augmenter.keeps_targets = True

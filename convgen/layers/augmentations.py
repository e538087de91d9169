"""The kinds of `augment` line. Each adds its transform to an `Augmenter`."""

from dataclasses import replace
from math import log, radians, tan, tau
from typing import Annotated, Literal, TypeAlias

import numpy as np

from convgen.graph import expr
from convgen.graph.expr import CHANNEL, Expr, Operand, clamp_max, cos, exp, floor, power, select, sin, sqrt
from convgen.graph.network import AUGMENTING, EPOCH
from convgen.graph.primitives import Over
from convgen.graph.tensor import Shape, Tensor
from convgen.layers.arguments import (
    ArgType,
    Count,
    Fraction,
    Margin,
    Positive,
    Size,
    StatementError,
    format_shape,
    integer,
    list_of,
    number,
)
from convgen.layers.augmenter import BOX, Augmenter, InputScaling
from convgen.layers.context import graph_shape
from convgen.layers.coordinates import Keypoints, Units
from convgen.layers.ensembling import Direction
from convgen.layers.signature import Registry

AUGMENTATIONS = Registry()

Area: TypeAlias = Annotated[float, ArgType("a number above 0, up to 1", number(lambda value: 0 < value <= 1))]
Ratio: TypeAlias = Annotated[float, ArgType("a number from 1 to 100", number(lambda value: 1 <= value <= 100))]
Turn: TypeAlias = Annotated[float, ArgType("a number from 0 to 0.5", number(lambda value: 0 <= value <= 0.5))]
Pairing: TypeAlias = Annotated[tuple[int, ...], ArgType("numbers from 0, such as [1, 0, 2]", list_of(integer(0)))]
Angle: TypeAlias = Annotated[float, ArgType("a number from 0 to 180", number(lambda value: 0 <= value <= 180))]
Decibels: TypeAlias = Annotated[float, ArgType("a number from 0 to 100", number(lambda value: 0 <= value <= 100))]
Stripes: TypeAlias = Annotated[int, ArgType("a whole number from 1 to 10", integer(1, 10))]


@AUGMENTATIONS
def none(aug: Augmenter) -> None:
    """No augmentation. As an option, it disables the file's `augment` lines."""


@AUGMENTATIONS
def flip(aug: Augmenter, direction: Direction = "horizontal", *, alternate: bool = False) -> None:
    """Mirrors half of the samples: `horizontal`, `vertical`, `both`, a volume's `depth`, or `all`, each by itself."""
    aug.height_width("flip")
    if direction == "depth" and len(aug.shape) != 4:
        raise StatementError(f"the {format_shape(aug.shape)} input has no depth", "use `horizontal`", "direction")

    def sign(axis: str, bit: int, *groups: str) -> Operand:
        """With `alternate`, each of the axes follows a bit of the epoch's number."""
        is_flipped = aug.uniform(0, 1) < 0.5
        if alternate:
            cycles = EPOCH * 0.5 ** (1 + bit * (direction in groups))
            is_flipped = cycles - floor(cycles) >= 0.5
        return aug.per_sample(select(is_flipped, -1, 1), 1, f"{axis}_sign") if direction in (axis, *groups) else 1

    dy, dx = sign("vertical", 1, "both", "all"), sign("horizontal", 0, "both", "all")
    aug.geometric.append(lambda y, x: (y * dy, x * dx))
    if aug.depth > 1:
        dz = sign("depth", 2, "all")
        aug.along_depth.append(lambda z: z * dz)


@AUGMENTATIONS
def shift(aug: Augmenter, pixels: Margin) -> None:
    """Translates by up to `pixels` whole pixels along each axis, with replicate padding."""
    aug.height_width("shift")

    def offset(limit: int, role: str) -> Tensor:
        return aug.per_sample(clamp_max(floor(aug.uniform(-limit, limit + 1)), limit), 0, role)

    slices, rows, columns = aug.per_axis("shift", pixels, row=0)
    dy, dx = offset(rows, "dy"), offset(columns, "dx")
    aug.geometric.append(lambda y, x: (y + dy, x + dx))
    if aug.depth > 1:
        aug.along_depth.append(offset(slices, "dz").__add__)


@AUGMENTATIONS
def crop(aug: Augmenter, area: Area = 0.5, *, ratio: Ratio = 1.33) -> None:
    """A random resized crop: from `area` to all of the sample, and up to `ratio` times too wide or too tall."""
    height, width = aug.height_width("crop")
    scale, aspect = aug.uniform(area, 1), exp(aug.uniform(-log(ratio), log(ratio)))
    plane = power(scale, 2 / 3) if aug.depth > 1 else scale
    fractions = (plane, plane) if height == 1 else (sqrt(plane / aspect), sqrt(plane * aspect))
    scale_y, scale_x = (aug.per_sample(clamp_max(side, 1), 1, "scale") for side in fractions)
    dy = aug.per_sample((1 - scale_y) * aug.uniform(-height / 2, height / 2), 0, "dy")
    dx = aug.per_sample((1 - scale_x) * aug.uniform(-width / 2, width / 2), 0, "dx")
    aug.geometric.append(lambda y, x: (y * scale_y + dy, x * scale_x + dx))
    if aug.depth > 1:
        scale_z = aug.per_sample(clamp_max(scale / plane, 1), 1, "scale")
        dz = aug.per_sample((1 - scale_z) * aug.uniform(-aug.depth / 2, aug.depth / 2), 0, "dz")
        aug.along_depth.append(lambda z: z * scale_z + dz)
    aug.interpolates = True


@AUGMENTATIONS
def rotate(aug: Augmenter, degrees: Angle) -> None:
    """Rotates an image, or a volume's slices, about the centre by up to `degrees`, either way."""
    if aug.height_width("rotate")[0] == 1:
        raise StatementError(
            f"`rotate` needs an image, but the input is {format_shape(aug.shape)}", "use `shift` or `crop`"
        )
    # Draws tan(angle / 4), which is nearly uniform in the angle, then doubles the angle twice.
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
    sides, box = (aug.depth, *aug.height_width("cutout")), aug.per_axis("cutout", size, row=1)
    inside: Expr = select(AUGMENTING > 0, 1, 0)
    grid = aug.grid(shape)
    for position, side, length in zip(grid, sides[-len(grid) :], box[-len(grid) :], strict=True):
        centre = clamp_max(floor(aug.uniform(0, side)), side - 1)
        start = build.map(centre - (length // 2 + side / 2), "start")  # the box's outer edge
        inside = select(position > start, select(position < start + length, inside, 0), 0)
    mask = build.reshape(build.map(inside, "cutout_mask"), replace(shape, channels=1))
    aug.photometric.append(lambda sample, scaling: select(mask > 0, scaling.mean, sample))


@AUGMENTATIONS
def brightness(aug: Augmenter, amount: Fraction = 0.2) -> None:
    """Multiplies a sample by a factor within `amount` of 1. Values are not clipped."""
    factor = aug.per_sample(aug.uniform(1 - amount, 1 + amount), 1, "brightness")
    aug.photometric.append(lambda sample, _: sample * factor)


@AUGMENTATIONS
def contrast(aug: Augmenter, amount: Fraction = 0.2) -> None:
    """Scales a sample's deviations from its own mean by a factor within `amount` of 1."""
    gain = aug.per_sample(aug.uniform(-amount, amount), 0, "contrast")

    def transform(sample: Tensor, _: InputScaling) -> Expr:
        size = sample.shape.size
        total = aug.build.sum(aug.build.reshape(sample, Shape((), size)), Over.CHANNELS)
        return sample + (sample - aug.build.map(total / size, "mean")) * gain

    aug.photometric.append(transform)


def _require_colours(aug: Augmenter, name: str) -> None:
    if aug.shape[0] != 3 or len(aug.shape) < 3:
        raise StatementError(f"`{name}` needs RGB, but the input is {format_shape(aug.shape)}", "use `brightness`")


def _grey(aug: Augmenter, sample: Tensor) -> Tensor:
    luma = select(CHANNEL < 1, 0.299, select(CHANNEL < 2, 0.587, 0.114))
    return aug.build.sum(sample * luma, Over.CHANNELS, "grey")


@AUGMENTATIONS
def saturation(aug: Augmenter, amount: Fraction = 0.2) -> None:
    """Scales each pixel's distance from its own grey by a factor within `amount` of 1."""
    _require_colours(aug, "saturation")
    gain = aug.per_sample(aug.uniform(-amount, amount), 0, "saturation")
    aug.photometric.append(lambda sample, _: sample + (sample - _grey(aug, sample)) * gain)


@AUGMENTATIONS
def hue(aug: Augmenter, amount: Turn = 0.05) -> None:
    """Turns the colours about the axis of greys, by up to `amount` of a full turn either way."""
    _require_colours(aug, "hue")
    build, angle = aug.build, aug.per_sample(aug.uniform(-amount * tau, amount * tau), 0, "hue")
    cosine, sine = build.map(cos(angle), "cosine"), build.map(sin(angle) * 3**-0.5, "sine")

    def transform(sample: Tensor, _: InputScaling) -> Expr:
        after, before = (build.join([(sample, range(start, 3)), (sample, range(start))], "rolled") for start in (1, 2))
        return sample * cosine + (sample + after + before) * (1 / 3) * (1 - cosine) + (before - after) * sine

    aug.photometric.append(transform)


@AUGMENTATIONS
def noise_(aug: Augmenter, std: Positive = 0.1) -> None:
    """Adds Gaussian noise to each value. `std` is in units of the input's scaling, so of its own deviation."""

    def transform(sample: Tensor, scaling: InputScaling) -> Expr:
        normal = sqrt(expr.log(1 - aug.uniform(0, 1)) * -2) * cos(aug.uniform(0, tau))  # another for each input
        return sample + select(AUGMENTING > 0, normal * std, 0) * scaling.std

    aug.photometric.append(transform)


@AUGMENTATIONS
def gain(aug: Augmenter, decibels: Decibels = 6) -> None:
    """Makes sound louder or quieter by up to `decibels`. Samples are not clipped."""
    factor = aug.per_sample(exp(aug.uniform(-decibels, decibels) * (log(10) / 20)), 1, "gain")
    aug.photometric.append(lambda sample, _: sample * factor)


@AUGMENTATIONS
def speed(aug: Augmenter, amount: Turn = 0.1) -> None:
    """Plays sound, or any signal, faster or slower by a factor within `amount` of 1. Its start stays in place."""
    _, length = aug.height_width("speed")
    if len(aug.shape) != 2:
        raise StatementError(f"`speed` needs a signal, but the input is {format_shape(aug.shape)}", "use `crop`")
    factor, start = aug.per_sample(aug.uniform(1 - amount, 1 + amount), 1, "speed"), (1 - length) / 2
    aug.geometric.append(lambda y, x: (y, (x - start) * factor + start))
    aug.interpolates = True


@AUGMENTATIONS
def time_mask(aug: Augmenter, frames: Count, *, count: Stripes = 1) -> None:
    """Hides up to so many neighbouring frames of a `melspectrogram` or `mfcc`, `count` times."""
    aug.masks.append(("time", frames, count))


@AUGMENTATIONS
def frequency_mask(aug: Augmenter, bands: Count, *, count: Stripes = 1) -> None:
    """The same for mel bands."""
    aug.masks.append(("frequency", bands, count))


@AUGMENTATIONS
def mixup(aug: Augmenter, alpha: Positive = 0.2, *, prob: Fraction = 1) -> None:
    """Blends each sample with another of its batch, by a share from Beta(`alpha`, `alpha`), in `prob` of the steps."""
    aug.mixers["mixup"] = lambda random: {"blend": random.beta(alpha, alpha)} if random.random() < prob else {}


@AUGMENTATIONS
def cutmix(aug: Augmenter, alpha: Positive = 1.0, *, prob: Fraction = 1) -> None:
    """Like `mixup`, but pastes a box of that share from the other sample. With both lines, each step takes one."""
    sides = np.array([aug.depth, *aug.height_width("cutmix")])

    def draw(random: np.random.Generator) -> dict[str, float]:
        if random.random() >= prob:
            return {}
        lengths = np.where(sides > 1, sides * random.beta(alpha, alpha) ** (1 / max((sides > 1).sum(), 1)), 1).astype(
            int
        )
        starts = random.integers(sides) - lengths // 2
        firsts, lasts = starts.clip(0), (starts + lengths).clip(max=sides)
        edges = np.column_stack([firsts, lasts]) - sides[:, None] / 2  # from the centre
        return dict(zip(BOX, [((lasts - firsts) / sides).prod(), *np.ravel(edges)], strict=True))

    aug.mixers["cutmix"] = draw


@AUGMENTATIONS
def keep_targets(aug: Augmenter) -> None:
    """Declares that flat targets, such as an age, are invariant to geometric transforms. Coordinates are not."""
    aug.keeps_targets = True


@AUGMENTATIONS
def keypoints(
    aug: Augmenter, units: Units = "pixels", *, order: Literal["xy", "yx"] = "xy", mirrored: Pairing | None = None
) -> None:
    """Declares that flat targets are [keypoints](detection.md#keypoints), which geometric transforms move."""
    if len(aug.shape) != 3:
        raise StatementError(f"keypoints need an image, but the input is {format_shape(aug.shape)}", "leave this out")
    if mirrored and not all(other < len(mirrored) and mirrored[other] == at for at, other in enumerate(mirrored)):
        hint = "for a left eye, a right eye and a nose, write [1, 0, 2]"
        raise StatementError("`mirrored` must give each keypoint's twin, or its own number", hint, "mirrored")
    aug.keypoints = Keypoints(units, order, mirrored)

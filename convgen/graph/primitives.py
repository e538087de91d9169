"""The primitives that every layer, loss and optimiser expands into. Targets know nothing else."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from convgen.graph.expr import Expr
from convgen.graph.geometry import Blend, Window
from convgen.graph.tensor import Primitive, Shape, Tensor


@dataclass(frozen=True)
class Stored(Primitive):
    """Lives in the model's state: a weight, a running statistic, a step's control."""


@dataclass(frozen=True)
class Input(Primitive):
    """Read from the caller's samples, which are channels first. `position` is a sample's place in its batch."""

    field: Literal["inputs", "targets", "position"]


@dataclass(frozen=True)
class Output(Primitive):
    """Written to the caller's result, channels first."""

    source: Tensor


@dataclass(frozen=True)
class Map(Primitive):
    expr: Expr


class Over(Enum):
    """The axes that a reduction removes."""

    BATCH = "samples and pixels"
    PIXELS = "pixels"
    CHANNELS = "channels"

    def result(self, shape: Shape) -> Shape:
        if self is Over.CHANNELS:
            return Shape(shape.height, shape.width, 1, shape.batched)
        return Shape(1, 1, shape.channels, self is Over.PIXELS and shape.batched)


@dataclass(frozen=True)
class Reduce(Primitive):
    """`max` is over channels only, and has no gradient.

    `moments` is over the batch only. It gives the mean, and its companion is the biased variance.
    """

    source: Tensor
    over: Over
    kind: Literal["sum", "max", "moments"] = "sum"


@dataclass(frozen=True)
class Companion(Primitive):
    """The second result of the primitive that makes `first`."""

    first: Tensor


@dataclass(frozen=True)
class Contract(Primitive):
    """A convolution from images to windows or, transposed, from windows to images.

    Either way the weights lie as [kernel row][kernel column][image channel in its group][filter].
    """

    source: Tensor
    weights: Tensor
    window: Window
    groups: int = 1
    transposed: bool = False


@dataclass(frozen=True)
class WeightGradient(Primitive):
    """Sums, over the batch, each window of `image` times its value in `windows`; laid out like weights."""

    image: Tensor
    windows: Tensor
    window: Window
    groups: int = 1


@dataclass(frozen=True)
class MaxPool(Primitive):
    """Its companion holds the winners, as `kernel row * kernel width + kernel column`.

    The first of equal cells wins, a NaN beats any number, and padding never wins.
    """

    source: Tensor
    window: Window


@dataclass(frozen=True)
class Route(Primitive):
    """Takes each window's winning cell or, transposed, adds each window's value to that cell."""

    source: Tensor
    winners: Tensor
    window: Window
    transposed: bool = False


@dataclass(frozen=True)
class Resample(Primitive):
    """Fixed weighted sums along rows and columns, per channel: averaging, upsampling, cropping."""

    source: Tensor
    rows: Blend
    columns: Blend


@dataclass(frozen=True)
class Warp(Primitive):
    """Each pixel takes the source's at a place of its own, moved inside the source. It has no gradient.

    `rows` and `columns` hold a number for each sample and pixel. A place between pixels takes the nearest,
    `floor(place + 0.5)`, unless the warp `blends` the four around it.
    """

    source: Tensor
    rows: Tensor
    columns: Tensor
    blends: bool


@dataclass(frozen=True)
class Splice(Primitive):
    """Joins a range of channels from each part."""

    parts: tuple[Tensor, ...]
    channels: tuple[range, ...]


@dataclass(frozen=True)
class Permute(Primitive):
    """Takes each sample's elements as an array of shape `axes`, and transposes it to `order`."""

    source: Tensor
    axes: tuple[int, ...]
    order: tuple[int, ...]


@dataclass(frozen=True)
class Reshape(Primitive):
    """The same memory under another shape."""

    source: Tensor


@dataclass(frozen=True)
class Detached(Reshape):
    """The same memory, through which no gradient goes back."""


@dataclass(frozen=True)
class ByMode(Primitive):
    """One tensor in training and another in evaluation; settled before any other pass."""

    training: Tensor
    evaluation: Tensor


def storage(tensor: Tensor) -> Tensor:
    """The tensor that owns this one's memory."""
    while isinstance(tensor.op, Reshape):
        tensor = tensor.op.source
    return tensor

"""The primitives that every layer, loss and optimiser expands into. Targets know nothing else."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from convgen.graph.expr import Expr
from convgen.graph.geometry import BandMatrix, Window
from convgen.graph.history import Ring
from convgen.graph.tensor import Primitive, Shape, Tensor


@dataclass(frozen=True)
class Stored(Primitive):
    """Lives in the module's state, and keeps its value between calls: a weight, a running statistic."""


@dataclass(frozen=True)
class StepInput(Stored):
    """Reals with no batch axis that the caller gives for each step, such as the learning rate.

    The engine copies them to the device, where kernels read them like any stored tensor.
    """

    name: str


@dataclass(frozen=True)
class Input(Primitive):
    """Read from the caller's array of this name, which has a row for each sample, channels first."""

    name: str


@dataclass(frozen=True)
class Position(Input):
    """Each sample's index in its batch. It needs no array."""

    name: str = "position"


@dataclass(frozen=True)
class Output(Primitive):
    """Written to the caller's array of this name, channels first. Lowering adds these."""

    source: Tensor
    name: str


@dataclass(frozen=True)
class Gradient(Primitive):
    """The gradient for `leaf`, an input or a stored tensor, where `seed` is the gradient for `output`.

    It can only be a graph's output or the new value of a state tensor. Lowering replaces it by a backward pass.
    """

    output: Tensor
    leaf: Tensor
    seed: Expr  # a constant or a tensor


@dataclass(frozen=True)
class Map(Primitive):
    expr: Expr


@dataclass(frozen=True)
class Cast(Map):
    """`expr` rounded to the tensor's `dtype`. Its readers see the rounded value, also within one kernel."""


class Over(Enum):
    """The axes that a reduction removes."""

    BATCH = "samples and pixels"
    PIXELS = "pixels"
    CHANNELS = "channels"

    def result(self, shape: Shape) -> Shape:
        if self is Over.CHANNELS:
            return Shape(shape.spatial, 1, shape.batched)
        return Shape((), shape.channels, self is Over.PIXELS and shape.batched)


@dataclass(frozen=True)
class Reduce(Primitive):
    """`max` is over channels only. Its gradient goes to the first of equal values, unless it `is_detached`.

    `moments` is over the batch only. It gives the mean, and its `SecondOutput` is the biased variance.
    """

    source: Tensor
    over: Over
    kind: Literal["sum", "max", "moments"] = "sum"
    is_detached: bool = False


@dataclass(frozen=True)
class SecondOutput(Primitive):
    """The second output of the primitive that makes `first`."""

    first: Tensor


@dataclass(frozen=True)
class Conv(Primitive):
    """A convolution or, if `transposed`, its transpose, which is also its gradient with respect to the input.

    Either way the weights lie as [tap][image channel in its group][filter].
    """

    source: Tensor
    weights: Tensor
    window: Window
    groups: int = 1
    transposed: bool = False
    is_exact: bool = False  # whatever the `precision`, neither its factors nor what they are made from are rounded


@dataclass(frozen=True)
class WeightGradient(Primitive):
    """A convolution's weight gradient, from its input `image` and output gradient `windows`; laid out like weights."""

    image: Tensor
    windows: Tensor
    window: Window
    groups: int = 1
    is_exact: bool = False


@dataclass(frozen=True)
class MaxPool(Primitive):
    """Its `SecondOutput` holds the argmax indices, which number the window's taps in row-major order.

    The first of equal values wins, a NaN beats any number, and padding never wins.
    """

    source: Tensor
    window: Window


@dataclass(frozen=True)
class PoolGather(Primitive):
    """Takes each window's tap at `indices`. Transposed, as a max-pool's backward pass, it adds to that pixel."""

    source: Tensor
    indices: Tensor
    window: Window
    transposed: bool = False


@dataclass(frozen=True)
class Resample(Primitive):
    """A fixed matrix along each spatial axis, for each channel by itself: averaging, upsampling, cropping."""

    source: Tensor
    matrices: tuple[BandMatrix, ...]


@dataclass(frozen=True)
class GridSample(Primitive):
    """Each pixel reads the source at coordinates of its own, clamped to the source. It has no gradient.

    `coordinates` has a tensor for each spatial axis, with a number for each sample and pixel. They are rounded by
    `floor(x + 0.5)`, unless it `interpolates` linearly.
    """

    source: Tensor
    coordinates: tuple[Tensor, ...]
    interpolates: bool


@dataclass(frozen=True)
class Concat(Primitive):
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
class History(Primitive):
    """Adds the source's columns to the ring in `stored`, and gives some of those that it holds. It has no gradient.

    Unlike any other primitive it changes an operand, so steps run one at a time, in order.
    """

    source: Tensor
    stored: Tensor
    ring: Ring
    padding: float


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

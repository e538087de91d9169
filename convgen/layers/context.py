"""What a layer function works with: the values that flow between layers, and its own place in the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Annotated, Literal, TypeAlias

import numpy as np

from convgen.graph.builder import Builder
from convgen.graph.expr import Operand
from convgen.graph.network import Array, Kind, Variable
from convgen.graph.primitives import Stored
from convgen.graph.tensor import Origin, Shape, Tensor, per_channel
from convgen.layers.arguments import LARGEST, ArgType, StatementError, Symbol, format_shape
from convgen.layers.initializers import Initializer
from convgen.layers.signature import Registry

LAYERS = Registry()
MOST_TABLE_CELLS = 2_000_000  # in all of a model's resampling tables, which become generated code

Initial: TypeAlias = Callable[["np.random.Generator"], Array]


@dataclass(frozen=True, eq=False)
class Value:
    """A layer's output. `shape` is the user's: channels first, with no batch."""

    tensor: Tensor
    shape: tuple[int, ...]
    name: str = ""  # of the layer
    activation: Literal["softmax", "sigmoid"] | None = None  # set where the values are probabilities
    pre_activation: "Value | None" = field(default=None, repr=False)
    unflattened: "Value | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_size("the output", self.shape)

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.shape[1:]

    def logits(self, function: str) -> "Value | None":
        """What this value is the softmax or the sigmoid of."""
        return self.pre_activation if self.activation == function else None


def _labelled(value: object) -> Value | None:
    return value.meaning if isinstance(value, Symbol) and isinstance(value.meaning, Value) else None


LABEL = ArgType("the label of an earlier layer", _labelled)
Label: TypeAlias = Annotated[Value, LABEL]


def check_size(what: str, shape: tuple[int, ...]) -> None:
    if prod(shape) > LARGEST:
        message = f"{what} would be {format_shape(shape)}, past the limit of {LARGEST:,} elements"
        raise StatementError(message, "use smaller sizes or fewer channels", about_shape=True)


def graph_shape(shape: tuple[int, ...]) -> Shape:
    """The graph's shape for a user's."""
    return Shape(shape[1:], shape[0])


@dataclass(frozen=True)
class AxisGeometry:
    """How a layer moves along one axis, for the summary. Lengths are in cells of its input."""

    extent: float  # what one output sees
    stride: float
    padding: tuple[int, int] | None = None
    dropped: int = 0  # at the end, read by no output


@dataclass
class ModelContext:
    """What the layers of one model share. Settings may come last in a file, so only `Initial`s read them."""

    init: Initializer = field(default_factory=Initializer)
    input_mean: tuple[float, ...] = (0.0,)
    input_std: tuple[float, ...] = (1.0,)
    noise_streams: int = 0
    table_cells: int = 0


@dataclass
class LayerContext:
    """One use of a layer. It gathers what the layer makes beside its output."""

    origin: Origin
    shared: ModelContext
    variables: list[Variable] = field(default_factory=list)
    geometry: tuple[AxisGeometry, ...] = ()

    @property
    def build(self) -> Builder:
        return Builder(self.origin)

    def map(self, like: Value, operand: Operand) -> Value:
        return Value(self.build.map(operand), like.shape)

    def channel_variable(self, role: str, channels: int, kind: Kind, initial: Initial) -> Tensor:
        tensor = self.build.tensor(per_channel(channels), Stored(), role.replace(".", "_"))
        shape = (channels,)
        self.variables.append(Variable(f"{self.origin.name}.{role}", tensor, kind, shape, shape, (0,), initial))
        return tensor

    def kernel_variable(
        self, role: str, shape: tuple[int, ...], kind: Kind, initial: Initial, pixels: int = 1
    ) -> Tensor:
        """Weights for a contraction; `shape` is PyTorch's. A dense layer may read a map of `pixels` unflattened."""
        check_size("the weights", shape)
        filters, channels, taps = shape[0], shape[1], prod(shape[2:])
        tensor = self.build.tensor(Shape((taps, channels), filters, batched=False), Stored(), role.replace(".", "_"))
        axes = (filters, channels // pixels, taps * pixels)
        self.variables.append(Variable(f"{self.origin.name}.{role}", tensor, kind, shape, axes, (2, 1, 0), initial))
        return tensor

    def noise_stream(self) -> int:
        self.shared.noise_streams += 1
        return self.shared.noise_streams

    def reserve_table(self, cells: int) -> None:
        self.shared.table_cells += cells
        if self.shared.table_cells > MOST_TABLE_CELLS:
            raise StatementError(
                f"the model's tables for averaging, upsampling and cropping pass the limit of {MOST_TABLE_CELLS:,}",
                "they grow with the length of each axis; `maxpool`, a strided `conv` and `deconv` need none",
                about_shape=True,
            )


def filled(length: int, value: float) -> Initial:
    return lambda _: np.full(length, float(value))

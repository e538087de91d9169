"""What a layer function works with: the values that flow between layers, their context, and the model's input."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Annotated, Literal, TypeAlias

import numpy as np

from convgen.graph.builder import Builder
from convgen.graph.expr import Expr, Operand
from convgen.graph.named import array_name
from convgen.graph.network import Array, Kind, Variable, noise
from convgen.graph.primitives import Input, Stored
from convgen.graph.tensor import Origin, Shape, Tensor, per_channel
from convgen.layers.arguments import LARGEST, ArgType, StatementError, Symbol, UserShape, format_shape, integer
from convgen.layers.boxes import Detector
from convgen.layers.initializers import Initializer
from convgen.layers.signature import Registry
from convgen.layers.spectra import FrontEnd

LAYERS = Registry()
MAX_COEFFICIENTS = 2_000_000  # in a model's resampling matrices, which become constants in the generated code

InitFunction: TypeAlias = Callable[["np.random.Generator"], Array]
Rate: TypeAlias = Annotated[int, ArgType("samples a second, from 100 to 1,000,000", integer(100, 10**6))]
Mask: TypeAlias = tuple[Literal["time", "frequency"], int, int]  # its axis, its greatest width, and how many


@dataclass(frozen=True, eq=False)
class Value:
    """A layer's output. `shape` is as the user sees it: channels first, with no batch axis."""

    tensor: Tensor
    shape: tuple[int, ...]
    name: str = ""  # of the layer
    activation: Literal["softmax", "sigmoid"] | None = None  # set where the values are probabilities
    pre_activation: "Value | None" = field(default=None, repr=False)
    unflattened: "Value | None" = field(default=None, repr=False)  # the input of the `flatten` that made this value
    rate: int | None = None  # of an input that is sound
    front_end: FrontEnd | None = field(default=None, repr=False)  # what made these features of sound
    detector: Detector | None = None  # set where the values propose boxes

    def __post_init__(self) -> None:
        check_size("the output", self.shape)

    def __str__(self) -> str:
        return self.name

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def classes(self) -> int:
        """How many it has scores for, if it is an output."""
        return self.detector.classes if self.detector else self.channels

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.shape[1:]

    def logits(self, function: str) -> "Value | None":
        """The input of the softmax or sigmoid that made this value, if `function` did."""
        return self.pre_activation if self.activation == function else None

    def wrap(self, tensor: Tensor) -> "Value":
        """`tensor` as a value with as many spatial axes as this one."""
        return Value(tensor, (tensor.shape.channels, *tensor.shape.spatial_in(len(self.spatial))))


def _labelled(value: object) -> Value | None:
    return value.meaning if isinstance(value, Symbol) and isinstance(value.meaning, Value) else None


LABEL = ArgType("the label of an earlier layer", _labelled)
Label: TypeAlias = Annotated[Value, LABEL]


def check_size(what: str, shape: tuple[int, ...]) -> None:
    if prod(shape) > LARGEST:
        message = f"{what} would be {format_shape(shape)}, past the limit of {LARGEST:,} elements"
        raise StatementError(message, "use smaller sizes or fewer channels", about_shape=True)


def graph_shape(shape: tuple[int, ...]) -> Shape:
    return Shape(shape[1:], shape[0])


@dataclass(frozen=True)
class AxisGeometry:
    """A layer's window along one spatial axis, for receptive fields and export. Lengths are in input pixels."""

    extent: float  # the dilated kernel
    stride: float
    padding: tuple[int, int] | None = None  # None for a layer that has no `pad`
    dropped: int = 0  # pixels at the end that no window reaches


@dataclass
class ModelContext:
    """State shared by a model's layers. Settings may come last in a file, so only an `InitFunction` may read them."""

    init: Initializer = field(default_factory=Initializer)
    scalings: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = field(default_factory=dict)  # by input layer
    has_several_inputs: bool = False
    noise_streams: int = 0
    coefficients: int = 0
    masks: tuple[Mask, ...] = ()  # that training puts on features of sound


@dataclass
class LayerContext:
    """One layer of a model. It collects what the layer function makes beside its output."""

    origin: Origin
    model: ModelContext = field(default_factory=ModelContext)
    variables: list[Variable] = field(default_factory=list)
    geometry: tuple[AxisGeometry, ...] = ()
    operands: tuple[Value, ...] = ()  # what it reads, if not the current value and its labels
    shared: Mapping[str, Variable] | None = None  # by role, those of an earlier layer that it uses as its own

    @property
    def build(self) -> Builder:
        return Builder(self.origin)

    def map(self, like: Value, operand: Operand) -> Value:
        return Value(self.build.map(operand), like.shape)

    def channel_variable(self, role: str, channels: int, kind: Kind, initial: InitFunction) -> Tensor:
        tensor = self.build.tensor(per_channel(channels), Stored(), role.replace(".", "_"))
        shape = (channels,)
        return self._add(role, Variable(f"{self.origin.name}.{role}", tensor, kind, shape, shape, (0,), initial))

    def kernel_variable(
        self, role: str, shape: tuple[int, ...], kind: Kind, initial: InitFunction, pixels: int = 1
    ) -> Tensor:
        """Convolution weights; `shape` is PyTorch's. `pixels` is for a dense layer that reads an unflattened map."""
        check_size("the weights", shape)
        filters, channels, taps = shape[0], shape[1], prod(shape[2:])
        tensor = self.build.tensor(Shape((taps, channels), filters, batched=False), Stored(), role.replace(".", "_"))
        axes = (filters, channels // pixels, taps * pixels)
        return self._add(role, Variable(f"{self.origin.name}.{role}", tensor, kind, shape, axes, (2, 1, 0), initial))

    def _add(self, role: str, variable: Variable) -> Tensor:
        if self.shared is not None:
            earlier = self.shared.get(role)
            if not earlier or (earlier.shape, earlier.axes, earlier.kind) != (
                variable.shape,
                variable.axes,
                variable.kind,
            ):
                theirs = f"{earlier.name} is {earlier.kind.value} {format_shape(earlier.shape)}" if earlier else "none"
                own = f"{variable.kind.value} {format_shape(variable.shape)}"
                message = f"this use of a shared block needs a {own} {role}, unlike the first ({theirs})"
                raise StatementError(message, "give every use the same arguments and channels", about_shape=True)
            variable = earlier
        self.variables.append(variable)
        return variable.tensor

    def noise(self) -> Expr:
        """A new stream of draws from [0, 1), one for each element of the map that it is used in."""
        self.model.noise_streams += 1
        return noise(self.model.noise_streams)

    def count_coefficients(self, count: int) -> None:
        self.model.coefficients += count
        if self.model.coefficients > MAX_COEFFICIENTS:
            message = f"`avgpool`, `upsample`, `pad` and `crop` pass the limit of {MAX_COEFFICIENTS:,} coefficients"
            hint = "those grow with the length of each axis; `maxpool`, a strided `conv` and `deconv` need none"
            raise StatementError(message, hint, about_shape=True)


def filled(length: int, value: float) -> InitFunction:
    return lambda _: np.full(length, float(value))


@LAYERS
def input_(ctx: LayerContext, shape: UserShape, *, rate: Rate | None = None) -> Value:
    """Starts a branch: `CxDxHxW`, `CxHxW`, `CxL` or `F`, scaled as `normalize` says. With a `rate`, it is sound."""
    if rate and len(shape) != 2:
        raise StatementError("sound has channels and a length", f"for a second of it, write `1x{rate}`", "shape")
    channels, model, name = shape[0], ctx.model, ctx.origin.name
    raw = ctx.build.tensor(graph_shape(shape), Input(array_name("inputs", name * model.has_several_inputs)), "raw")
    mean = ctx.channel_variable("mean", channels, Kind.FIXED, lambda _: np.full(channels, model.scalings[name][0]))
    std = ctx.channel_variable("std", channels, Kind.FIXED, lambda _: np.full(channels, model.scalings[name][1]))
    return Value(ctx.build.map((raw - mean) / std), shape, rate=rate)

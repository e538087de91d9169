"""Weight initialisation. Shapes, fan-in and fan-out are PyTorch's."""

from dataclasses import dataclass
from math import prod, sqrt
from typing import Annotated, Literal, TypeAlias

import numpy as np

from convgen.graph.network import Array, Kind
from convgen.layers.arguments import FLAG, ArgType, Positive, StatementError, either, one_of, one_or_more
from convgen.layers.signature import Options

Scheme: TypeAlias = Literal["torch", "he", "xavier", "normal", "zeros", "dirac", "identity"]
_DEFAULT_STD = 0.1
_PARTS = ("weight", "bias", "statistics")
Frozen: TypeAlias = Annotated[
    bool | tuple[str, ...],
    ArgType(
        "true, false, or any of weight, bias and statistics, as in [weight, bias]",
        either(FLAG.check, one_or_more(lambda part: part if part in _PARTS else one_of(*_PARTS).check(part))),
    ),
]


def frozen_parts(frozen: Frozen) -> tuple[str, ...]:
    return _PARTS * frozen if isinstance(frozen, bool) else frozen


def part_of(role: str) -> str:
    """The word by which `frozen=` names a layer's variable."""
    return "statistics" if role.startswith("running_") else role


@dataclass(frozen=True)
class Initializer:
    """A field that is None falls back to the model's `init` setting, and then to the default."""

    scheme: Scheme | None = None
    std: float | None = None

    def __post_init__(self) -> None:
        if self.std is not None and self.scheme != "normal":
            message = f"`std` has no effect on the initialiser `{self.scheme}`"
            raise StatementError(message, "it goes with `normal`", "std")

    def or_else(self, default: "Initializer") -> "Initializer":
        scheme = self.scheme or default.scheme
        return Initializer(scheme, (self.std or default.std) if scheme == "normal" else None)

    def kernel(self, generator: "np.random.Generator", shape: tuple[int, ...], groups: int) -> Array:
        fan_in, fan_out = prod(shape[1:]), shape[0] * prod(shape[2:])
        match self.scheme:
            case "he":
                return generator.normal(0, sqrt(2 / fan_in), shape)
            case "xavier":
                return generator.uniform(-1, 1, shape) * sqrt(6 / (fan_in + fan_out))
            case "normal":
                return generator.normal(0, self.std or _DEFAULT_STD, shape)
            case "zeros":
                return np.zeros(shape)
            case "identity":
                weights = Initializer().kernel(generator, shape, groups)
                dirac = Initializer("dirac").kernel(generator, shape, groups)
                return np.where(dirac.any(tuple(range(1, len(shape))), keepdims=True), dirac, weights)
            case "dirac":
                weights = np.zeros(shape)
                centre: tuple[slice | int, ...] = (slice(None), slice(None), *(size // 2 for size in shape[2:]))
                weights[centre] = np.tile(np.eye(shape[0] // groups, shape[1]), (groups, 1))
                return weights
        return generator.uniform(-1, 1, shape) / sqrt(fan_in)

    def bias(self, generator: "np.random.Generator", length: int, fan_in: int) -> Array:
        return generator.uniform(-1, 1, length) / sqrt(fan_in) if self.scheme in (None, "torch") else np.zeros(length)

    def per_channel(self, generator: "np.random.Generator", length: int, default: float) -> Array:
        """A per-channel weight has no fan-in, so the schemes that need one leave it at `default`."""
        if self.scheme in ("normal", "zeros"):
            return self.kernel(generator, (length,), groups=1)
        return np.full(length, 1.0 if self.scheme in ("dirac", "identity") else default)


@dataclass(frozen=True, kw_only=True)
class Weights(Options):
    init: Scheme | None = None
    std: Positive | None = None
    frozen: Frozen = False

    def kind(self, part: str) -> Kind:
        if part in frozen_parts(self.frozen):
            return Kind.FIXED
        return Kind.STATISTIC if part == "statistics" else Kind.TRAINABLE

    @property
    def initializer(self) -> Initializer:
        return Initializer(self.init or ("normal" if self.std else None), self.std)

"""The graph of an int8 model. Each operation is a formula on real numbers, whose result is rounded to int8."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

import numpy as np
from numpy.typing import ArrayLike

from convgen.graph.geometry import BandMatrix, Window
from convgen.graph.history import Ring
from convgen.graph.network import Array
from convgen.graph.tensor import Origin, Shape

LOWEST, HIGHEST = -128, 127


@dataclass(frozen=True)
class Quantization:
    """The int8 `q` stands for `scale * (q - zero_point)`. The scale is a float32."""

    scale: float
    zero_point: int

    @staticmethod
    def covering(low: float, high: float) -> Quantization:
        """The finest that reaches both bounds, and has an exact zero."""
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32(max((high - low) / (HIGHEST - LOWEST), 1e-30) if high > low else 1))
        return Quantization(scale, round(LOWEST - low / scale))

    def integers(self, reals: ArrayLike) -> Array:
        steps = np.rint(np.nan_to_num(np.asarray(reals, float) / self.scale))
        return np.asarray(np.clip(steps + self.zero_point, LOWEST, HIGHEST), np.int8)

    def reals(self, integers: ArrayLike) -> Array:
        return np.asarray((np.asarray(integers, float) - self.zero_point) * self.scale)


@dataclass(frozen=True, eq=False)
class Affine:
    """`clip(gain * x + offset, low, high)`, with a gain and an offset for each channel."""

    gain: Array
    offset: Array
    low: float = -inf
    high: float = inf

    @property
    def scales_or_shifts(self) -> bool:
        return bool((self.gain != 1).any() or self.offset.any())


IDENTITY = Affine(np.ones(1), np.zeros(1))


@dataclass(frozen=True, eq=False)
class Input:
    """The caller's numbers `x` become `round((x - offset) / step) + zero_point`, channel by channel."""

    name: str
    offset: Array
    step: Array


@dataclass(frozen=True, eq=False)
class Conv:
    """`affine` of the sum of `weights * (q - centre)`, where `q` is the source's integer, and padding is `centre`."""

    weights: Array  # int8, as [output channel][tap][input channel in its group]
    centre: Array  # for each input channel
    window: Window
    groups: int
    transposed: bool
    affine: Affine

    @property
    def padding(self) -> Array:
        return np.asarray(np.rint(self.centre).clip(LOWEST, HIGHEST), np.int8)


@dataclass(frozen=True, eq=False)
class Resample:
    matrices: tuple[BandMatrix, ...]
    affine: Affine


@dataclass(frozen=True, eq=False)
class Sum:
    """`affine` of the sum of the sources, each times its own gain for each channel."""

    gains: tuple[Array, ...]
    affine: Affine


@dataclass(frozen=True, eq=False)
class Product:
    affine: Affine


@dataclass(frozen=True, eq=False)
class Lookup:
    table: Array  # int8: the result for each integer from -128 up, in one row or a row for each channel


@dataclass(frozen=True)
class Softmax:
    """Over the channels."""


@dataclass(frozen=True)
class MaxPool:
    window: Window


@dataclass(frozen=True)
class Concat:
    channels: tuple[range, ...]


@dataclass(frozen=True)
class Permute:
    axes: tuple[int, ...]
    order: tuple[int, ...]


@dataclass(frozen=True)
class Reshape:
    """The same memory under another shape."""


@dataclass(frozen=True, eq=False)
class History:
    """As the float primitive. Its ring stays in the arena from one run to the next, and starts as zeros."""

    ring: Ring
    padding: Array  # int8: for each channel, or one for all


@dataclass(frozen=True, eq=False)
class RunningSum:
    """`whole`, which sums a whole window, from the columns that leave and enter it. It keeps its totals likewise."""

    whole: Resample
    rows: int


_Stored = History | RunningSum
Operation = Input | Conv | Resample | Sum | Product | Lookup | Softmax | MaxPool | Concat | Permute | Reshape | _Stored


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """One sample's int8 values, channels last. `MaxPool`, `Permute` and `Reshape` keep their source's quantization."""

    shape: Shape
    quantization: Quantization
    op: Operation
    sources: tuple[QuantizedTensor, ...]
    origin: Origin

    @property
    def storage(self) -> QuantizedTensor:
        """The tensor that owns this one's memory."""
        return self.sources[0].storage if isinstance(self.op, Reshape) else self


@dataclass(frozen=True, eq=False)
class QuantizedGraph:
    tensors: tuple[QuantizedTensor, ...]  # in the order in which they are computed
    outputs: Mapping[str, QuantizedTensor]
    like_litert: bool = False  # convolutions, sums and averages round as LiteRT's reference kernels do, and not once

    @property
    def inputs(self) -> dict[str, QuantizedTensor]:
        return {tensor.op.name: tensor for tensor in self.tensors if isinstance(tensor.op, Input)}

    @property
    def is_streamed(self) -> bool:
        """Whether a run depends on those before it."""
        return any(isinstance(tensor.op, History) for tensor in self.tensors)

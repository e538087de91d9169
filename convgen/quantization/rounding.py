"""Where an int8 model rounds, and to what. With the float model, that decides every bit of its results."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from convgen.errors import Error
from convgen.graph.network import Array, Kind, Variable
from convgen.graph.primitives import Conv
from convgen.graph.quantized import HIGHEST, LOWEST, Quantization
from convgen.graph.tensor import ancestry
from convgen.language import Definition
from convgen.quantization import VERSION_TENSOR

FORMAT_VERSION = 1
_SCALE, _ZERO_POINT, _LIKE_LITERT = "_scale", "_zero_point", "int8_like_litert"


@dataclass(frozen=True, eq=False)
class Rounding:
    activations: Mapping[str, Quantization]  # by names such as `relu1.output`
    weights: Mapping[str, Array]  # each kernel's float32 scale for each output channel, shaped to multiply it
    like_litert: bool = False  # see `QuantizedGraph`

    def integers(self, name: str, weights: Array) -> Array:
        return weight_integers(weights, self.weights[name])

    def packed(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """The tensors of the weights file."""
        version = np.array(FORMAT_VERSION, np.int32)
        stored = {**tensors, VERSION_TENSOR: version, _LIKE_LITERT: np.array(self.like_litert)}
        for name, scale in self.weights.items():
            stored |= {name: self.integers(name, tensors[name]), name + _SCALE: np.ascontiguousarray(scale)}
        for name, each in self.activations.items():
            stored[name + _SCALE] = np.array(each.scale, np.float32)
            stored[name + _ZERO_POINT] = np.array(each.zero_point, np.int8)
        return stored

    def rounded(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """With each kernel as the real numbers that its integers stand for."""
        return {**tensors, **{name: self.integers(name, tensors[name]) * each for name, each in self.weights.items()}}

    @staticmethod
    def unpacked(stored: Mapping[str, Array], source: str) -> tuple[dict[str, Array], "Rounding"]:
        """The inverse of `packed`."""
        points = [name.removesuffix(_ZERO_POINT) for name in stored if name.endswith(_ZERO_POINT)]
        tensors, activations, weights = dict(stored), {}, {}
        if (version := tensors.pop(VERSION_TENSOR).max(initial=0)) > FORMAT_VERSION:
            raise Error(f"{source} have int8 format version {version}, from a newer convgen. Upgrade to read them")

        def take_scale(name: str, shape: tuple[int, ...]) -> Array:
            scale = tensors.pop(name + _SCALE, np.array(np.nan))
            fits = scale.ndim == len(shape) and all(n in (1, m) for n, m in zip(scale.shape, shape, strict=True))
            if not (fits and (np.isfinite(scale) & (scale > 0)).all()):
                raise Error(f"{source} are damaged: {name + _SCALE} is missing, misshapen or not above zero")
            return scale

        for name in points:
            if (zero_point := tensors.pop(name + _ZERO_POINT)).dtype != np.int8 or zero_point.ndim:
                raise Error(f"{source} are damaged: {name + _ZERO_POINT} is not one int8")
            activations[name] = Quantization(float(take_scale(name, ())), int(zero_point))
        for name in [name for name, values in tensors.items() if values.dtype == np.int8]:
            weights[name] = take_scale(name, tensors[name].shape)
            tensors[name] = tensors[name] * weights[name]
        like_litert = bool(tensors.pop(_LIKE_LITERT, np.array(False)).all())
        return tensors, Rounding(activations, weights, like_litert)


def kernels_of(definition: Definition) -> dict[Variable, int]:
    """The weights of each convolution and dense layer, with the axis of their output channels."""
    ops = (tensor.op for tensor in ancestry(layer.output.tensor for layer in definition.layers))
    axes = {op.weights: int(op.transposed) for op in ops if isinstance(op, Conv)}
    return {variable: axes[variable.tensor] for variable in definition.variables if variable.tensor in axes}


def weight_scale(weights: Array, axis: int) -> Array:
    """Symmetric, so that each output channel's largest weight is 127."""
    largest = np.abs(weights).max(tuple(each for each in range(weights.ndim) if each != axis), keepdims=True)
    return np.asarray(np.maximum(largest / HIGHEST, 1e-30), np.float32)


def weight_integers(weights: Array, scale: Array) -> Array:
    return np.asarray(np.rint(weights / scale).clip(LOWEST, HIGHEST), np.int8)


def weight_scales(definition: Definition, tensors: Mapping[str, Array]) -> dict[str, Array]:
    saved = {each.name: axis for each, axis in kernels_of(definition).items() if each.kind is not Kind.CONSTANT}
    return {name: weight_scale(tensors[name], axis) for name, axis in saved.items()}

"""Writes the ONNX nodes for one TensorFlow Lite operator after another."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from convgen.graph.network import Array
from convgen.importers.layer_specs import Unsupported
from convgen.importers.tflite.file import Operator, Tensor

# The bounds of the activations that an operator may end in.
BOUNDS: dict[int, tuple[float, ...]] = {1: (0.0,), 2: (-1.0, 1.0), 3: (0.0, 6.0)}


class Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.names: dict[Tensor, str] = {}
        self.op: Operator

    def __call__(self, operator: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        name = f"{self.op.outputs[0].name}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [*map(self._named, inputs)], [name], name, **attributes))
        return name

    def _named(self, given: str | ArrayLike) -> str:
        if isinstance(given, str):
            return given
        values, name = np.asarray(given), f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.float32(values) if values.dtype.kind == "f" else values, name))  # type: ignore[arg-type]
        return name

    def tensor(self, position: int) -> Tensor:
        if (tensor := self.op.inputs[position]) is None:
            raise ValueError("an operator lacks an input")
        return tensor

    def input(self, position: int = 0) -> str | Array:
        if (tensor := self.tensor(position)) not in self.names and tensor.values is None:
            raise ValueError(f'nothing computes "{tensor.name}"')
        return self.names[tensor] if tensor.values is None else tensor.values

    def inputs(self) -> list[str | Array]:
        return [*map(self.input, range(len(self.op.inputs)))]

    def constant(self, position: int) -> Array:
        if (values := self.tensor(position).values) is None:
            raise Unsupported(
                f'input {position + 1} of the {self.op.name} for "{self.op.outputs[0].name}" is no constant'
            )
        return values

    def bias(self, position: int) -> list[Array]:
        return [self.constant(position)] if any(self.op.inputs[position:]) else []

    def option(self, field: int, code: str = "i", default: float = 0) -> Any:
        return self.op.options.number(field, code, default)

    def activated(self, x: str, field: int) -> str:
        if (kind := self.option(field, "b")) in BOUNDS:
            return self("Clip", x, *BOUNDS[kind])
        if kind not in (0, 4):
            raise Unsupported(f'the {self.op.name} for "{self.op.outputs[0].name}" has an unknown activation')
        return self("Tanh", x) if kind else x

    def channels_first(self, operator: str, x: str | Array, *inputs: str | ArrayLike, **attributes: Any) -> str:
        last = len(self.op.outputs[0].shape) - 1
        x = self(operator, self("Transpose", x, perm=[0, last, *range(1, last)]), *inputs, **attributes)
        return self("Transpose", x, perm=[0, *range(2, last + 1), 1])

    def window(self) -> dict[str, Any]:
        return {
            "auto_pad": "VALID" if self.option(0, "b") else "SAME_UPPER",
            "strides": [self.option(2), self.option(1)],
        }

    def define(self, tensor: Tensor, x: str) -> None:
        if len(tensor.scale):
            if tensor.dtype.itemsize > 1:
                raise Unsupported(f'"{tensor.name}" has {8 * tensor.dtype.itemsize}-bit integers, and convgen has int8')
            numbers = tensor.scale[0], tensor.zero_point[0].astype(tensor.dtype)
            x = self("DequantizeLinear", self("QuantizeLinear", x, *numbers), *numbers)
        self.names[tensor] = x

"""One node of an ONNX graph, with the values of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from convgen.graph.network import Array
from convgen.interchange.formulas import Data, Operand
from convgen.interchange.steps import Refusal
from convgen.interchange.views import View


@dataclass
class Node:
    proto: onnx.NodeProto
    opset: int
    description: str
    inputs: list[Operand | None]
    view_of: Callable[[Data], View]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {each.name: onnx.helper.get_attribute_value(each) for each in self.proto.attribute}
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def data(self, position: int = 0) -> Data:
        operand = self.inputs[position]
        if operand is None or isinstance(operand, np.ndarray):
            raise Refusal(f"its input {position + 1} must come from the model's input, and not be a constant")
        return operand

    def view(self, position: int = 0) -> View:
        return self.view_of(self.data(position))

    def optional(self, position: int, attribute: str = "") -> Array | None:
        """A constant input. Older opsets have some of them as attributes."""
        if attribute in self.attributes:
            return np.asarray(self.attributes[attribute])
        operand = self.inputs[position] if position < len(self.inputs) else None
        if operand is not None and not isinstance(operand, np.ndarray):
            raise Refusal(f"its input {position + 1} must be a constant, but is computed from the model's input")
        return operand if operand is not None and operand.size else None

    def constant(self, position: int, attribute: str = "") -> Array:
        if (values := self.optional(position, attribute)) is None:
            raise Refusal(f"its input {position + 1} is missing")
        return values


def evaluated(proto: onnx.NodeProto, opset: int, inputs: list[Any]) -> list[Array]:
    """What the onnx package's own implementation of the node gives."""
    feeds = {name: value for name, value in zip(proto.input, inputs, strict=True) if name}
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in proto.output if name]
    graph = onnx.helper.make_graph([proto], "node", [], outputs)
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(each) for each in ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)]
    except MemoryError:
        raise
    except Exception as error:  # each operator raises kinds of its own
        raise Refusal(f"it cannot run on such inputs: {error.__cause__ or error}") from error

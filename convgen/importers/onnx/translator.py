"""Runs through an ONNX graph: what does not depend on the input is worked out, and the rest becomes steps."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from math import prod

import numpy as np
import onnx
from onnx import numpy_helper

from convgen.graph.network import Array
from convgen.importers.onnx.formulas import Data, Operand, Term
from convgen.importers.onnx.graph import Graph, sorted_nodes
from convgen.importers.onnx.layer_nodes import MOST_ELEMENTS, Shape, Step, Unsupported, check_size
from convgen.importers.onnx.nodes import MALFORMED, NEVER_FOLDED, Node, evaluated, inferred_shapes
from convgen.importers.onnx.operators import MOVING, PARTS, RULES
from convgen.importers.onnx.patterns import layers_for
from convgen.importers.onnx.views import CHANNELS_FIRST, View
from convgen.language.source import printable, shortened

_RULES = RULES | PARTS
_KEEP_WHOLE_NUMBERS = (*MOVING, "Identity", "Pad")


class _Lost(Exception):
    """Nothing is known of a tensor behind a refused node, not even its shape."""


class Translator:
    """After a refusal it goes on with a stand-in, so that `problems` has them all."""

    def __init__(self, graph: Graph, channel_axis: int, progress: Callable[[], object], is_bgr: bool = False) -> None:
        self.problems: dict[str, str] = {}  # the reason for each node
        self.input_axis = self.output_axis = channel_axis
        self.output: Step | None = None
        self._graph = graph
        self._values: dict[str, Operand | None] = dict(graph.constants)
        self._constants = {"", *graph.constants}  # also those whose values a refusal has lost
        self._whole_numbers = {graph.input} if graph.takes_whole_numbers else set()
        self._in_larger_batch: dict[str, Array] = {}  # constants that depend on a dynamic batch
        source = self._stand_in(graph.shape, "input")
        self._values[graph.input] = source.moved(partial(np.flip, axis=channel_axis)) if is_bgr else source
        for proto in graph.nodes:
            self._run([proto])
            progress()
        self._finish(self._values.get(graph.output))

    def _stand_in(self, shape: Shape, kind: str = "refused") -> View:
        batch = self._graph.batch
        if len(shape) < 2 or shape[0] != batch:
            return View.of(_source(kind, (prod(shape) // batch,)), batch).reshaped(shape)
        own = np.moveaxis(np.broadcast_to(0, shape), self.input_axis, 1).shape[1:]
        return View.of(_source(kind, own), batch).with_axis(1, self.input_axis)

    def _finish(self, result: Operand | None) -> None:
        try:
            if isinstance(result, np.ndarray):
                raise Unsupported("it does not depend on the input")
            if result is not None:
                view = self._view_of(result)
                if len(view.shape) < 2 or (view.shape[0] != view.batch == 1 and len(view.shape) < 4):
                    view = view.reshaped((1, *view.shape) if view.batch == 1 else (-1, 1))  # a squeezed batch
                if not view.step.shape[1:] and view.index.size == view.batch * max(view.shape[1:], default=1):
                    view = view.reshaped((view.shape[0], -1))  # 1000x1x1 scores are flat
                self.output_axis = view.channel_axis(self.input_axis)
                self.output = view.with_axis(self.output_axis, 1).arranged()
                if view.index.ndim == 2:
                    self.output_axis = CHANNELS_FIRST
        except Unsupported as refusal:
            self._refuse(refusal, "the output")
        except _Lost:
            pass

    def _refuse(self, refusal: Unsupported, node: str) -> None:
        self.problems.setdefault(refusal.node or node, printable(shortened(refusal.reason, 200)))

    def _view_of(self, data: Data) -> View:
        if isinstance(data, View):
            return data
        if data.view is None:
            try:
                data.view = layers_for(data, self._view_of)
            except Unsupported as refusal:
                self._refuse(refusal, data.node)
                data.view = self._in_place_of(data.shape, data.operands)
        return data.view

    def _in_place_of(self, shape: Shape, inputs: Iterable[Operand | None]) -> View:
        """With the layout of an input of that shape, if there is one."""
        for operand in inputs:
            if isinstance(operand, View | Term) and operand.shape == shape:
                return self._view_of(operand)
        if shape[:1] != (self._graph.batch,) or len(shape) > 4 or prod(shape) > MOST_ELEMENTS:
            raise _Lost
        return self._stand_in(shape)

    def _run(self, nodes: Sequence[onnx.NodeProto]) -> None:
        for proto in nodes:
            inputs = [self._values.get(each) for each in proto.input]
            node = Node(proto, self._graph.opset, inputs, self._view_of)
            results: Sequence[Operand] = ()
            with suppress(_Lost):
                try:
                    results = self._results(node)
                except Unsupported as refusal:
                    self._refuse(refusal, node.description)
                    results = [self._in_place_of(shape, inputs) for shape in _output_shapes(node)]
            self._values |= dict.fromkeys(filter(None, proto.output))
            for output, value in zip(proto.output, results, strict=False):
                self._values[output] = value if output else None
                self._constants.update([output] if isinstance(value, np.ndarray) else [])

    def _results(self, node: Node) -> Sequence[Operand]:
        proto, operator = node.proto, node.proto.op_type
        if missing := [name for name in proto.input if name and name not in self._values]:
            raise Unsupported(f'no node gives its input "{missing[0]}"')
        is_constant = operator in ("Shape", "Size") or self._constants.issuperset(proto.input)
        if is_constant and operator != "If":
            self._constants.update(proto.output)
        if proto.domain or operator in NEVER_FOLDED or not (is_constant or operator in _RULES):
            raise Unsupported("convgen has no layer for this operator")
        if any(self._values[name] is None for name in proto.input if name):
            raise _Lost
        try:
            if operator == "If":
                return self._branch(node)
            self._check(proto)
            _line_up(node)
            if operator in ("Shape", "Size"):
                return [self._measured(node)]
            if is_constant or (operator == "CastLike" and isinstance(node.inputs[0], np.ndarray)):
                return self._folded(node)
            return self._computed(node)
        except MALFORMED as error:
            raise Unsupported(f"it is malformed: {error}") from error

    def _check(self, proto: onnx.NodeProto) -> None:
        """No attribute may go unnoticed."""
        if proto.op_type not in ("Constant", "Erfc") and not any(each.HasField("g") for each in proto.attribute):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self._graph.opset}
            onnx.checker.check_node(proto, context)

    def _branch(self, node: Node) -> Sequence[Operand]:
        if self._changes_with_the_batch(node.proto.input[0]):
            raise Unsupported("its result depends on the size of the batch")
        branch = node.get("then_branch" if node.constant(0).all() else "else_branch")
        if not isinstance(branch, onnx.GraphProto):
            raise Unsupported("it is malformed: a branch is missing")
        self._values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in branch.initializer}
        self._constants.update(tensor.name for tensor in branch.initializer)
        self._run(sorted_nodes(branch))
        results = [self._values.get(output.name) for output in branch.output]
        if any(result is None for result in results):
            raise _Lost
        return [result for result in results if result is not None]

    def _measured(self, node: Node) -> Array:
        def measure(shape: Sequence[int]) -> Array:
            sizes = np.array(shape, np.int64)
            part = sizes[node.get("start") : node.get("end")]
            return np.array(sizes.prod()) if node.proto.op_type == "Size" else part

        shape = np.shape(node.inputs[0]) if isinstance(node.inputs[0], np.ndarray) else node.data().shape
        if self._graph.has_dynamic_batch and shape and not isinstance(node.inputs[0], np.ndarray):
            self._in_larger_batch[node.proto.output[0]] = measure([2 * shape[0], *shape[1:]])
        return measure(shape)

    def _folded(self, node: Node) -> list[Array]:
        proto = node.proto
        if proto.op_type == "Constant" and "value" in node.attributes:
            return [numpy_helper.to_array(node.get("value"))]
        inputs = [np.float32(0) if isinstance(each, View | Term) else each for each in node.inputs]  # for CastLike
        if any(name in self._in_larger_batch for name in proto.input):
            others = [self._in_larger_batch.get(name, value) for name, value in zip(proto.input, inputs, strict=True)]
            with suppress(Unsupported):
                self._in_larger_batch |= zip(proto.output, evaluated(proto, node.opset, others), strict=False)
        return evaluated(proto, node.opset, inputs)

    def _computed(self, node: Node) -> Sequence[Data]:
        proto, operator = node.proto, node.proto.op_type
        if self._whole_numbers.intersection(proto.input) and operator not in ("Cast", "CastLike"):
            if operator not in _KEEP_WHOLE_NUMBERS:
                raise Unsupported("it computes with whole numbers, and layers work in floats")
            self._whole_numbers.update(proto.output)
        if operator not in (*MOVING, "Resize") and any(map(self._changes_with_the_batch, proto.input)):
            raise Unsupported("its result depends on the size of the batch")
        result = _RULES[operator](node)
        results = [result] if isinstance(result, View | Term) else result
        if used := [name for name in proto.output[len(results) :] if name in self._graph.readers]:
            raise Unsupported(f'only its first output has a layer, and not "{used[0]}"')
        if any(0 in each.shape for each in results):  # operands that do not broadcast also show here
            raise Unsupported("it gives an empty tensor")
        for each in results:
            check_size(each.shape)
        if isinstance(result, Term) and self._graph.readers[proto.output[0]] > 1:
            result.is_shared = True
        return results

    def _changes_with_the_batch(self, name: str) -> bool:
        """In its values, and not only in its shape."""
        value, other = self._values.get(name), self._in_larger_batch.get(name)
        return isinstance(value, np.ndarray) and other is not None and np.setxor1d(value, other).size > 0


def _line_up(node: Node) -> None:
    """Before opset 7, an attribute said where the shapes of two operands line up."""
    if node.get("broadcast") and "axis" in node.attributes:
        values = node.constant(1)
        spare = len(getattr(node.inputs[0], "shape", ())) - node.get("axis") - values.ndim
        node.inputs[1] = values.reshape(*values.shape, *[1] * spare)


def _output_shapes(node: Node) -> list[Shape]:
    """Of a refused node that reads the model's data."""
    if not any(isinstance(value, View | Term) for value in node.inputs):
        raise _Lost
    shapes = inferred_shapes(node.proto, node.opset, node.inputs)
    if list(shapes) != list(node.proto.output) or not all(min(shape, default=0) > 0 for shape in shapes.values()):
        raise _Lost
    return list(shapes.values())


def _source(kind: str, shape: Shape) -> Step:
    return Step(kind, (), shape, {"shape": shape}, {"mean": np.zeros(shape[0]), "std": np.ones(shape[0])})

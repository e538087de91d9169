"""Walks an ONNX graph. Nodes that do not depend on the input are constant-folded, and the rest become layers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from math import prod

import numpy as np
import onnx
from onnx import numpy_helper

from convgen.graph.network import Array
from convgen.importers.layer_specs import MAX_ELEMENTS, LayerSpec, Shape, Unsupported, check_size, unscaled_input
from convgen.importers.names import with_outputs
from convgen.importers.onnx.formulas import Data, Operand, Term
from convgen.importers.onnx.graph import Graph, sorted_nodes
from convgen.importers.onnx.nodes import MALFORMED, NEVER_FOLDED, Node, evaluated, inferred_shapes
from convgen.importers.onnx.operators import LAYOUT_OPERATORS, RULES
from convgen.importers.onnx.patterns import layers_for
from convgen.importers.views import CHANNELS_LAST, View
from convgen.language.source import printable, shortened
from convgen.layers.arguments import MAX_SPATIAL_AXES

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_KEEP_INTEGERS = (*LAYOUT_OPERATORS, "Identity", "Pad")
_HAVE_WEIGHTS = (  # as their second input
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"),
    *(f"{kind}Normalization" for kind in ("Batch", "Instance", "Group", "Layer")),
)


class _UnknownShape(Exception):
    """A tensor follows an unsupported node, and not even its shape is known."""


class Translator:
    """Continues past an unsupported node with a placeholder, so that `problems` lists them all."""

    def __init__(self, graph: Graph, channel_axis: int, progress: Callable[[], object], is_bgr: bool = False) -> None:
        self.problems: dict[str, str] = {}  # the reason for each node
        self.input_axis = channel_axis
        self.last_outputs: list[str] = []  # those that have their channels last
        self.output: LayerSpec | None = None  # see `with_outputs`
        self._graph = graph
        self._values: dict[str, Operand | None] = dict(graph.constants)
        self._constants = {"", *graph.constants}  # includes the outputs of unsupported constant nodes
        self._integers = {name for name, each in graph.inputs.items() if each.element_type not in _FLOATS}
        self._at_double_batch: dict[str, Array] = {}  # exposes constants that depend on a dynamic batch
        self._rearranged = {
            proto.output[0]: proto.input[0]
            for proto in graph.nodes
            if proto.op_type in ("Transpose", "Cast") and proto.input and proto.output
        }
        for name, (shape, _) in graph.inputs.items():
            source = self._placeholder(shape, "input")
            source.layer.arguments["name"], is_flipped = name, is_bgr and len(shape) == len(graph.main_input.shape)
            self._values[name] = source.moved(partial(np.flip, axis=channel_axis)) if is_flipped else source
        for proto in graph.nodes:
            self._run([proto])
            progress()
        ends = [(name, end) for name in graph.outputs if (end := self._finish(name))]
        self.output = with_outputs(ends) if len(ends) == len(graph.outputs) else None

    def _placeholder(self, shape: Shape, kind: str = "unsupported") -> View:
        batch = self._graph.batch
        if len(shape) < 2 or shape[0] != batch:
            return View.of(unscaled_input((prod(shape) // batch,), kind), batch).reshaped(shape)
        own = np.moveaxis(np.broadcast_to(0, shape), self.input_axis, 1).shape[1:]
        return View.of(unscaled_input(own, kind), batch).with_axis(1, self.input_axis)

    def _finish(self, name: str) -> LayerSpec | None:
        result = self._values.get(name)
        try:
            if isinstance(result, np.ndarray):
                raise Unsupported("it does not depend on the input")
            if result is not None:
                view = self._view_of(result)
                if len(view.shape) < 2 or (view.shape[0] != view.batch == 1 and len(view.shape) < 4):
                    view = view.reshaped((1, *view.shape) if view.batch == 1 else (-1, 1))  # a squeezed batch
                if not view.layer.shape[1:] and view.index.size == view.batch * max(view.shape[1:], default=1):
                    view = view.reshaped((view.shape[0], -1))  # 1000x1x1 scores are flat
                axis = view.channel_axis(self.input_axis)
                self.last_outputs += [name] * (axis == CHANNELS_LAST and view.index.ndim != 2)
                return view.with_axis(axis, 1).to_layer()
        except Unsupported as error:
            self._report(error, "the output" + f' "{printable(shortened(name))}"' * (len(self._graph.outputs) > 1))
        except _UnknownShape:
            pass
        return None

    def _report(self, error: Unsupported, node: str) -> None:
        self.problems.setdefault(error.node or node, printable(shortened(error.reason, 200)))

    def _view_of(self, data: Data) -> View:
        if isinstance(data, View):
            return data
        if data.view is None:
            try:
                data.view = layers_for(data, self._view_of)
            except Unsupported as error:
                self._report(error, data.node)
                data.view = self._placeholder_for(data.shape, data.operands)
        return data.view

    def _placeholder_for(self, shape: Shape, inputs: Iterable[Operand | None]) -> View:
        """Takes the layout of an input of the same shape, if there is one."""
        for operand in inputs:
            if isinstance(operand, View | Term) and operand.shape == shape:
                return self._view_of(operand)
        if shape[:1] != (self._graph.batch,) or len(shape) > 2 + MAX_SPATIAL_AXES or prod(shape) > MAX_ELEMENTS:
            raise _UnknownShape
        return self._placeholder(shape)

    def _run(self, nodes: Sequence[onnx.NodeProto]) -> None:
        for proto in nodes:
            inputs = [self._values.get(each) for each in proto.input]
            node = Node(proto, self._graph.opset, inputs, self._view_of)
            results: Sequence[Operand] = ()
            with suppress(_UnknownShape):
                try:
                    results = self._results(node)
                except Unsupported as error:
                    self._report(error, node.description)
                    results = [self._placeholder_for(shape, inputs) for shape in _output_shapes(node)]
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
        if proto.domain or operator in NEVER_FOLDED or not (is_constant or operator in RULES):
            raise Unsupported("convgen has no layer for this operator")
        if any(self._values[name] is None for name in proto.input if name):
            raise _UnknownShape
        try:
            if operator == "If":
                return self._inline_if(node)
            self._check(proto)
            _legacy_broadcast(node)
            if operator in ("Shape", "Size"):
                return [self._shape_or_size(node)]
            if is_constant or (operator == "CastLike" and isinstance(node.inputs[0], np.ndarray)):
                return self._fold_constant(node)
            return self._apply_rule(node)
        except MALFORMED as error:
            raise Unsupported(f"it is malformed: {error}") from error

    def _check(self, proto: onnx.NodeProto) -> None:
        """Validates the node against its schema, so that no unknown attribute is silently ignored."""
        if proto.op_type not in ("Constant", "Erfc") and not any(each.HasField("g") for each in proto.attribute):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self._graph.opset}
            onnx.checker.check_node(proto, context)

    def _inline_if(self, node: Node) -> Sequence[Operand]:
        if self._depends_on_batch(node.proto.input[0]):
            raise Unsupported("its result depends on the size of the batch")
        branch = node.get("then_branch" if node.constant(0).all() else "else_branch")
        if not isinstance(branch, onnx.GraphProto):
            raise Unsupported("it is malformed: a branch is missing")
        self._values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in branch.initializer}
        self._constants.update(tensor.name for tensor in branch.initializer)
        self._run(sorted_nodes(branch))
        results = [self._values.get(output.name) for output in branch.output]
        if len(known := [result for result in results if result is not None]) < len(results):
            raise _UnknownShape
        return known

    def _shape_or_size(self, node: Node) -> Array:
        def measure(shape: Sequence[int]) -> Array:
            sizes = np.array(shape, np.int64)
            part = sizes[node.get("start") : node.get("end")]
            return np.array(sizes.prod()) if node.proto.op_type == "Size" else part

        shape = np.shape(node.inputs[0]) if isinstance(node.inputs[0], np.ndarray) else node.data().shape
        if self._graph.has_dynamic_batch and shape and not isinstance(node.inputs[0], np.ndarray):
            self._at_double_batch[node.proto.output[0]] = measure([2 * shape[0], *shape[1:]])
        return measure(shape)

    def _fold_constant(self, node: Node) -> list[Array]:
        proto = node.proto
        if proto.op_type == "Constant" and "value" in node.attributes:
            return [numpy_helper.to_array(node.get("value"))]
        inputs = [np.float32(0) if isinstance(each, View | Term) else each for each in node.inputs]  # for CastLike
        if any(name in self._at_double_batch for name in proto.input):
            others = [self._at_double_batch.get(name, value) for name, value in zip(proto.input, inputs, strict=True)]
            with suppress(Unsupported):
                self._at_double_batch |= zip(proto.output, evaluated(proto, node.opset, others), strict=False)
        return evaluated(proto, node.opset, inputs)

    def _apply_rule(self, node: Node) -> Sequence[Data]:
        proto, operator = node.proto, node.proto.op_type
        if self._integers.intersection(proto.input) and operator not in ("Cast", "CastLike"):
            if operator not in _KEEP_INTEGERS:
                raise Unsupported("it computes with whole numbers, and layers work in floats")
            self._integers.update(proto.output)
        if operator not in (*LAYOUT_OPERATORS, "Resize") and any(map(self._depends_on_batch, proto.input)):
            raise Unsupported("its result depends on the size of the batch")
        result = RULES[operator](node)
        results = [result] if isinstance(result, View | Term) else result
        if used := [name for name in proto.output[len(results) :] if name in self._graph.consumers]:
            raise Unsupported(f'only its first output has a layer, and not "{used[0]}"')
        if any(0 in each.shape for each in results):  # `shape` also raises if the operands do not broadcast
            raise Unsupported("it gives an empty tensor")
        for each in results:
            check_size(each.shape)
        if operator in _HAVE_WEIGHTS and isinstance(result, View):
            result.layer.origins = result.layer.origins or {"weight": self._origin(proto.input[1])}
        if isinstance(result, Term) and self._graph.consumers[proto.output[0]] > 1:
            result.is_shared = True
        return results

    def _origin(self, name: str) -> str:
        """The constant that was transposed or cast into this one. By `Identity`, PyTorch marks an equal copy."""
        return self._origin(self._rearranged[name]) if name in self._rearranged else name

    def _depends_on_batch(self, name: str) -> bool:
        """Whether a constant's values, and not just its shape, depend on the batch size."""
        value, other = self._values.get(name), self._at_double_batch.get(name)
        return isinstance(value, np.ndarray) and other is not None and np.setxor1d(value, other).size > 0


def _legacy_broadcast(node: Node) -> None:
    """Before opset 7, the `axis` attribute said how the second operand broadcasts."""
    if node.get("broadcast") and "axis" in node.attributes:
        values = node.constant(1)
        trailing = len(getattr(node.inputs[0], "shape", ())) - node.get("axis") - values.ndim
        node.inputs[1] = values.reshape(*values.shape, *[1] * trailing)


def _output_shapes(node: Node) -> list[Shape]:
    """The inferred output shapes of an unsupported node that depends on the model's input."""
    if not any(isinstance(value, View | Term) for value in node.inputs):
        raise _UnknownShape
    shapes = inferred_shapes(node.proto, node.opset, node.inputs)
    if list(shapes) != list(node.proto.output) or not all(min(shape, default=0) > 0 for shape in shapes.values()):
        raise _UnknownShape
    return list(shapes.values())

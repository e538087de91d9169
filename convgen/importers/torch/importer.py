"""From a PyTorch module to a model file and its weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Interpreter, Node

from convgen.errors import Error
from convgen.graph.network import Array
from convgen.importers.layer_specs import LayerSpec, Unsupported
from convgen.importers.printer import model_text
from convgen.importers.relative_sizes import with_relative_sizes
from convgen.importers.torch.parameters import Parameters, fixed_statistics
from convgen.importers.torch.specialization import Specialization, name_of, specialize
from convgen.importers.torch.translator import Translator


def imported(module: object, example: Any) -> tuple[str, list[LayerSpec]]:
    """The text, and its layers with their weights."""
    if not isinstance(module, torch.nn.Module):
        raise Error(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    name, tensors = type(module).__name__, [*module.parameters(), *module.buffers()]
    if not isinstance(example, torch.Tensor | np.ndarray) or example.ndim < 2 or 0 in example.shape:
        raise Error("the example must be one tensor or array that the module takes, with the batch as its first axis")
    if device := next((each.device for each in tensors if not each.is_cpu), None):
        raise Error(f"{name} has tensors on {device}. Move it with module.cpu()")
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), torch.get_default_dtype())
    example = torch.as_tensor(example).detach().to("cpu", dtype, copy=True)
    fixed, names = fixed_statistics(module), {id(each): name for name, each in module.named_parameters()}
    try:
        with _evaluating(module):
            captured, inputs = _captured(module, example)
            graph = specialize(captured, inputs)
            given = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
            layers = with_relative_sizes(_translated(graph, given, example, Parameters(given, fixed, names)))
    except Unsupported as error:
        raise Error(f"cannot convert {name}: {error.reason}") from None
    return model_text(
        layers, [f"Converted from the PyTorch module {name}."], ["precision float64"] * (dtype == torch.float64)
    ), layers


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        for each, was_training in modes.items():
            each.training = was_training


def _captured(module: torch.nn.Module, example: torch.Tensor) -> tuple[GraphModule, Sequence[Any]]:
    calls = []

    def backend(graph: GraphModule, _: object) -> Any:
        def run(*inputs: Any) -> Any:
            calls.append((graph, inputs))
            return graph(*(each.clone() if each is example else each for each in inputs))

        return run

    def forward(x: torch.Tensor) -> Any:
        return module(x)

    try:
        output = torch.compile(forward, backend=backend, fullgraph=True, dynamic=False)(example)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise Unsupported(f"PyTorch cannot trace it as one graph: {str(error).strip().splitlines()[0]}") from error
    finally:
        # Or each module would count against the limit on recompiling.
        torch._dynamo.reset_code(forward.__code__)  # type: ignore[attr-defined]
    if not isinstance(output, torch.Tensor):
        raise Unsupported(f"it gives a {type(output).__name__}. Wrap it in a module that gives one tensor")
    if not calls:
        raise Unsupported("it has no layers")
    return calls[0]


def _translated(
    graph: Specialization, given: Mapping[Node, Any], example: torch.Tensor, parameters: Parameters
) -> list[LayerSpec]:
    *nodes, output = graph.graph.nodes
    if lost := next((node for node in nodes if node.op != "placeholder" and node not in graph.info), None):
        raise Unsupported(f"`{name_of(lost)}` cannot be traced")
    dependent = {node for node, value in given.items() if value is example}
    interpreter = Interpreter(graph.root, garbage_collect_values=False, graph=graph.graph)
    interpreter.env = {node: value.clone() for node, value in given.items() if isinstance(value, torch.Tensor)}
    constants: dict[Node, Array] = {}
    translator, visible = Translator(graph, constants, parameters.trains), graph.visible_mutations()
    for node in (each for each in nodes if each not in given):
        if dependent.isdisjoint(node.all_input_nodes):
            interpreter.env[node] = interpreter.run_node(node)
            continue
        for each in (each for each in node.all_input_nodes if each not in dependent):
            if isinstance(value := interpreter.env[each], torch.Tensor):
                constants[each] = value.double().numpy().copy()
        dependent.add(node)
        try:
            if node in visible:
                raise Unsupported("it changes a tensor in place that is also read through a view")
            translator.accept(node, translator.translated(node))
        except Unsupported as error:
            raise Unsupported(f"`{name_of(node)}`{_place(node)}: {error.reason}") from None
    if len(results := output.all_input_nodes) != 1 or results[0] not in translator.views:
        raise Unsupported("it must give one tensor that depends on its input, and keep no other")
    return parameters.layers(translator.views[results[0]].to_layer(), translator.weights)


def _place(node: Node) -> str:
    names = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    path = names[-1].partition("]")[2].lstrip(".") if names else ""
    return f" in {path}" * bool(path)

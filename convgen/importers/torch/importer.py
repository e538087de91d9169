"""From a PyTorch module to a model file and its weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Interpreter, Node

from convgen.errors import Error
from convgen.graph.network import Array
from convgen.importers.layer_specs import LayerSpec, Unsupported
from convgen.importers.names import with_outputs
from convgen.importers.printer.model_file import model_text
from convgen.importers.relative_sizes import with_relative_sizes
from convgen.importers.torch.parameters import Parameters, fixed_statistics
from convgen.importers.torch.specialization import Specialization, name_of, specialize
from convgen.importers.torch.translator import Translator

_MUST_GIVE = "it must give tensors that it computes from its inputs, and keep no other"


def imported(module: object, example: Any) -> tuple[str, list[LayerSpec]]:
    """The text, and its layers with their weights."""
    if not isinstance(module, torch.nn.Module):
        raise Error(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    name, tensors = type(module).__name__, [*module.parameters(), *module.buffers()]
    examples = _named_examples(module, example)
    if device := next((each.device for each in tensors if not each.is_cpu), None):
        raise Error(f"{name} has tensors on {device}. Move it with module.cpu()")
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), torch.get_default_dtype())
    examples = {key: torch.as_tensor(each).detach().to("cpu", dtype, copy=True) for key, each in examples.items()}
    fixed, names = fixed_statistics(module), {id(each): name for name, each in module.named_parameters()}
    try:
        with _evaluating(module):
            captured, inputs, places = _captured(module, examples, by_keyword=isinstance(example, Mapping))
            graph = specialize(captured, inputs)
            given = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
            layers = with_relative_sizes(_translated(graph, given, examples, places, Parameters(given, fixed, names)))
    except Unsupported as error:
        raise Error(f"cannot convert {name}: {error.reason}") from None
    return model_text(
        layers, [f"Converted from the PyTorch module {name}."], ["precision float64"] * (dtype == torch.float64)
    ), layers


def _named_examples(module: torch.nn.Module, example: Any) -> dict[str, Any]:
    """By the names of `forward`'s parameters."""
    if isinstance(example, Mapping):
        examples = dict(example)
    else:
        given = example if isinstance(example, tuple | list) else [example]
        own = (each for each in signature(module.forward).parameters.values() if each.kind is not each.VAR_POSITIONAL)
        names = [*(each.name for each in own), *(f"input{number}" for number in range(len(given)))]
        examples = dict(zip(names, given, strict=False))
    are_batches = (
        isinstance(each, torch.Tensor | np.ndarray) and each.ndim > 1 and 0 not in each.shape
        for each in examples.values()
    )
    if not examples or not all(are_batches):
        raise Error(
            "the example must be one tensor or array that the module takes, with the batch as its first axis, "
            "or a tuple or dict of such"
        )
    return examples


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


def _captured(
    module: torch.nn.Module, examples: Mapping[str, torch.Tensor], *, by_keyword: bool
) -> tuple[GraphModule, Sequence[Any], list[tuple[str, int]]]:
    """The graph, its arguments, and for each of the module's outputs its name and its place among the graph's."""
    calls = []

    def backend(graph: GraphModule, _: object) -> Any:
        def run(*inputs: Any) -> Any:
            results = graph(*(each.clone() if _name_of_example(each, examples) else each for each in inputs))
            calls.append((graph, inputs, results))
            return results

        return run

    def forward(*arguments: torch.Tensor, **keywords: torch.Tensor) -> Any:
        return module(*arguments, **keywords)

    try:
        compiled = torch.compile(forward, backend=backend, fullgraph=True, dynamic=False)
        output = compiled(**examples) if by_keyword else compiled(*examples.values())
    except torch._dynamo.exc.TorchDynamoException as error:
        raise Unsupported(f"PyTorch cannot trace it as one graph: {str(error).strip().splitlines()[0]}") from error
    finally:
        # Or each module would count against the limit on recompiling.
        torch._dynamo.reset_code(forward.__code__)  # type: ignore[attr-defined]
    if not calls:
        raise Unsupported("it has no layers")
    (graph, inputs, results), outputs = calls[0], dict(_named_outputs(output, ""))
    places = [(name, at) for name, each in outputs.items() for at, result in enumerate(results) if result is each]
    if len(places) != len(outputs) or len({at for _, at in places}) != len(results):
        raise Unsupported(_MUST_GIVE)
    return graph, inputs, places


def _name_of_example(value: object, examples: Mapping[str, torch.Tensor]) -> str | None:
    return next((name for name, each in examples.items() if each is value), None)


def _named_outputs(output: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """By their keys or fields, or else as `output0`, `output1`."""
    if isinstance(output, torch.Tensor):
        yield name, output
    elif isinstance(output, Mapping) or hasattr(output, "_asdict"):
        for key, each in (output if isinstance(output, Mapping) else output._asdict()).items():
            yield from _named_outputs(each, f"{name}_{key}" if name else str(key))
    elif isinstance(output, tuple | list):
        for number, each in enumerate(output):
            yield from _named_outputs(each, f"{name}_{number}" if name else f"output{number}")
    elif output is not None:
        raise Unsupported(f"it gives a value of type {type(output).__name__}. Wrap it in a module that gives tensors")


def _translated(
    graph: Specialization,
    given: Mapping[Node, Any],
    examples: Mapping[str, torch.Tensor],
    places: Sequence[tuple[str, int]],
    parameters: Parameters,
) -> list[LayerSpec]:
    *nodes, output = graph.graph.nodes
    if lost := next((node for node in nodes if node.op != "placeholder" and node not in graph.info), None):
        raise Unsupported(f"`{name_of(lost)}` cannot be traced")
    sources = {node: name for node, value in given.items() if (name := _name_of_example(value, examples))}
    dependent = set(sources)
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
    results: Any = output.args[0]
    if not places or any(results[at] not in translator.views for _, at in places):
        raise Unsupported(_MUST_GIVE)
    for node, view in translator.inputs.items():
        view.layer.arguments["name"] = sources[node]
    ends = [(name, translator.views[results[at]].to_layer()) for name, at in places]
    return parameters.layers(with_outputs(ends), translator.weights)


def _place(node: Node) -> str:
    names = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    path = names[-1].partition("]")[2].lstrip(".") if names else ""
    return f" in {path}" * bool(path)

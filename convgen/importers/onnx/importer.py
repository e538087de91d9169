"""From an ONNX file to a model file and its weights."""

from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
import onnx

from convgen.data.schema import Schema
from convgen.errors import Error
from convgen.importers.folding import folded
from convgen.importers.layer_specs import LayerSpec, Shape, Unsupported
from convgen.importers.names import named_weights
from convgen.importers.onnx.graph import Graph, graph_of, quoted
from convgen.importers.onnx.input_scaling import Metadata
from convgen.importers.onnx.own_layers import OwnLayers
from convgen.importers.onnx.problems import format_problems, output_hint
from convgen.importers.onnx.quantized import with_real_numbers
from convgen.importers.onnx.result import Imported, names_fit
from convgen.importers.onnx.shape_check import check_shapes
from convgen.importers.onnx.translator import Translator
from convgen.importers.printer.model_file import model_text
from convgen.importers.relative_sizes import with_relative_sizes
from convgen.importers.rounding import FROM_LITERT, rounding_of, without_rounds
from convgen.importers.tying import untied, with_ties
from convgen.importers.views import CHANNELS_FIRST, CHANNELS_LAST
from convgen.language import Definition, parse_model
from convgen.language.settings import main_shape
from convgen.language.source import printable
from convgen.layers.arguments import format_shape
from convgen.quantization.lowering import lower
from convgen.runs.run_folder import WEIGHTS
from convgen.util.progress import bar

_SHAPE_CHECK_FROM = 2**19  # input elements; below this, translation is quick and lists all the problems
_MAX_LIKELY_CHANNELS = 2**18  # a longer axis is not tried as the channel axis
_WEIGHTS_COMPARED = 16


def imported(
    model: onnx.ModelProto,
    path: Path,
    *,
    shape: Shape | None = None,
    output: str | None = None,
    channels_last: bool | None = None,
    is_bgr: bool | None = None,
    normalize: str | None = None,
    white: float | None = None,
) -> Imported:
    """`path` is the file that the model came from. The keywords are the options of `convgen import`."""
    try:
        metadata, is_litert = Metadata.of(model), model.producer_name == FROM_LITERT
        is_bgr = metadata.is_bgr if is_bgr is None else is_bgr
        own = OwnLayers.of(model, shape, output)
        graph = graph_of(with_real_numbers(own.model), shape, output)
        if prod(graph.main_input.shape) >= _SHAPE_CHECK_FROM:
            check_shapes(graph)
        translator, layers = _translate(graph, _channel_axes(graph, channels_last, is_litert), is_bgr)
        layers = own.restored(layers)
        shapes = [each.shape for each in layers if each.kind == "input"]
        if is_bgr and (odd := [each for each in shapes if len(each) == len(main_shape(shapes)) and each[0] != 3]):
            raise Error(f"BGR has three channels, and its input is {format_shape(odd[0])}")
        result = _model(translator, layers, graph, path, is_litert=is_litert, as_floats=False)
        if obstacle := _obstacle_to_int8(result):
            result = _model(translator, layers, graph, path, is_litert=is_litert, as_floats=True)
            result = replace(result, remark=f"It is a float model, as not all of the file computes in int8: {obstacle}")
        is_truncated = graph.outputs != tuple(each.name for each in own.model.graph.output)
        schema = _schema(metadata.schema, translator, result.definition, is_truncated)
    except Unsupported as error:
        reason = format_problems({error.node: error.reason}) if error.node else error.reason
        raise Error(f"cannot import {path}: {reason}") from None
    except Error as error:
        raise Error(f"cannot import {path}: {error}") from error
    except RecursionError:
        raise Error(f"cannot import {path}: its nodes are nested or chained too deeply") from None
    white = white or (255 if graph.main_input.element_type == onnx.TensorProto.UINT8 else None)
    return replace(result, schema=schema, is_bgr=is_bgr).with_scaling(metadata, normalize, white)


def _model(
    translator: Translator, layers: list[LayerSpec], graph: Graph, path: Path, *, is_litert: bool, as_floats: bool
) -> Imported:
    layers, points = without_rounds(layers, as_floats=as_floats)
    layers = with_relative_sizes(layers if points else _tied(layers))
    remark = "" if points else _remark_on_copies(layers)
    definition = parse_model(_model_text(translator, layers, graph, path, remark), Path(f"{path.stem}.net"))
    precision = np.float64 if graph.main_input.element_type == onnx.TensorProto.DOUBLE else np.float32
    tensors = named_weights(definition, layers, precision)
    if broken := [name for name, values in tensors.items() if not np.isfinite(values).all()]:
        raise Error(f"the weights that would be {broken[0]} hold NaN or infinity")
    rounding = rounding_of(definition, tensors, [*map(points.get, layers)], is_litert) if points else None
    ends_are_last = translator.input_axis == CHANNELS_LAST, bool(translator.last_outputs)
    return Imported(definition, tensors, Schema(), *ends_are_last, rounding=rounding, remark=remark)


def _obstacle_to_int8(result: Imported) -> Error | None:
    try:
        if result.rounding:
            lower(result.definition, result.tensors, result.rounding, result.definition.output_tensors)
    except Error as error:
        return error
    return None


def _channel_axes(graph: Graph, channels_last: bool | None, is_litert: bool) -> list[int]:
    """Where the input may have its channels, the likelier first. A file does not say."""
    sample = graph.main_input.shape[1:]
    if len(sample) < 2 or channels_last is not None:
        return [CHANNELS_LAST if channels_last and len(sample) > 1 else CHANNELS_FIRST]
    if is_litert:  # an image model that was converted from PyTorch has them first
        return [CHANNELS_LAST, CHANNELS_FIRST][: 2 if len(sample) == 3 and sample[0] <= 4 < sample[2] else 1]
    axes = [CHANNELS_FIRST, CHANNELS_LAST][:: -1 if len(sample) == 3 and sample[2] <= 4 < sample[0] else 1]
    return axes[: 1 if graph.main_input.shape[axes[1]] > _MAX_LIKELY_CHANNELS else 2]


def _translate(graph: Graph, axes: list[int], is_bgr: bool) -> tuple[Translator, list[LayerSpec]]:
    """Of the input's possible channel axes, the right one needs the fewest layers."""
    attempts = []
    for axis in axes:
        with bar("importing", len(graph.nodes), " nodes") as progress:
            translator = Translator(graph, axis, progress.update, is_bgr)
        layers = folded(translator.output) if translator.output and not translator.problems else []
        attempts.append((translator, layers))
        may_fix_layout = any(layer.kind in ("reshape", "permute") or layer.arguments.get("frozen") for layer in layers)
        if layers and not may_fix_layout:
            break
    translator, layers = min(attempts, key=lambda each: (len(each[0].problems), len(each[1])))
    if translator.problems:
        raise Error(format_problems(translator.problems) + output_hint(translator, graph))
    return translator, layers


def _tied(layers: list[LayerSpec]) -> list[LayerSpec]:
    """Exporters merge tensors that are merely equal, so weights that an initialiser may have left alike stay apart.

    Weights with no origin come from arithmetic, such as a norm that was spelt out, and go by their values.
    """
    for layer in layers:
        first = layer.weights.get("weight", np.zeros(1)).flat[:_WEIGHTS_COMPARED]
        is_learnt = len(set(first)) > max(1, len(first) // 2) and not layer.arguments.get("frozen")
        layer.origins = (layer.origins or {"weight": None}) if is_learnt else {}
    return with_ties(layers)


def _remark_on_copies(layers: list[LayerSpec]) -> str:
    """The graph only predicts, and the copies predict alike. So it is imported, where `from_torch` would refuse."""
    names = untied(layers, lambda layer: filter(None, [layer.origins.get("weight")]))
    return f"Layers read {quoted(names)} in different ways. Each has a copy, and those train apart." * bool(names)


def _model_text(translator: Translator, layers: list[LayerSpec], graph: Graph, path: Path, remark: str) -> str:
    comments = [f"Imported from {printable(path.name)}.", *filter(None, [remark])]
    if translator.input_axis == CHANNELS_LAST:
        comments.append(
            f"In that file a sample is {format_shape(graph.main_input.shape[1:])}, and here its channels come first."
        )
    if translator.last_outputs:
        comments.append("In that file the output has its channels last, and here they come first.")
    settings = [
        f'weights "{WEIGHTS}"',
        *["precision float64"] * (graph.main_input.element_type == onnx.TensorProto.DOUBLE),
    ]
    return model_text(layers, comments, settings)


def _schema(stored: Schema, translator: Translator, definition: Definition, is_truncated: bool) -> Schema:
    if is_truncated:  # keeps what the schema says of the input
        stored = replace(stored, kind=None, class_names=(), palette=(), pixel_range=Schema.pixel_range)
        stored = replace(
            stored, named=tuple(each for each in stored.named if each[0] in (*definition.inputs, *definition.outputs))
        )
    elif stored.kind is None and not names_fit(stored.class_names, definition):
        stored = replace(stored, class_names=())
    return replace(stored, channel_axis="last") if translator.input_axis == CHANNELS_LAST else stored

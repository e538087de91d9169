"""Template values for an export's public header and functions."""

from collections.abc import Mapping
from math import prod

import numpy as np

from convgen.backends.common.formulas import literal
from convgen.data.schema import Schema
from convgen.detection.decoding import MOST_FOUND, fields_of
from convgen.errors import Error
from convgen.exporters.c import input_format
from convgen.exporters.c.stream import Streaming
from convgen.exporters.c.text import formula, string_literal
from convgen.graph.training import TrainingModule
from convgen.language import Definition, Loss
from convgen.layers.boxes import Detector
from convgen.runtime.engine import Array, Precision
from convgen.runtime.interface import Interface
from convgen.state.model_state import ModelState

_AXES = {
    1: (),
    2: ("CHANNELS", "LENGTH"),
    3: ("CHANNELS", "HEIGHT", "WIDTH"),
    4: ("CHANNELS", "DEPTH", "HEIGHT", "WIDTH"),
}


def predicting(
    definition: Definition,
    tensors: Mapping[str, Array],
    schema: Schema,
    loss: Loss,
    real: Precision,
    stream: Streaming | None = None,
    *,
    result_type: str = "",
) -> dict[str, object]:
    """Describes the model's inputs and outputs. Those of a stream are one reading and one result."""
    if stream and definition.detector:
        raise Error("a detector finds its boxes in whole images, so it has no --stream")
    input_shape = stream.reading_shape if stream else definition.input_shape
    output_shape = stream.result_shape if stream else definition.output_shape
    outputs, activation = definition.detector.classes if definition.detector else output_shape[0], loss.activation
    mean, std = (float(tensors[each.name].mean()) for each in (definition.input_mean, definition.input_std))
    has_classes = schema.kind != "values" and bool(loss.takes_classes or schema.class_names or definition.detector)
    is_multi_label = schema.kind == "labels" and not loss.takes_classes
    tables = {
        "class_names": schema.output_names(max(outputs, len(schema.class_names))) if has_classes else (),
        "input_names": input_format.input_names(schema, input_shape),
        "output_names": schema.label_columns if schema.kind == "values" else (),
    }
    titles = {
        "class_names": "The classes, in order",
        "output_names": "The table's columns, in the order of the outputs",
    }
    return {
        "stream": stream,
        "input": _shape_macros(input_shape),
        "input_comment": input_format.input_comment(schema, input_shape),
        "text": input_format.text_layout(schema, input_shape),
        "output_comment": [input_format.names_comment(titles[each], tables[each]) for each in titles if tables[each]],
        "output": _shape_macros(output_shape),
        "tables": {table: list(map(string_literal, names)) for table, names in tables.items() if names},
        "detector": _detecting(definition.detector, result_type or ("double" if real == "float64" else "float")),
        "last_layer": next(layer.kind for layer in definition.layers if layer.name == definition.output.name),
        "missing_activation": None if activation and definition.output.logits(activation) else activation,
        "scores_second_class": len(tables["class_names"]) > outputs,
        "picks_a_class": has_classes and not is_multi_label and len(output_shape) == 1 < outputs,
        "sound": None,
        "typical": {"low": literal(mean - std, real), "step": literal(std / 50, real)},  # for the example's inputs
    } | (sound_input(input_shape, definition.rate) if definition.rate else {})


def sound_input(shape: tuple[int, ...], rate: int) -> dict[str, object]:
    """Describes an input that is sound."""
    comment = f"// It is sound at {rate:,} Hz. As real numbers, samples run from -1 to 1: 16-bit ones divided by 32768."
    return {
        "input": _shape_macros(shape),
        "input_comment": [comment],
        "text": input_format.text_layout(Schema(), shape),
    }


def _detecting(detector: Detector | None, result_type: str) -> dict[str, object] | None:
    """`result_type` is that of the numbers which `run` gives."""
    if not detector:
        return None
    fields = [each if isinstance(each, int) else literal(each, "float32") for each in fields_of(detector)]
    thresholds = {"conf": literal(detector.conf, "float32"), "iou": literal(detector.iou, "float32")}
    return {"fields": fields, "most": MOST_FOUND, "result_type": result_type, **thresholds}


def _shape_macros(shape: tuple[int, ...]) -> dict[str, object]:
    axes = _AXES[len(shape)]
    order = f", as [{']['.join(axes).lower()}]" if axes else ""
    return {"sizes": dict(zip(axes, shape, strict=False)) | {"SIZE": prod(shape)}, "order": order}


def training(state: ModelState, loss: Loss, module: TrainingModule, interface: Interface) -> dict[str, object]:
    """The step inputs are those of `ModelState`, as C expressions of `rate` and `step`, which counts from 1."""
    if state.definition.detector:
        raise Error("exported C cannot train a detector, as it has no form for lists of boxes. Leave out --train")
    if state.augmenter.mixers:
        raise Error("exported C cannot train with `augment mixup` or `cutmix`. Leave that line out")
    if "epoch" in interface.step_inputs.columns:
        raise Error("exported C counts no epochs, so it cannot train with `alternate=true`. Leave that option out")
    settings, names, itemsize = state.settings, interface.step_inputs.columns, interface.step_inputs.dtype.itemsize
    first_step = state.step_inputs(interface, np.zeros(1), augmenting=True)[0]
    first = {name: f"{first_step[column]:.0f}" for name, column in names.items()}
    varying = {name: formula(function, "step") for name, function in settings.update_rule().step_inputs.items()}
    varying |= {"rate": "rate", "noise_key": f"({first.get('noise_key')}u + step - 1) % 0x1000000"}
    changes = interface.state[module.gradients.tensor].start, interface.state[module.next_statistics.tensor].stop
    return {
        "batch": interface.batch,
        "rate": settings.optimizer.rate,
        "optimizer": settings.optimizer.name,
        "augments": bool(settings.augment),
        "loss": loss,
        "classes": state.output_shape[0],
        "target_size": prod(loss.target_shape),
        "step_inputs": {name: varying.get(name, value) for name, value in first.items()},
        "step_inputs_at": interface.step_inputs.start // itemsize,
        "loss_at": interface.programs["gradients"].step_outputs.views["loss"].start // itemsize,
        "changes_at": changes[0] // itemsize,
        "changes_size": (changes[1] - changes[0]) // itemsize,  # the gradients and new statistics
    }

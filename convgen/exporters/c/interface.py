"""Template values for an export's public header and functions."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from convgen.backends.common.formulas import literal
from convgen.data.schema import Schema
from convgen.detection.decoding import MOST_FOUND, fields_of
from convgen.errors import Error
from convgen.exporters.c import input_format
from convgen.exporters.c.arguments import InputArgument, TargetArgument, input_argument, output_argument, sound_comments
from convgen.exporters.c.stream import Streaming
from convgen.exporters.c.text import formula, string_literal
from convgen.graph.named import SOLE
from convgen.graph.training import TrainingModule
from convgen.language import Definition, Loss
from convgen.layers.boxes import Detector
from convgen.runtime.engine import Array, Precision
from convgen.runtime.interface import Interface
from convgen.state.model_state import ModelState
from convgen.state.variables import needs_centring


def predicting(
    definition: Definition,
    tensors: Mapping[str, Array],
    schema: Schema,
    loss: Loss,
    real: Precision,
    stream: Streaming | None = None,
    *,
    is_int8: bool = False,
) -> dict[str, object]:
    """Describes the model's inputs and outputs. Those of a stream are one reading and one result."""
    input_shapes = {SOLE: stream.reading_shape} if stream else definition.input_shapes
    output_shapes = {SOLE: stream.result_shape} if stream else definition.output_shapes
    inputs = [input_argument(definition, name, shape, tensors, schema, real) for name, shape in input_shapes.items()]
    outputs = [
        output_argument(definition, name, shape, schema, loss.by_output.get(name) or definition.loss_of(name, False))
        for name, shape in output_shapes.items()
    ]
    is_sound = any(definition.of(name).rate for name in input_shapes)
    read_as, shape = _as_one_input(Schema() if is_sound else schema, input_shapes)
    tables = {"input_names": input_format.input_names(read_as, shape)}
    tables |= {table: names for each in outputs for table, names in each.tables.items()}
    c_real = "double" if real == "float64" else "float"
    return {
        "real": c_real,
        "is_int8": is_int8,
        "number": "int8_t" if is_int8 else c_real,  # of the inputs and outputs in the arena
        "stream": stream,
        "inputs": inputs,
        "outputs": outputs,
        "text": input_format.text_layout(read_as, shape),
        "tables": {table: list(map(string_literal, names)) for table, names in tables.items() if names},
        "detector": _detecting(definition.detector),
        "sound": None,
    }


def check_float32_inputs(definition: Definition, tensors: Mapping[str, Array]) -> None:
    """Python centres such inputs before it rounds them, but C's `float` inputs come rounded."""
    scalings = ([tensors[each.name] for each in layer.variables] for layer in definition.inputs.values())
    for mean, std in (each for each in scalings if needs_centring(*each)):
        worst = np.abs(mean / std).argmax()
        raise Error(
            f"the inputs of {definition.name} vary by {std.flat[worst]:.3g} around {mean.flat[worst]:.9g}, and C's "
            "`float` cannot hold such small differences. Train with `precision float64`, for C with doubles, or "
            "subtract the offset from the data first"
        )


def _as_one_input(schema: Schema, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Schema, tuple[int, ...]]:
    """How the example reads a text file: several inputs one after another."""
    if SOLE in shapes:
        return schema, shapes[SOLE]
    names = tuple(
        column for name, shape in shapes.items() for column in input_format.input_names(schema.of(name), shape)
    )
    size = sum(map(prod, shapes.values()))
    return replace(schema, feature_columns=names) if len(names) == size else Schema(), (size,)


def sound_input(like: InputArgument, shape: tuple[int, ...], rate: int) -> dict[str, object]:
    """Describes an input that is sound, in front of a network whose own is `like`."""
    inputs = [replace(like, shape=shape, comments=sound_comments(rate))]
    return {"inputs": inputs, "text": input_format.text_layout(Schema(), shape)}


def _detecting(detector: Detector | None) -> dict[str, object] | None:
    if not detector:
        return None
    fields = [each if isinstance(each, int) else literal(each, "float32") for each in fields_of(detector)]
    thresholds = {"conf": literal(detector.conf, "float32"), "iou": literal(detector.iou, "float32")}
    return {"fields": fields, "most": MOST_FOUND, **thresholds}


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
        "loss": loss.name,
        "is_balanced": any(part.class_weights for part in loss.by_output.values()),
        "targets": [
            TargetArgument.of(name, part, state.output_shapes[name][0]) for name, part in loss.by_output.items()
        ],
        "step_inputs": {name: varying.get(name, value) for name, value in first.items()},
        "step_inputs_at": interface.step_inputs.start // itemsize,
        "loss_at": interface.programs["gradients"].step_outputs.views["loss"].start // itemsize,
        "changes_at": changes[0] // itemsize,
        "changes_size": (changes[1] - changes[0]) // itemsize,  # the gradients and new statistics
    }

"""Tells the data readers what a model takes and gives, and what its settings state."""

from dataclasses import replace
from math import prod

from convgen.data.model_spec import ModelSpec
from convgen.data.readers.images.options import combined
from convgen.data.schema import Schema
from convgen.state.model_state import ModelState

_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}  # of last layers that cannot reach 255
_MOVING_LAYERS = ("flatten", "reshape", "crop", "upsample", "pixel_shuffle", "identity", "dropout")


def spec_of(state: ModelState, schema: Schema | None = None, inputs_like: Schema | None = None) -> ModelSpec:
    definition, settings = state.definition, state.settings
    output, loss = definition.output, settings.loss.name if settings.loss else None
    # Layers that only move values leave their range as it is.
    last = next(layer for layer in reversed(definition.layers) if layer.kind not in _MOVING_LAYERS)
    is_sigmoid = loss == "binary_cross_entropy" or bool(output.logits("sigmoid"))
    gives_map = len(definition.output_shape) == 3 and prod(definition.output_shape[1:]) > 1
    like = schema or inputs_like or Schema()
    # A classifier's `crop` is not inherited by a new head that gives a map, which needs the whole image.
    resize = settings.resize or (like.resize if schema or not gives_map or like.resize != "crop" else "auto")
    image = settings.image
    if inputs_like:
        image = combined(image, replace(inputs_like.image, targets=None, target_white=None, padding=None))
    return ModelSpec(
        definition.input_shape,
        definition.output_shape,
        "classes"
        if loss == "cross_entropy" or output.logits("softmax")
        else "probabilities"
        if is_sigmoid
        else "values",
        (0, 1) if is_sigmoid else _RANGES.get(last.kind, (0, 255)),
        settings.loss.arguments.get("ignore") if settings.loss else None,
        settings.label,
        settings.drop,
        "stretch" if resize == "auto" and gives_map else resize,
        state.precision,
        schema,
        settings.normalize.mean if 1 < max(*settings.normalize.std, *settings.normalize.mean) <= 255 else None,
        state.has_given_weights and state.class_labels is None,
        settings.features,
        like.group if settings.group is None else settings.group,
        settings.class_names,
        settings.class_order,
        settings.channel_axis or like.channel_axis,
        settings.target_range,
        settings.table,
        image,
        settings.mask,
        state.scaling_is_unknown and state.class_labels is None,
    )

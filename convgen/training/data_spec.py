"""Tells the data readers what a model takes and gives, and what its settings state."""

from dataclasses import replace
from math import prod

from convgen.data.model_spec import ModelSpec
from convgen.data.schema import Schema, combined
from convgen.state.model_state import ModelState

_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}  # of last layers that cannot reach 255
_MOVING_LAYERS = ("flatten", "reshape", "crop", "upsample", "pixel_shuffle", "identity", "dropout")
_STATED = ("label", "drop", "features", "class_names", "class_order", "target_range", "table", "mask")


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
    is_softmax = loss == "cross_entropy" or output.logits("softmax")
    scaling, has_no_task = settings.normalize, state.class_labels is None
    return ModelSpec(
        definition.input_shape,
        definition.output_shape,
        target_type="classes" if is_softmax else "probabilities" if is_sigmoid else "values",
        pixel_range=(0, 1) if is_sigmoid else _RANGES.get(last.kind, (0, 255)),
        ignore=settings.loss.arguments.get("ignore") if settings.loss else None,
        resize="stretch" if resize == "auto" and gives_map else resize,
        channel_axis=settings.channel_axis or like.channel_axis,
        precision=state.precision,
        known=schema,
        input_mean=scaling.mean if 1 < max(*scaling.std, *scaling.mean) <= 255 else None,
        is_imported=state.has_given_weights and has_no_task,
        lacks_scaling=state.scaling_is_unknown and has_no_task,
        group=like.group if settings.group is None else settings.group,
        image=image,
        **{name: getattr(settings, name) for name in _STATED},
    )

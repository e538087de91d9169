"""Tells the data readers what a model takes and gives, and what its settings state."""

from contextlib import suppress
from dataclasses import replace
from math import prod

from convgen.data.schema import ModelSpec, Resize, Schema, TargetType, combined
from convgen.errors import Error
from convgen.graph.named import SOLE
from convgen.language import Definition
from convgen.state.model_state import ModelState

_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}  # of last layers that cannot reach 255
_MOVING_LAYERS = (
    *("flatten", "reshape", "crop", "upsample", "pixel_shuffle", "pixel_unshuffle", "shuffle", "permute", "slice"),
    *("pad", "identity", "dropout", "droppath"),
)
_STATED = (
    *("label", "drop", "features", "class_names", "class_order"),
    *("target_range", "table", "mask", "box_orientation"),
)


def spec_of(state: ModelState, schema: Schema | None = None, inputs_like: Schema | None = None) -> ModelSpec:
    """`schema` is that of data which the model has learnt from, and `inputs_like` that of data with such inputs."""
    definition = state.definition
    if state.settings.window and len(definition.inputs) + len(definition.outputs) > 2:
        raise Error("`window` cuts a log for a model with one input and one output. Give the windows as arrays")

    def spec(name: str) -> ModelSpec:
        output = name if name in definition.outputs else next(iter(definition.outputs))
        name = name or output
        own = _spec_of(state, definition.of(name), schema and schema.of(name), inputs_like and inputs_like.of(name))
        return replace(
            own,
            input_name=definition.input_for(output) or definition.input_label,
            output_name=output or definition.output_label,
            needs_targets=output in definition.required_outputs,
        )

    inputs, outputs = (
        tuple((name, spec(name)) for name in side if name) for side in (definition.inputs, definition.outputs)
    )
    return replace(spec(SOLE), known=schema, inputs=inputs, outputs=outputs)


def _spec_of(state: ModelState, definition: Definition, schema: Schema | None, inputs_like: Schema | None) -> ModelSpec:
    """`definition` has one input and one output."""
    settings, like = definition.settings, schema or inputs_like or Schema()
    ignore = settings.loss.arguments.get("ignore") if settings.loss else None
    image = settings.image
    if inputs_like:
        image = combined(image, replace(inputs_like.image, targets=None, target_white=None, padding=None))
    scaling, has_no_task = settings.normalize, state.class_labels is None
    window = combined(settings.window or like.window, like.window) if settings.window or like.window.stride else None
    return ModelSpec(
        definition.input_shape,
        definition.output_shape,
        target_type=_target_type(definition),
        pixel_range=_output_range(definition),
        ignore=ignore if isinstance(ignore, int) else None,
        resize=_resize(state, definition, like, has_learnt=bool(schema)),
        channel_axis=settings.channel_axis or like.channel_axis,
        precision=state.precision,
        known=schema,
        input_mean=scaling.mean if 1 < max(*scaling.std, *scaling.mean) <= 255 else None,
        is_imported=state.has_given_weights and has_no_task,
        lacks_scaling=state.scaling_is_unknown and has_no_task,
        group=like.group if settings.group is None else settings.group,
        image=image,
        rate=definition.rate,
        window=window,
        output_timing=_output_timing(definition) if window else None,
        **{name: getattr(settings, name) for name in _STATED},
    )


def _gives(definition: Definition, activation: str) -> bool:
    """Whether the model or its loss applies this function last."""
    return activation in (definition.loss_activation, definition.output.activation)


def _target_type(definition: Definition) -> TargetType:
    if definition.detector:
        return "boxes"
    if _gives(definition, "softmax"):
        return "classes"
    return "probabilities" if _gives(definition, "sigmoid") else "values"


def _output_range(definition: Definition) -> tuple[float, float]:
    layers = definition.layers_by_name
    last = layers[definition.output.name]
    while last.kind in _MOVING_LAYERS:  # which leave the range as it is
        last = layers[last.inputs[0]]
    return (0, 1) if _gives(definition, "sigmoid") else _RANGES.get(last.kind, (0, 255))


def _resize(state: ModelState, definition: Definition, like: Schema, *, has_learnt: bool) -> Resize:
    """Maps and boxes need the whole image, so a new head for them does not inherit a classifier's `crop`."""
    gives_map = any(len(shape) == 3 and prod(shape[1:]) > 1 for shape in state.output_shapes.values())
    stated = definition.settings.resize
    resize = stated or ("auto" if like.resize == "crop" and gives_map and not has_learnt else like.resize)
    if definition.detector and not stated and (resize == "auto" or not has_learnt):
        resize = like.resize if like.kind == "boxes" else "pad"
    return "stretch" if resize == "auto" and (gives_map or len(definition.input_shape) == 4) else resize


def _output_timing(definition: Definition) -> tuple[int, int] | None:
    """Where a causal map is shorter than its input, each column is for the newest reading that it sees."""
    if definition.output_shape[1:] in ((), definition.input_shape[1:]):
        return None
    from convgen.streaming.steps import streamed

    with suppress(Error):
        timing = streamed(definition.output.tensor)[1]
        return None if timing.output_rows is None else (timing.first_result - 1, timing.hop)
    return None

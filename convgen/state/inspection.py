"""Looks inside a network: what each of its layers gives."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from convgen import pipeline
from convgen.backends.common.build_request import Recipe
from convgen.data.arrays import as_inputs
from convgen.graph.passes.simplify import simplify
from convgen.graph.programs import Program, Programs, program
from convgen.graph.state import StateLayout, aligned
from convgen.graph.tensor import Tensor
from convgen.language.expansion import Layer
from convgen.layers.context import Value
from convgen.runtime.engine import Array, Engine
from convgen.state.model_state import ModelState


def outline(layer: Layer) -> str:
    """What a layer does and reads, wherever it stands in the file and however it is spelt."""

    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.name if isinstance(value, Value) else value

    return repr((layer.name, layer.kind, layer.inputs, {name: plain(each) for name, each in layer.arguments.items()}))


def side_engine(
    state: ModelState,
    plain: Recipe,
    purpose: object,
    layout: StateLayout,
    entry: str,
    results: Callable[[], Sequence[tuple[int, Tensor]]],
) -> Engine:
    """One with a single program, in the place of `entry`, which leaves each result at its offset in the state.

    The `repr` of `purpose` must say all that decides the results, beside the model's `plain` recipe.
    """

    def derive() -> Programs:
        programs = {name: Program(name, (), {}) for name in ("predict", "evaluate", "gradients", "update")}
        programs[entry] = program(entry, layout, results())
        return Programs(state.definition.name, layout, state.definition.output.tensor.shape, **programs)

    recipe = replace(plain, key=repr((plain.key, purpose)), layout=layout, programs=derive)
    return state.centred(pipeline.load(recipe, state.target))


def layer_outputs(state: ModelState, x: object, training: bool = False) -> dict[str, Array]:
    """Each layer's output for some samples, in source order and channels first.

    With `training` the samples are one batch, with its own statistics and the next step's dropout.
    """
    definition = state.definition
    inputs, layers = as_inputs(x, state.input_shape), definition.layers
    batch = max(1, len(inputs) if training else min(len(inputs), state.options.batch))
    plain = state.recipe(state.task(), batch)
    tensors = simplify([layer.output.tensor for layer in layers], training)
    *offsets, end = accumulate((aligned(batch * each.shape.size) for each in tensors), initial=plain.layout.size)
    layout = replace(plain.layout, size=end)

    # `gradients`, which takes controls, leaves every output in the state, behind all that is usually there.
    purpose = "layer outputs", training, [outline(layer) for layer in layers]  # some may not lead to the output
    engine = side_engine(state, plain, purpose, layout, "gradients", lambda: list(zip(offsets, tensors, strict=True)))
    state.copy_variables(engine, layout)
    outputs = {layer.name: np.empty((len(inputs), *layer.shape), state.precision) for layer in layers}
    for start in range(0, len(inputs), batch):
        part = inputs[start : start + batch]
        engine.gradients(engine.hold(part), state.controls(np.zeros(1))[0])
        for layer, offset, tensor in zip(layers, offsets, tensors, strict=True):
            stored = engine.read(slice(offset, offset + len(part) * tensor.shape.size))
            channels_last = stored.reshape(len(part), *layer.shape[1:], layer.shape[0])
            outputs[layer.name][start : start + batch] = np.moveaxis(channels_last, -1, 1)
    return outputs

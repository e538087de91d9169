"""Looks inside a network: its layers' descriptions and outputs."""

import numpy as np

from convgen.data.arrays import as_inputs
from convgen.graph.module import Graph
from convgen.language.expansion import Layer
from convgen.layers.context import Value
from convgen.runtime.engine import Array
from convgen.state.model_state import ModelState


def outline(layer: Layer) -> str:
    """What a layer does and reads, wherever it stands in the file and however it is spelt."""

    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.name if isinstance(value, Value) else value

    return repr((layer.name, layer.kind, layer.inputs, {name: plain(each) for name, each in layer.arguments.items()}))


def layer_outputs(state: ModelState, x: object, training: bool = False) -> dict[str, Array]:
    """Each layer's output for some samples, in source order and channels first.

    With `training` the samples are one batch, with its own statistics and the next step's dropout.
    """
    inputs, layers = as_inputs(x, state.input_shape), state.definition.layers
    batch = max(1, len(inputs) if training else min(len(inputs), state.options.batch))
    tensors = {f"layer{number}": layer.output.tensor for number, layer in enumerate(layers)}
    engine = state.engine_for({"layer_outputs": Graph(tensors, training=training)}, batch)
    state.variables.copy_to(engine)
    step_inputs = state.step_inputs(engine.interface, np.zeros(1)) if training else None
    outputs = engine.run(("layer_outputs",), state.variables.hold(engine, inputs), step_inputs)
    return {layer.name: outputs[name].reshape(-1, *layer.shape) for name, layer in zip(tensors, layers, strict=True)}

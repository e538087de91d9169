"""Stand-in data, for commands that run a network but need no data set."""

import numpy as np

from convgen.graph.network import Array
from convgen.language import Definition, Loss


def random_samples(definition: Definition, loss: Loss, count: int, random: np.random.Generator) -> tuple[Array, Array]:
    inputs = random.standard_normal((count, *definition.input_shape), np.float32)
    if loss.takes_classes:
        return inputs, random.integers(definition.output_shape[0], size=(count, *loss.target_shape))
    return inputs, random.random((count, *loss.target_shape), np.float32)

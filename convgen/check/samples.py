"""Stand-in data, for commands that run a network but need no data set."""

import numpy as np

from convgen.graph.network import Array
from convgen.language import Definition, Loss


def random_samples(definition: Definition, loss: Loss, count: int, random: np.random.Generator) -> dict[str, Array]:
    inputs, shape = random.standard_normal((count, *definition.input_shape), np.float32), (count, *loss.target_shape)
    if loss.takes_classes:
        return {"inputs": inputs, "targets": random.integers(definition.output_shape[0], size=shape)}
    return {"inputs": inputs, "targets": random.random(shape, np.float32)}

"""Finds the layers that lose most by rounding."""

from math import sqrt

import numpy as np

from convgen.graph.named import Named, for_each
from convgen.graph.network import Array
from convgen.graph.quantized import Input, QuantizedTensor
from convgen.quantization.calibration import Observer
from convgen.quantization.lowering import named_points
from convgen.quantization.state import Int8State

_SAMPLES = 64


def layer_errors(state: Int8State, floats: dict[str, Array], inputs: Named[Array]) -> list[tuple[str, float, float]]:
    """Against the model with the weights `floats`: each layer's name, the error that it adds, and its output's error.

    Errors are root mean squares, relative to the output's. The layer that adds most comes first.
    """
    inputs = for_each(lambda each: np.ascontiguousarray(each[:: max(1, len(each) // _SAMPLES)]), inputs)
    points = {name: t for name, t in named_points(state.definition).items() if name in state.rounding.activations}
    graph = state.graph(points)
    points = {name: tensor for name, tensor in points.items() if not isinstance(graph.outputs[name].op, Input)}
    if not points:
        return []
    rounded = state.rounded_outputs(points, inputs)
    squares, start = {name: np.zeros(2) for name in points}, 0
    for exact in Observer(state, points, floats).batches(inputs, "comparing layers"):
        for name, values in exact.items():
            stop = start + len(values)
            squares[name] += [
                np.square(each, dtype=float).sum() for each in (rounded[name][start:stop] - values, values)
            ]
        start = stop
    own = {graph.outputs[name]: float(error / (total or 1)) for name, (error, total) in squares.items()}
    errors: dict[QuantizedTensor, float] = {}
    rows = []
    for tensor in graph.tensors:
        given = max((errors[source] for source in tensor.sources), default=0)
        errors[tensor] = own.get(tensor, given)
        if tensor in own:
            rows.append((tensor.origin.name, sqrt(max(errors[tensor] - given, 0)), sqrt(errors[tensor])))
    return sorted(rows, key=lambda row: -row[1])

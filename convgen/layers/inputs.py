"""The first layer."""

import numpy as np

from convgen.graph.network import Kind
from convgen.graph.primitives import Input
from convgen.layers.arguments import UserShape
from convgen.layers.context import LAYERS, LayerContext, Value, graph_shape


@LAYERS
def input_(ctx: LayerContext, shape: UserShape) -> Value:
    """The first layer: `CxHxW`, `CxL` or `F`. It scales each channel as the `normalize` setting says."""
    channels, model = shape[0], ctx.model
    raw = ctx.build.tensor(graph_shape(shape), Input("inputs"), "raw")
    mean = ctx.channel_variable("mean", channels, Kind.FIXED, lambda _: np.full(channels, model.input_mean))
    std = ctx.channel_variable("std", channels, Kind.FIXED, lambda _: np.full(channels, model.input_std))
    return Value(ctx.build.map((raw - mean) / std), shape)

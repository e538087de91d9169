"""The first layer."""

import numpy as np

from convgen.graph.network import Kind
from convgen.graph.primitives import Input
from convgen.layers.arguments import UserShape
from convgen.layers.site import LAYERS, Site, Value, laid_out


@LAYERS
def input_(site: Site, shape: UserShape) -> Value:
    """The first layer: `CxHxW`, `CxL` or `F`. It scales each channel as the `normalize` setting says."""
    channels, shared = shape[0], site.shared
    raw = site.build.tensor(laid_out(shape), Input("inputs"), "raw")
    mean = site.channel_variable("mean", channels, Kind.FIXED, lambda _: np.full(channels, shared.input_mean))
    std = site.channel_variable("std", channels, Kind.FIXED, lambda _: np.full(channels, shared.input_std))
    return Value(site.build.map((raw - mean) / std), shape)

"""Causal networks. `{n}` is the input's length, so that a longer batch can check a stream past its window."""

from functools import cache

import numpy as np

from convgen.api.int8 import Int8Model
from convgen.training.starting_weights import LoadedWeights
from tests.int8_models import float_model, pixels

MAPS = {
    "dilated": """\
input 3x{n}
a: conv 8 3 pad=causal bias=false; batchnorm; b: relu
conv 8 3 pad=causal dilation=4; relu; dropout 0.5; add b; c: relu
depthwise 5 pad=causal dilation=2; hardswish; concat a c; shuffle 3
conv 5 3 pad=full dilation=3; crop like=a at=start
softmax
""",
    "strided": """\
input 2x{n}
conv 6 4; relu
conv 6 3 pad=causal dilation=5; maxpool 3 stride=2 pad=causal
a: conv 7 3 pad=causal; pad [[2, 0]]; conv 7 3 dilation=1; add a
avgpool 3 stride=3 pad=causal; b: conv 4 2 stride=1
conv 4 3; c: tanh; from b; crop like=c at=end; mul c
conv 3 1 stride=2
""",
    "rows": """\
input 2x9x{n}
conv 4 3x3 pad=[[1, 1], [2, 0]] stride=2x1; relu
separable 6 3x2 dilation=1x3 pad=[[1, 0], [3, 0]]; maxpool 2
conv 2 2x3
""",
    "grouped": "input 2x{n}\nconv 3 3 pad=causal; pixel_unshuffle 2; a: conv 4 2 pad=causal; reduce max; concat a",
}
HEADS = {
    "average": "input 3x40\nconv 8 5 stride=2; relu; conv 8 3 dilation=2; relu; global_avgpool; dense 4; softmax",
    "rows": "input 2x5x23\nconv 4 3; a: relu; global_avgpool; b: dense 3; from a; global_maxpool; dense 3; add b",
    "flat": "input 2x6x21\nconv 4 3; maxpool 2; relu; flatten; dropout 0.1; dense 9; relu; dense 3",
    "last": "input 3x16\nconv 6 3 pad=causal; relu; conv 6 3 pad=causal dilation=4; crop 1 at=end; flatten; dense 2",
    "both": """\
input 1x30
a: conv 4 3; global_maxpool; b: dense 3
from a; conv 5 4 stride=3; flatten; tanh; dense 2; concat b; dense 2
""",
}


@cache
def model_of(text, kind="float"):
    if kind == "float":
        return float_model(text.format(n=72))
    return model_of(text).quantize(pixels(model_of(text), 16))


def readings(model, count, seed=1):
    return np.random.default_rng(seed).uniform(0, 255, (*model.definition.input_shape[:-1], count)).astype(np.float32)


def with_length(model, text, length):
    """The same weights, and for an int8 model the same scales, on a longer input."""
    longer = float_model(text.format(n=length))
    longer.load(model.tensors())
    if isinstance(model, Int8Model):
        given = LoadedWeights(model.tensors(), longer.provenance, rounding=model.state.rounding)
        return Int8Model.of(longer.definition, longer.provenance, given, 1)
    return longer


def windows_of(model, log, hop):
    every = np.lib.stride_tricks.sliding_window_view(log, model.definition.input_shape[-1], axis=-1)
    return np.moveaxis(every, -2, 0)[::hop]

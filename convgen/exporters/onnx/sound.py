"""`melspectrogram` and `mfcc` as ONNX nodes. They use convolutions, which more runtimes have than STFT."""

from typing import Any

import numpy as np

from convgen.exporters.onnx.writer import Writer
from convgen.layers.spectra import DECIBELS_PER_LOG, LEAST_POWER, FactoredDft, FrontEnd


def features(node: Writer, x: str, **_: Any) -> str:
    """A layer that follows the input reads it in front of its scaling."""
    front, (source,) = node.layer.output.front_end, node.sources
    assert front
    x = x if source.front_end else _mel_power(node, node.graph.unscaled[x], front)
    if front.db and not (source.front_end and source.front_end.db):
        x = node("Mul", node("Log", node("Max", x, LEAST_POWER)), DECIBELS_PER_LOG)
        if front.top_db:
            x = node("Max", x, node("Sub", node("ReduceMax", x, axes=[1, 2]), front.top_db))
    return node("Conv", x, *node.weights("dct"), kernel_shape=[1]) if front.coefficients else x


def _mel_power(node: Writer, x: str, front: FrontEnd) -> str:
    dft = FactoredDft.cheapest(front)
    phases, frames, (groups, bins) = dft.phases, front.frames, dft.bins.shape
    x = node("Pad", x, [0, 0, front.before, 0, 0, front.after])
    x = node("Transpose", node.reshaped(x, [-1, phases]), perm=[0, 2, 1])
    x = node("Conv", x, *node.weights("dft"), kernel_shape=[dft.taps], strides=[front.hop // phases], group=phases)
    if phases > 1:
        x = node("Transpose", node.reshaped(x, [phases, 2 * groups, frames]), perm=[0, 2, 1, 3])
        twiddles = node.values("twiddles").reshape(-1, 2 * phases, 1)
        x = node("Conv", node.reshaped(x, [2 * groups * phases, frames]), twiddles, kernel_shape=[1], group=groups)
    power = node("ReduceSum", node.reshaped(node("Mul", x, x), [groups, 2, bins * frames]), np.array([2]))
    return node("Conv", node.reshaped(power, [groups * bins, frames]), *node.weights("mel"), kernel_shape=[1])

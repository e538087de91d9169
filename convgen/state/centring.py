"""Subtracts the mean in float64, for inputs whose spread float32 would round away."""

from typing import Any

import numpy as np

from convgen.data.storage import map_blocks
from convgen.runtime.engine import Array, Engine, Samples

_FLOAT32_ROOM = 2**15  # where the mean is so many times the spread, float32 keeps only 8 bits of the spread


def needs_centring(mean: Array, deviation: Array) -> bool:
    """A mean that is itself float32 belongs to weights that were trained on rounded inputs."""
    return mean.dtype == np.float64 and bool((np.abs(mean) > _FLOAT32_ROOM * deviation).any())


class CentredEngine:
    """An engine whose own `input.mean` is zero, and whose samples lose `mean` on their way in."""

    def __init__(self, engine: Engine, mean: Array) -> None:
        self._engine, self._mean = engine, mean

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def hold(self, inputs: Array, targets: Array | None = None) -> Samples:
        mean = self._mean.reshape(-1, *[1] * (inputs.ndim - 2))
        return self._engine.hold(map_blocks(inputs, lambda block: (block - mean).astype(np.float32)), targets)

"""The `image` and `mask` lines: what the numbers in image files mean."""

from dataclasses import dataclass

from convgen.layers.arguments import Natural, Positive
from convgen.layers.signature import Options


@dataclass(frozen=True)
class ImageOptions(Options):
    """None leaves a field to be inferred."""

    white: Positive | None = None  # the value that the model gets for a white pixel


@dataclass(frozen=True)
class MaskOptions(Options):
    """None leaves a field to be inferred."""

    threshold: Natural | None = None  # greys above it are the foreground

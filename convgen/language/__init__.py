"""The `.net` language: from a model file to its layers, settings and graph."""

from convgen.language.definition import Definition
from convgen.language.expansion import Layer
from convgen.language.reading import parse_model, read_model
from convgen.language.settings import Scaling, Settings
from convgen.layers.losses import Loss

__all__ = ["Definition", "Layer", "Loss", "Scaling", "Settings", "parse_model", "read_model"]

"""One function for each layer, loss, optimiser and schedule. Its signature is its syntax in a model file."""

# Importing a module registers its layers, in the order of the reference page.
from convgen.layers import linear, pooling, normalization, activations, shapes, merges  # noqa: F401, I001
from convgen.layers import sound, loss_functions, detection  # noqa: F401
from convgen.layers.augmentations import AUGMENTATIONS
from convgen.layers.losses import LOSSES
from convgen.layers.optimizers import OPTIMIZERS
from convgen.layers.schedules import SCHEDULES
from convgen.layers.context import LAYERS

__all__ = ["AUGMENTATIONS", "LAYERS", "LOSSES", "OPTIMIZERS", "SCHEDULES"]
